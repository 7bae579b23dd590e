"""Drift: the untouched kernels of a capture are all slower, or faster, by one factor."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from pytest_fusionscope.capture.table import Floats, Integers, column_medians
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.pairing import Pairing

# For each arm, by the number of the capture: its untouched kernels over their mean in the before arm.
Levels = tuple[dict[int, float], dict[int, float]]
# The numbers of some captures in each arm.
Captures = tuple[Collection[int], Collection[int]]


@dataclass(frozen=True)
class Drift:
    """Only a capture whose untouched kernels moved as one has a level."""

    times: Levels
    cycles: Levels
    # After over before, for the middle one of the untouched kernels. It is 1 where they are too few to say.
    middle: float
    note: str

    @property
    def factor(self) -> float | None:
        """After over before."""
        return _ratio(self.times, (self.times[0].keys(), self.times[1].keys()))

    @property
    def is_too_large(self) -> bool:
        return self.factor is not None and _is_too_large(self.factor)

    def clock(self, captures: Captures) -> float:
        """The part of the drift that took no more cycles, which is the clock's and not the code's."""
        time, cycles = _ratio(self.times, captures), _ratio(self.cycles, captures)
        if time is None or cycles is None or _is_too_large(time):
            return 1.0
        # A launch takes no cycles, so counts that rose with the time may rise a little less or more.
        return time / cycles if abs(time / cycles - 1) > abs(cycles - 1) else 1.0


def _is_too_large(factor: float) -> bool:
    return max(factor, 1 / factor) > 1 + thresholds.MOST_DRIFT


def _ratio(levels: Levels, captures: Captures) -> float | None:
    if not all(own and set(own) <= known.keys() for known, own in zip(levels, captures, strict=True)):
        return None
    old, new = (median(known[number] for number in own) for known, own in zip(levels, captures, strict=True))
    return new / old


def find_drift(pairing: Pairing) -> Drift:
    old, new, kinds = _untouched(pairing)
    times: Levels = ({}, {})
    cycles: Levels = ({}, {})
    if kinds < thresholds.DRIFT_KINDS:
        note = f"unknown: {kinds} untouched kinds of kernel, and it takes {thresholds.DRIFT_KINDS}"
        return Drift(times, cycles, 1.0, note)
    usual, middles = np.ma.masked_invalid(list(old.values())).mean(axis=0).filled(np.nan), []
    for side, arm in enumerate((old, new)):
        for number, figures in arm.items():
            timed = (usual[0] > 0) & (figures[0] > 0)
            if not timed.any():
                continue
            middle, level, cycle_level = _moved(usual[:, timed], figures[:, timed])
            middles += [middle] * side
            if level:
                times[side][number] = level
            if level and cycle_level:
                cycles[side][number] = cycle_level
    if len(times[0]) < len(old) or len(times[1]) < len(new):
        note = "none divided out: the untouched kernels did not move as one"
        return Drift(({}, {}), ({}, {}), fmean(middles or [1.0]), note)
    usual_level = median(times[0].values())
    low, high = (f"{pick(times[1].values()) / usual_level - 1:+.1%}" for pick in (min, max))
    moved = low if low == high else f"{low} to {high}"
    note = f"{kinds} untouched kinds of kernel moved by {moved}, which is divided out of each site's figures"
    return Drift(times, cycles, fmean(middles), note)


def _moved(usual: Floats, figures: Floats) -> tuple[float, float | None, float | None]:
    """The middle kernel's ratio by time; and the levels of time and of cycles, if the kernels agree on it."""
    ratios = figures[0] / usual[0]
    order = np.argsort(ratios)
    middle = float(ratios[order[np.searchsorted(np.cumsum(usual[0][order]), usual[0].sum() / 2)]])
    agree = np.abs(ratios / middle - 1) <= thresholds.PART_MOVES
    if (
        agree.sum() < thresholds.DRIFT_KINDS
        or usual[0][~agree].sum() > thresholds.DRIFT_DISSENT * usual[0].sum()
    ):
        return middle, None, None
    counted = agree & (usual[1] > 0) & (figures[1] > 0)
    cycles = float(np.median(figures[1][counted] / usual[1][counted])) if counted.any() else None
    return middle, float(np.median(ratios[agree])), cycles


def _untouched(pairing: Pairing) -> tuple[dict[int, Floats], dict[int, Floats], int]:
    """By capture of each arm: a row of times and a row of cycles, with a column for each kind of kernel."""
    parts: list[list[tuple[Mapping[int, Floats], int]]] = [[], []]
    kinds: set[int] = set()
    for pair in (pair for pair in pairing.pairs if pair.primary):
        steady = pair.untouched & ~pair.varying
        steady[pair.old[pair.before.communication]] = False
        own = np.unique(pair.old[steady[pair.old]])
        kinds.update(own.tolist())
        for side, (group, tokens) in enumerate(pair.sides):
            parts[side].append((_figures(group, tokens, own), len(own)))
    old, new = (
        {
            number: np.hstack(
                [figures.get(number, np.full((2, width), np.nan)) for figures, width in parts[side]]
            )
            for number in pairing.captures(side)
        }
        for side in (0, 1)
    )
    return old, new, len(kinds)


def _figures(group: AlikeSteps, tokens: Integers, kinds: Integers) -> dict[int, Floats]:
    places = np.flatnonzero(np.isin(tokens, kinds))
    column = np.searchsorted(kinds, tokens[places])
    by_capture = {}
    for capture, (number, rows) in group.rows.items():
        counters = capture.counters(rows[:: -(-len(rows) // thresholds.RECORDED_STEPS), places])
        medians = map(column_medians, (counters.duration_us, counters.cycles))
        by_capture[number] = np.array([np.bincount(column, each, len(kinds)) for each in medians], float)
    return by_capture
