"""Which captures of the two arms belong together, and what to call them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.samples import Sample
from pytest_fusionscope.review.stages import rank_of

# With fewer other ranks than this, their changes may agree by luck.
ENOUGH_OTHERS = 5
_MOST_NAMED = 8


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


def captures_of(pairing: Pairing, side: int) -> dict[int, Capture]:
    """By their numbers in the arm."""
    return {number: c for group in pairing.groups(side) for c, (number, _) in group.rows.items()}


def numbered_ranks(pairing: Pairing) -> list[Rank]:
    """Empty unless there are several, and every capture has a rank number."""
    numbered: dict[int | None, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        for number, capture in captures_of(pairing, side).items():
            numbered[rank_of(capture)][side].append(number)
    if len(numbered) < 2 or None in numbered:
        return []
    return [Rank(f"rank {rank}", own, True) for rank, own in numbered.items()]


def paired_in_order(pairing: Pairing, was: list[int], now: list[int]) -> list[Rank]:
    """If the arms have not as many captures, each one after is set against all before."""
    new = captures_of(pairing, 1)
    partners = [[number] for number in was] if len(was) == len(now) else [was] * len(now)
    return [Rank(new[n].id, (own, [n]), False) for own, n in zip(partners, now, strict=True)]


def named(captures: Sequence[Capture]) -> str:
    names = [c.id if (rank := rank_of(c)) is None else f"rank {rank} ({c.id})" for c in captures]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
