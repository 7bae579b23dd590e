"""A job waits for its slowest rank, which a mean over an arm's captures would hide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.partners import (
    ENOUGH_OTHERS,
    Rank,
    captures_of,
    numbered_ranks,
    paired_in_order,
)
from pytest_fusionscope.review.samples import Change, Sample, change

REVIEW_IT_ALONE = "a job waits for its slowest rank, so review that one alone"
# A rank stands out if the change leaves it this many times as slow as it leaves the others.
_STANDS_OUT = 1.25
_WAITING = (OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION)
# Further out, a normal tail is too small for a float.
_MOST_SIGMAS = 6


class SlowRank(NamedTuple):
    message: str
    # Whether the change is still a gain there.
    gains: bool


def ranks_of(pairing: Pairing, times: tuple[Sample, Sample]) -> list[Rank]:
    """Empty unless there are several. Captures without a rank number pair in the order of their `times`."""
    if numbered := numbered_ranks(pairing):
        return numbered
    if len(captures_of(pairing, 1)) < 2:
        return []
    return paired_in_order(pairing, *(_fastest_first(each.known()) for each in times))


def _fastest_first(times: Sample) -> list[int]:
    numbers: list[int] = np.unique(times.captures).tolist()
    return sorted(numbers, key=lambda number: times.where(times.captures == number).centre)


def noise_among_ranks(
    changes: Sequence[tuple[Rank, Change]], drift: Drift, settings: Settings
) -> list[float]:
    """How far each rank may move by chance. Only its peers can show how much whole runs differ."""
    sigmas = settings.noise_sigmas * math.sqrt(MIN_REPEATS)
    widening, most = _widening(len(changes), sigmas), settings.total_noise_pct / 100
    ratios = np.array([own.ratio or 1.0 for _, own in changes])
    noises = []
    for at, (rank, own) in enumerate(changes):
        others = np.delete(ratios, at)
        runs = sigmas * float(others.std(ddof=1)) if len(others) > 1 else 0.0
        if len(others) < ENOUGH_OTHERS and drift.of(rank) is None:
            runs = most
        # Capped, or ranks that really got slower would excuse one another.
        noises.append(widening * max(own.noise, min(runs, most) * own.before))
    return noises


def _widening(tests: int, sigmas: float) -> float:
    """The factor on a noise that makes a false alarm in any of these tests as rare as in a single one."""
    if tests < 2 or not 0 < sigmas < _MOST_SIGMAS:
        return 1.0
    normal = NormalDist()
    return -normal.inv_cdf(normal.cdf(-sigmas) / tests) / sigmas


def slow_ranks(measured: Measurement, drift: Drift, settings: Settings) -> list[SlowRank]:
    """The ranks on which one change does clearly worse than on the others, the worst first."""
    before, after = measured.before, measured.after
    # A kernel that communicates is longest on the rank that arrives first.
    if not after or any(kernel.family in _WAITING for kernel in (*before.kernels, *after.kernels)):
        return []
    times = before.time, after.time
    hidden_noise = settings.total_noise_pct / 100 * before.hidden_share * before.duration.centre
    changes = [
        (rank, own.at_least(hidden_noise))
        for rank in ranks_of(before.pairing, times)
        if (own := change(*rank.of(times), settings, settings.shape_noise_pct)) and own.before
    ]
    found = []
    tested = zip(changes, noise_among_ranks(changes, drift, settings), strict=True)
    for (rank, own), noise in sorted(tested, key=lambda each: each[0][1].saved) if len(changes) > 1 else ():
        others = [each for other, each in changes if other is not rank]
        expected_us = own.before * median(each.after / each.before for each in others)
        stands_out = own.after > max(_STANDS_OUT * expected_us, expected_us + own.noise)
        if stands_out or (-own.saved > noise and measured.time.outcome is Outcome.GAIN):
            message = (
                f"on {rank.label}, {'+'.join(dict.fromkeys(after.ops))} takes {own.after:,.1f} us a site"
                f"{drift.aside(rank)}, against {median(each.after for each in others):,.1f} on the others "
                f"and {own.before:,.1f} before the change; {REVIEW_IT_ALONE}"
            )
            found.append(SlowRank(message, own.outcome is Outcome.GAIN))
    return found
