"""Whether two arms ran one workload under like conditions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.capture.boundary import Work, work_of
from pytest_fusionscope.review.autotuning import BURST_LAUNCHES, NOT_STEADY, WARM_UP
from pytest_fusionscope.review.drift import RANK_DRIFT, Drift
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.replacements import Replacement
from pytest_fusionscope.review.samples import LEFT_OUT
from pytest_fusionscope.review.sides import Side

DRIFTED, DIFFERENT_WORKLOADS, NEEDS_NAMES = "different-conditions", "different-workloads", "needs-names"
_SAME_MACS = 0.02


def mismatch(pairing: Pairing, replacements: Sequence[Replacement]) -> str | None:
    """Why the arms cannot be the same workload, if they cannot."""
    for arm, steps, left_out in zip(("before", "after"), pairing.steps, pairing.left_out, strict=True):
        if 2 * left_out > steps and pairing.steps[0] - pairing.left_out[0] < 10:
            return f"{left_out} of the {steps} steps of the {arm} arm are like none in the other"
    members: set[int] = set()
    shared, differing = 0, []
    for pair in (pair for pair in pairing.pairs if pair.primary):
        old, new = Counter(pair.old.tolist()), Counter(pair.new.tolist())
        shared += len(old.keys() & new.keys())
        differing += [token for token in old.keys() & new.keys() if old[token] != new[token]]
        for each in (
            each for each in replacements if each.after or len(old.keys() & new.keys()) > len(differing)
        ):
            for sites, (group, tokens) in zip((each.before, each.after), pair.sides, strict=True):
                members.update(tokens[place] for site in sites.get(group, ()) for place in site)
    # A member or two may also run elsewhere, unfused.
    if 2 * len(differing) > shared and (len(differing) > 2 or not members.issuperset(differing)):
        return (
            f"{len(differing)} of {shared} kinds of kernel in both arms run a different number of times a "
            "step"
        )
    return None


def other_shapes(before: Side, after: Side | None) -> str | None:
    """An example, if the arms run the same kernels at other shapes: this site's, or most of the step's."""
    pairs = list(zip(before.kernels, after.kernels, strict=True)) if after and before.ops == after.ops else []
    pair = next(pair for pair in before.pairing.pairs if pair.before in before.sites)
    if not pairs and not pair.one_load:
        kinds = [group.kinds[step] for (group, _), step in zip(pair.sides, pair.example_steps, strict=True)]
        known = pair.before.known
        old, new = (np.bincount(known.name[own], minlength=known.name.max() + 1) for own in kinds)
        # A kernel that runs another number of times may be packed, with other shapes by design.
        for name in np.flatnonzero((old == new) & (old > 0)).tolist():
            was, now = (known.kernel(int(own[np.argmax(known.name[own] == name)])) for own in kinds)
            pairs.append((was, now))
    for was, now in pairs:
        for one, other in zip(was.inputs or (), now.inputs or (), strict=False):
            if one.shape and other.shape and one.shape != other.shape:
                return f"{was.op} takes {describe((one,))} before and {describe((other,))} after"
    return None


def workload_findings(pairing: Pairing, drift: Drift) -> Iterator[Finding]:
    if sum(pairing.left_out):
        counts = zip(("before", "after"), pairing.left_out, pairing.steps, strict=True)
        which = " and ".join(f"{left} of {steps} steps {arm}" for arm, left, steps in counts if left)
        yield warning("unpaired-steps", f"{which} have no like in the other arm, and are left out")
    pair = pairing.pairs[0]
    old, new = (np.bincount(tokens, minlength=len(pair.varying)) for _, tokens in pair.sides)
    trials = (np.minimum(old, new) >= BURST_LAUNCHES) & (old != new)
    if old[trials].sum() > 0.9 * old.sum():
        token = int(trials.argmax())
        op = pair.before.kernel(int((pair.old == token).argmax())).op
        message = (
            f"{op} is launched {old[token]:,} times a step before and {new[token]:,} after, as in autotuning"
        )
        yield Finding(NOT_STEADY, f"the arms are not steady state: {message}; {WARM_UP}")
    if drift.is_too_large and drift.time:
        yield Finding(
            DRIFTED,
            f"the untouched kernels all moved by {100 * (drift.time - 1):+.0f}%, "
            "which is too much to put down to "
            "the clock; profile both arms in turn, on one idle device",
        )
    for rank in drift.apart:
        yield warning(RANK_DRIFT, f"on {rank.label}, {drift.contrast(rank)}; its own factor is divided out")


def unpaired_and_slower(pairing: Pairing, settings: Settings) -> str | None:
    """Steps that were left out must not hide a loss. Their untouched kernels show the loads."""
    if not all(pairing.left_out):
        return None
    times = []
    for groups, steps in zip(pairing.arms, pairing.left_out, strict=True):
        known = groups[0].known
        launches, time_us = np.zeros((2, known.name.max() + 1))
        for group in groups:
            left = pairing.strata[group] == LEFT_OUT if group in pairing.strata else np.ones(len(group), bool)
            names = known.name[group.kinds[left]].ravel()
            launches += np.bincount(names, minlength=len(launches))
            time_us += np.bincount(names, group.exposed_us[left].ravel(), len(launches))
        times.append((launches / steps, time_us))
    (old_launches, old), (new_launches, new) = times
    same = np.isclose(old_launches, new_launches)
    shares = [each[~same].sum() / each[same].sum() for each in (old, new) if each[same].sum()]
    if len(shares) == 2 and shares[0] and shares[1] > (1 + settings.shape_noise_pct / 100) * shares[0]:
        return (
            "in the steps that have no like in the other arm, "
            f"the changed kernels take {shares[1] / shares[0]:.1f} "
            "times the share that they took before; profile both arms on the same inputs"
        )
    return None


def cube_work_lost_elsewhere(pairing: Pairing, reviewed: Sequence[Replacement]) -> Iterator[Finding]:
    """Naming one fusion must not hide a product that vanished beside it."""
    for pair in (pair for pair in pairing.pairs if pair.primary and pair.before not in pairing.mixed):
        totals = []
        for side, (group, tokens) in enumerate(pair.sides):
            held = {
                p
                for each in reviewed
                for site in (each.before, each.after)[side].get(group, ())
                for p in site
            }
            changed = [
                place for place in np.flatnonzero(~pair.untouched[tokens]).tolist() if place not in held
            ]
            totals.append(Work())
            for kind, count in Counter(group.kinds[pair.example_steps[side], changed].tolist()).items():
                totals[-1].add(work_of([group.known.kernel(kind)]), count)
        old, new = totals
        readable = not (old.unread_cubes or new.unread_cubes or new.unconfirmed_cubes or new.possible_cubes)
        if (old.cubes and not (new.cubes or new.possible_cubes)) or (
            readable and new.macs < (1 - _SAME_MACS) * old.macs
        ):
            yield Finding(
                "work-lost",
                "outside the named kernels, the after arm does less Cube work than the before arm; "
                "review without replaced and fused to see where",
            )
            return
