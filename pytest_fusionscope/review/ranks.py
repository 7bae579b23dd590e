"""A job waits for its slowest rank, which a mean over an arm's captures would hide."""

from __future__ import annotations

from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.samples import Sample, change
from pytest_fusionscope.review.stages import rank_of

REVIEW_IT_ALONE = "a job waits for its slowest rank, so review that one alone"
# A rank stands out if the change leaves it this many times as slow as it leaves the others.
_STANDS_OUT = 1.25
_WAITING = (OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION)


class Rank(NamedTuple):
    label: str
    # The numbers of its captures in each arm.
    captures: tuple[list[int], list[int]]
    # False where nothing says that the captures are ranks, and not repeats.
    is_known: bool

    def of(self, samples: tuple[Sample, Sample]) -> tuple[Sample, Sample]:
        old, new = (
            each.where(np.isin(each.captures, own)) for each, own in zip(samples, self.captures, strict=True)
        )
        return old, new


class SlowRank(NamedTuple):
    message: str
    # Whether the change is still a gain there.
    gains: bool


def ranks_of(pairing: Pairing, times: tuple[Sample, Sample]) -> list[Rank]:
    """Empty unless there are several. Captures without a rank number pair in the order of their `times`."""
    old, new = ({n: c for g in pairing.groups(side) for c, (n, _) in g.rows.items()} for side in (0, 1))
    numbered: dict[int | None, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, captures in enumerate((old, new)):
        for number, capture in captures.items():
            numbered[rank_of(capture)][side].append(number)
    if len(numbered) > 1 and None not in numbered:
        return [Rank(f"rank {rank}", own, True) for rank, own in numbered.items()]
    if len(new) < 2:
        return []
    was, now = (_fastest_first(each.known()) for each in times)
    partners = [[number] for number in was] if len(was) == len(now) else [was] * len(now)
    return [Rank(new[n].id, (own, [n]), False) for own, n in zip(partners, now, strict=True)]


def _fastest_first(times: Sample) -> list[int]:
    numbers: list[int] = np.unique(times.captures).tolist()
    return sorted(numbers, key=lambda number: times.where(times.captures == number).centre)


def slow_ranks(measured: Measurement, settings: Settings) -> list[SlowRank]:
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
    for rank, own in sorted(changes, key=lambda each: each[1].saved) if len(changes) > 1 else ():
        others = [each for other, each in changes if other is not rank]
        expected_us = own.before * median(each.after / each.before for each in others)
        stands_out = own.after > max(_STANDS_OUT * expected_us, expected_us + own.noise)
        if stands_out or (own.outcome is Outcome.LOSS and measured.time.outcome is Outcome.GAIN):
            message = (
                f"on {rank.label}, {'+'.join(dict.fromkeys(after.ops))} takes {own.after:,.1f} us a site, "
                f"against {median(each.after for each in others):,.1f} on the others and {own.before:,.1f} "
                f"before the change; {REVIEW_IT_ALONE}"
            )
            found.append(SlowRank(message, own.outcome is Outcome.GAIN))
    return found
