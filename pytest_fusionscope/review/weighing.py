"""The work of a whole change, over every kind of step in which it shows."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.review.equal_work import WorkCheck, compare_work
from pytest_fusionscope.review.lost_functions import lost_functions
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.review.work import Work, work_of

# By the kinds of its kernels: a site that a recording explains.
_Recorded = dict[tuple[int, ...], tuple[Graph, Members]]


class Weighed(NamedTuple):
    check: WorkCheck
    # The bytes that each side moves at a site. None is unknown.
    traffic_bytes: tuple[float | None, float | None]
    # The before side's operators that nothing computes after.
    lost: tuple[str, ...] = ()


def traffic(side: Side) -> float | None:
    moved = work_of(side.kernels).bytes
    return None if math.isnan(moved) else moved


def weigh(before: Side, after: Side, no_longer_saved: Collection[int]) -> Weighed:
    """The worst answer of any kind of step."""
    # Guessed links err alike on both sides, so the after side's recording serves only beside the other's.
    was_recorded = _recorded(before)
    old = _step_works(before, after.kernels, was_recorded)
    new = _step_works(after, before.kernels, _recorded(after) if was_recorded else {})
    strata = sorted(old.keys() & new.keys(), key=lambda stratum: -before.launches[stratum][0])
    excused = no_longer_saved if runs_backward(before, after) else ()
    checks = []
    for stratum in strata:
        sides = before.launches[stratum], after.launches[stratum]
        was, now = (launches.total() / steps for steps, launches in sides)
        averaged = any(count % steps for steps, launches in sides for count in launches.values())
        checks.append(
            compare_work(old[stratum], new[stratum], (was, now), averaged=averaged, no_longer_saved=excused)
        )
    check = max(checks, key=lambda each: each.misfit[0])
    lost = lost_functions(before.kernels, after.kernels, operands_gone=bool(check.unread))
    if lost and check.status is WorkStatus.EQUAL:
        check = check._replace(
            status=WorkStatus.UNVERIFIED, why=f"nothing after computes {' or '.join(lost)}"
        )
    steps = [before.launches[stratum][0] for stratum in strata]
    calls = after.calls if check.status is WorkStatus.UNEQUAL else before.calls
    was, now = (
        float(np.average([works[stratum].bytes for stratum in strata], weights=steps)) / sites
        for works, sites in ((old, before.calls), (new, calls))
    )
    return Weighed(check, (None if math.isnan(was) else was, None if math.isnan(now) else now), lost)


def runs_backward(before: Side, after: Side) -> bool:
    """Either side may show it, as written-out functions have no kernel that is named for a gradient."""
    return _follows_a_gradient(before) or _follows_a_gradient(after)


def _follows_a_gradient(side: Side) -> bool:
    """Whether its last site ends after the step's backward pass has begun."""
    group, sites = next(iter(side.sites.items()))
    kinds = np.unique(group.kinds[0, : sites[-1][-1] + 1]).tolist()
    return group.capture.trains and any(is_backward(group.known.kernel(kind).op) for kind in kinds)


def _recorded(side: Side) -> _Recorded:
    return {
        tuple(group.kinds[0, site].tolist()): recorded
        for group, sites in side.sites.items()
        for site in sites
        if (recorded := group.recorded(site))
    }


def _step_works(side: Side, other_side: list[Kernel], explained: _Recorded) -> dict[int, Work]:
    """By stratum: the work of all its sites in a mean step."""
    works: dict[tuple[int, ...], Work] = {}
    totals = {}
    for stratum, (steps, launches) in side.launches.items():
        totals[stratum] = Work()
        for kinds, count in launches.items():
            if kinds not in works:
                kernels, trains = side.kernels_of(kinds), side.capture.trains
                works[kinds] = work_of(kernels, other_side, trains=trains, recorded=explained.get(kinds))
            totals[stratum].add(works[kinds], count / steps)
    return totals
