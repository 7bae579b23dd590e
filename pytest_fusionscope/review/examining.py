"""Measure and weigh each change of a stage, and note what may be wrong with it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome, WorkStatus
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review import named, ranks, thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.changes import Change, survivors
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.equal_work import WorkCheck
from pytest_fusionscope.review.functions import COMMUNICATING, computes, says_causal
from pytest_fusionscope.review.measuring import (
    Measurement,
    measure,
    measure_alone,
    sides_of,
    with_borrowed_noise,
)
from pytest_fusionscope.review.miswiring import reading_padding, why_miswired
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.removals import PlannedRemovals
from pytest_fusionscope.review.sides import Side, cores_seen
from pytest_fusionscope.review.steps import Runs
from pytest_fusionscope.review.weighing import Weighed, runs_backward, traffic, weigh
from pytest_fusionscope.review.work import work_of


@dataclass(frozen=True)
class Examined:
    measured: Measurement
    weighed: Weighed
    # Whether the user named its kernels.
    is_named: bool = False
    # The operators that nothing computes any more, less those that the user named.
    lost: tuple[str, ...] = ()
    # Sentences: where unfused sites still run, and why the change may not be what it seems.
    survivors: str | None = None
    doubt: str | None = None
    slow_rank: str | None = None
    # The part of the doubt that owes nothing to times, so that a guard fails on it too.
    miswired: str | None = None


@dataclass(frozen=True)
class Examiner:
    pairing: Pairing
    drift: Drift
    planned: PlannedRemovals
    # Of every stage, since a site may stay unfused on one rank alone.
    after: Runs
    replaced: tuple[str, ...]
    settings: Settings

    def examine(self, asked: Sequence[Change], others: Sequence[Change]) -> list[Examined]:
        """`asked` are the changes that the user named. A kernel that was only renamed is left out."""
        changes = [*asked, *others]
        sides = {change: sides_of(change, self.pairing, self.drift) for change in changes}
        captures = [capture for side in (0, 1) for capture in self.pairing.captures(side).values()]
        cores = cache(lambda cube: cores_seen(captures, cube=cube))
        unsaved = {
            size for old, new in sides.values() if old and new for size in _stored_for_backward(old, new)
        }
        renames = sum(change.is_rename for change in others)
        found: dict[Change, Examined | None] = {}
        for change, (old, new) in sides.items():
            if not (old and new and old.launches.keys() & new.launches.keys()):
                continue
            weighed, unfused = weigh(old, new, unsaved), self._survivors(change)
            if weighed.check.status is not WorkStatus.UNEQUAL and not unfused and new.calls != old.calls:
                new = new.spread_over(old.calls)
            is_rename = change.is_rename and change not in asked
            measured = measure(
                change, old, new, self.drift, self.settings, cores, renames if is_rename else 1
            )
            if measured and not (is_rename and _is_unmoved(measured, self.settings)):
                lost = () if change in asked and self._are_named(old, weighed.lost) else weighed.lost
                slow_rank, gains = self._slow_rank(old, new)
                doubt = _doubt_of(lost) or (None if gains else slow_rank)
                found[change] = Examined(measured, weighed, change in asked, lost, unfused, doubt, slow_rank)
        unread = {
            size.elements: any(says_causal(kernel.name) for kernel in each.measured.kernels[1])
            for each in filter(None, found.values())
            for size in each.weighed.check.unread
        }
        for change, (old, new) in sides.items():
            if old is None and new:
                found[change] = self._new_work(change, new, change in asked)
            elif old and new is None:
                found[change] = self._removal(change, old, changes, unread, change in asked)
        every = [examined for change in changes if (examined := found.get(change))]
        others_measured = [each.measured for each in every]
        verified = [each.measured for each in every if each.weighed.check.status is WorkStatus.EQUAL]
        miswired = (why_miswired(each.measured, each.weighed.check.status, verified) for each in every)
        return [
            replace(
                each,
                measured=with_borrowed_noise(each.measured, others_measured, self.settings),
                doubt=each.doubt or why,
                miswired=why,
            )
            for each, why in zip(every, miswired, strict=True)
        ]

    def _are_named(self, side: Side, ops: Sequence[str]) -> bool:
        return named.covers(self.replaced, (kernel for kernel in side.kernels if kernel.op in ops))

    def where(self, captures: Sequence[Capture]) -> str:
        """Names them, unless they are the whole after arm."""
        return f", on {ranks.named(captures)}" if 0 < len(captures) < len(self.after) else ""

    def _survivors(self, change: Change) -> str | None:
        unfused = survivors(change, self.after, self.pairing.pairs[0].before.known)
        if not unfused:
            return None
        still_run = f"{unfused.total()} unfused sites still run in the after arm{self.where(list(unfused))}"
        return f"{still_run}; find what bypasses the fused kernel"

    def _slow_rank(self, before: Side, after: Side) -> tuple[str | None, bool]:
        """The rank on which the change does worst, if one stands out, and whether it still gains there."""
        # A kernel that communicates is longest on the rank that arrives first.
        if any(kernel.family in COMMUNICATING for kernel in (*before.kernels, *after.kernels)):
            return None, True
        lagging = ranks.lagging(self.pairing, (before.time, after.time), self.settings)
        for view, own, others_us in sorted(lagging, key=lambda each: each[1].saved):
            takes = f"{'+'.join(dict.fromkeys(after.ops))} takes {own.after:,.1f} us a site"
            against = f"against {others_us:,.1f} on the others and {own.before:,.1f} before the change"
            return (
                f"on {view.label}, {takes}, {against}; a job waits for its slowest rank",
                own.outcome is Outcome.GAIN,
            )
        return None, True

    def _new_work(self, change: Change, side: Side, is_named: bool) -> Examined | None:
        measured = measure_alone(change, side, self.settings)
        weighed = Weighed(
            WorkCheck(WorkStatus.UNVERIFIED, "nothing before did this work"), (0.0, traffic(side))
        )
        return (
            Examined(measured, weighed, is_named, doubt=self._rarity(change, "after")) if measured else None
        )

    def _removal(
        self,
        change: Change,
        side: Side,
        changes: Sequence[Change],
        unread: Mapping[int, bool],
        is_named: bool,
    ) -> Examined | None:
        measured = measure_alone(change, side, self.settings)
        if measured is None:
            return None
        is_named = is_named and named.covers(self.replaced, side.kernels)
        needed = () if is_named else self._still_needed(side, changes, unread)
        check = WorkCheck(
            WorkStatus.UNVERIFIED, "a capture cannot show that the removed kernels changed no value"
        )
        examined = Examined(measured, Weighed(check, (traffic(side), 0.0)), is_named, needed)
        if doubt := self._rarity(change, "before") or _hole(change):
            return replace(examined, doubt=None if is_named and change.is_rare else doubt)
        if needed:
            why = f"nothing computes {' or '.join(needed)} here any more, and the plan lists no such removal"
            check = WorkCheck(WorkStatus.UNEQUAL, why)
        return replace(examined, weighed=examined.weighed._replace(check=check))

    def _still_needed(
        self, side: Side, changes: Sequence[Change], unread: Mapping[int, bool]
    ) -> tuple[str, ...]:
        """The vanished operators that computed something which the model may not do without.

        `unread` has the sizes that other changes no longer take, and whether a causal flag stands for each.
        """
        if not any(map(computes, side.kernels)):
            return ()
        # What only made an operand that another change no longer takes is judged with that change.
        results = work_of(side.kernels).tensors.results
        values = {size.elements for size in results if "INT" not in size.dtype and size.dtype != "BOOL"}
        values = values or {max(size.elements for size in results)} if results else set()
        if values and values <= unread.keys():
            padding = reading_padding(side) if any(map(unread.get, values)) else []
            return tuple(dict.fromkeys(kernel.op for kernel in padding))
        needed: list[str] = []
        for group in side.sites:
            vanished = {place for each in changes for site in each.before.get(group, ()) for place in site}
            listed = self.planned.among(group, vanished)
            kernels = (group.kernel(place) for place in side.places(group).tolist() if place not in listed)
            needed += [kernel.op for kernel in kernels if computes(kernel)]
        return tuple(dict.fromkeys(needed))

    def _rarity(self, change: Change, arm: str) -> str | None:
        if not change.is_rare:
            return None
        return (
            f"only one of the {arm} arm's steps runs these kernels, "
            "so they may be some rare work that the other "
            "capture missed; profile more steps"
        )


def _stored_for_backward(before: Side, after: Side) -> Iterator[int]:
    """The sizes of a forward site's tensors, any of which autograd may have kept."""
    if after.capture.trains and not runs_backward(before, after):
        yield from (tensor.elements or 0 for kernel in before.kernels for tensor in kernel.outputs or ())


def _is_unmoved(measured: Measurement, settings: Settings) -> bool:
    """A renamed kernel is held to what the step holds any operator to, before it is said to have lost."""
    time, side = measured.time, measured.side
    group = next(iter(side.sites))
    step_us = float(np.median(group.exposed_us[:, ~group.communication].sum(axis=1)))
    if 0 < time.rise * side.calls <= settings.min_noise_pct / 100 * step_us:
        return True
    return time.at_least(thresholds.PART_MOVES * time.before).outcome is Outcome.INDISTINGUISHABLE


def _doubt_of(lost: Sequence[str]) -> str | None:
    if not lost:
        return None
    gone = f"nothing in the after arm computes {' or '.join(lost)} here any more"
    return f"{gone}; if that is meant, name the kernels with replaced"


def _hole(removal: Change) -> str | None:
    """A kernel whose row the profiler lost leaves the device idle for as long as it ran."""
    took = left = 0.0
    for pair, removed, _ in removal.shown:
        marks = [np.flatnonzero(pair.untouched[tokens] & group.critical) for group, tokens in pair.sides]
        following = int(np.searchsorted(marks[0], removed[-1]))
        if len(marks[0]) != len(marks[1]) or not 0 < following < len(marks[0]):
            continue
        old, new = (
            _idle_us(group, own[following - 1] + 1, own[following] + 1)
            for (group, _), own in zip(pair.sides, marks, strict=True)
        )
        took += float(np.median(pair.before.exposed_us[:, removed].sum(axis=1)))
        left += new - old
    if took and left > took / 2:
        return (
            "the device now stands idle where these kernels ran, so either the profiler lost their rows, "
            "or the step waits for the host there and gained nothing; profile fewer steps to be sure"
        )
    return None


def _idle_us(group: AlikeSteps, start: int, end: int) -> float:
    gaps = group.matrix(lambda capture, rows: capture.idle_before_ns[rows], np.arange(start, end))
    return float(np.median(gaps.sum(axis=1))) / 1000
