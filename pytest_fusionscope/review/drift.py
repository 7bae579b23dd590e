"""Clock drift: untouched kernels that all moved by one factor. Each capture has a clock of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Floats, Integers, column_medians
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.partners import (
    ENOUGH_OTHERS,
    Rank,
    captures_of,
    numbered_ranks,
    paired_in_order,
)
from pytest_fusionscope.review.samples import Partners

MIN_CONTROL_KINDS = 5
SAME_FACTOR = 0.05
_SAME_PIPE_RATIO = 0.1
_SHARE_THAT_MUST_AGREE = 0.8
_STEPS_SAMPLED = 32
# Past this factor the arms ran under different conditions, or the change itself slows everything.
MOST_DRIFT = 1.25
_WORTH_SAYING = 0.005
RANK_DRIFT = "rank-drift"
# Among many captures, one is apart by this many deviations of the others, and by at least this share.
_APART_SIGMAS, _LEAST_APART = 5, 0.02

# For each pair of steps, by capture number: rows of time, cycles and pipe ratios, and a column per kind.
_Controls = list[dict[int, Floats]]


@dataclass(frozen=True)
class Drift:
    """Factors are after over before; None or absent where the controls cannot say."""

    # That of the middle capture.
    time: float | None
    note: str
    # What is divided out, by the number of the capture in the after arm.
    times: Mapping[int, float] = field(default_factory=dict)
    cycles: Mapping[int, float] = field(default_factory=dict)
    # The captures that may be compared in pairs, so that what sets one pair apart is no noise.
    partners: Partners = ()
    # The captures whose factor is not that of the others.
    apart: tuple[Rank, ...] = ()

    @property
    def is_too_large(self) -> bool:
        return self.time is not None and _too_large(self.time)

    def of(self, rank: Rank) -> float | None:
        own = [self.times[number] for number in rank.captures[1] if number in self.times]
        return fmean(own) if own else None

    def contrast(self, rank: Rank) -> str:
        own, usual = (self.of(rank) or 1) - 1, (self.time or 1) - 1
        return f"the untouched kernels moved by {own:+.1%}, against {usual:+.1%} in the middle capture"

    def aside(self, rank: Rank) -> str:
        """For a figure of this rank, which is then not the one that its capture shows."""
        moved = (self.of(rank) or 1) - 1
        return f" (with its drift of {moved:+.1%} divided out)" if abs(moved) >= _WORTH_SAYING else ""


class _Moved(NamedTuple):
    time: float
    cycles: float | None
    as_one: bool


def find_drift(pairing: Pairing) -> Drift:
    old, new, kinds = _controls(pairing)
    ranks = numbered_ranks(pairing)
    partners = tuple(rank.captures for rank in ranks)
    if kinds < MIN_CONTROL_KINDS:
        note = f"unknown: {kinds} untouched kinds of kernel, and it takes {MIN_CONTROL_KINDS}"
        return Drift(None, note, partners=partners)
    was, now = (list(captures_of(pairing, side)) for side in (0, 1))
    pooled = _moved(old, new, (was, now))
    if pooled is None:
        return Drift(None, "unknown: the untouched kernels have no duration", partners=partners)
    runs = [rank._replace(captures=(rank.captures[0], [n])) for rank in ranks for n in rank.captures[1]]
    runs = runs or paired_in_order(pairing, _fastest_first(old, was), _fastest_first(new, now))
    moved = _believed({r.captures[1][0]: m for r in runs if (m := _moved(old, new, r.captures))}, pooled)
    if not moved:
        return Drift(None, "none divided out: the untouched kernels did not move as one", partners=partners)
    times = {number: each.time for number, each in moved.items()}
    usual = _middle(times.values())
    # Pairing by speed flatters the arms, unless each pair's difference in speed is divided out.
    if not ranks and len(was) == len(now) == len(times) >= MIN_REPEATS:
        partners = tuple(run.captures for run in runs)
    apart = [] if _too_large(usual) else [number for number in times if _is_apart(number, times, usual)]
    return Drift(
        usual,
        _note(kinds, list(times.values()), len(now)),
        times,
        {number: each.cycles for number, each in moved.items() if each.cycles},
        partners,
        tuple(run for run in runs if run.captures[1][0] in apart),
    )


def _too_large(factor: float) -> bool:
    return not 1 / MOST_DRIFT <= factor <= MOST_DRIFT


def _is_apart(number: int, times: Mapping[int, float], usual: float) -> bool:
    others = [factor / usual for other, factor in times.items() if other != number]
    usual_spread = _APART_SIGMAS * stdev(others) if len(others) >= ENOUGH_OTHERS else SAME_FACTOR
    allowed = min(SAME_FACTOR, max(_LEAST_APART, usual_spread))
    return _too_large(times[number]) or abs(times[number] / usual - 1) > allowed


def _middle(factors: Iterable[float]) -> float:
    """Of two in the middle the one nearer to 1, since their mean may be true of no capture."""
    ordered = sorted(factors)
    return min(ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2], key=lambda each: abs(each - 1))


def _believed(moved: dict[int, _Moved], pooled: _Moved) -> dict[int, _Moved]:
    """A capture whose kernels scatter keeps its factor only if the other captures bear it out."""
    sure = [each.time for each in moved.values() if each.as_one]
    if sure and 2 * len(sure) >= len(moved):
        usual = _middle(sure)
    elif pooled.as_one:
        usual = pooled.time
    else:
        return {}
    return {n: each for n, each in moved.items() if each.as_one or abs(each.time / usual - 1) <= SAME_FACTOR}


def _note(kinds: int, factors: list[float], captures: int) -> str:
    low, high = (f"{pick(factors) - 1:+.1%}" for pick in (min, max))
    moved = f"{kinds} untouched kinds of kernel moved by"
    if len(factors) < captures:
        return f"{moved} {low} to {high} in {len(factors)} of {captures} captures; divided out of those"
    if max(factors) - min(factors) >= _WORTH_SAYING:
        return f"{moved} {low} to {high}; each capture's own factor is divided out"
    return f"{moved} {_middle(factors) - 1:+.1%}; divided out"


def _controls(pairing: Pairing) -> tuple[_Controls, _Controls, int]:
    """Those of each arm, and how many kinds of kernel they are."""
    olds, news, kinds = [], [], set()
    for pair in (pair for pair in pairing.pairs if pair.primary):
        controls = pair.untouched & ~pair.varying
        controls[pair.old[pair.before.communication]] = False
        own = np.unique(pair.old[controls[pair.old]])
        kinds.update(own.tolist())
        olds.append(_figures(pair.before, pair.old, own))
        news.append(_figures(pair.after, pair.new, own))
    return olds, news, len(kinds)


def _fastest_first(controls: _Controls, numbers: list[int]) -> list[int]:
    shared = [each for each in controls if len(each) == len(numbers)]
    return sorted(numbers, key=lambda number: sum(each[number][0].sum() for each in shared))


def _moved(olds: _Controls, news: _Controls, captures: tuple[list[int], list[int]]) -> _Moved | None:
    """From these captures before to those after. None if they share no kernel that takes time."""
    columns = []
    for pair in zip(olds, news, strict=True):
        sides = [[side[n] for n in own if n in side] for side, own in zip(pair, captures, strict=True)]
        if all(sides):
            columns.append(np.array([np.mean(side, axis=0) for side in sides]))
    if not columns:
        return None
    old, new = np.concatenate(columns, axis=2)
    timed = (old[0] > 0) & (new[0] > 0)
    old, new = old[:, timed], new[:, timed]
    if not timed.any():
        return None
    ratios = new[0] / old[0]
    order = np.argsort(ratios)
    factor = float(ratios[order[np.searchsorted(np.cumsum(old[0][order]), old[0].sum() / 2)]])
    agree = (np.abs(ratios / factor - 1) <= SAME_FACTOR) & ~(
        np.abs(new[2:] - old[2:]) > _SAME_PIPE_RATIO
    ).any(axis=0)
    as_one = agree.sum() >= MIN_CONTROL_KINDS and old[0][agree].sum() >= _SHARE_THAT_MUST_AGREE * old[0].sum()
    agree |= not as_one
    counted = agree & (old[1] > 0) & (new[1] > 0)
    cycles = float(np.median(new[1][counted] / old[1][counted])) if counted.any() else None
    return _Moved(float(np.median(ratios[agree])), cycles, bool(as_one))


def _figures(group: AlikeSteps, tokens: Integers, kinds: Integers) -> dict[int, Floats]:
    places = np.flatnonzero(np.isin(tokens, kinds))
    column = np.searchsorted(kinds, tokens[places])
    launches = np.bincount(column, minlength=len(kinds))
    by_capture = {}
    for capture, (number, rows) in group.rows.items():
        c = capture.counters(rows[:: -(-len(rows) // _STEPS_SAMPLED), places])
        sums = [
            np.bincount(column, column_medians(v), len(kinds))
            for v in (c.duration_us, c.cycles, c.mac, c.vec, c.load)
        ]
        by_capture[number] = np.array([*sums[:2], *(each / launches for each in sums[2:])])
    return by_capture
