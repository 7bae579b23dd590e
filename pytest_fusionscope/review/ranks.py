"""A job is as slow as its slowest rank, which a mean over an arm's captures would hide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.samples import Difference, Sample, difference

_MOST_NAMED = 8


class View(NamedTuple):
    """Some captures of each arm, by their numbers, which are compared with each other."""

    captures: tuple[list[int], list[int]]
    # Empty for the whole of both arms.
    label: str = ""
    # False where nothing says whether the captures are ranks or repeats.
    is_sure: bool = True

    @property
    def where(self) -> str:
        return self.label and f" on {self.label}"

    def of(self, samples: tuple[Sample, Sample]) -> tuple[Sample, Sample]:
        old, new = (
            each.where(np.isin(each.captures, own)) for each, own in zip(samples, self.captures, strict=True)
        )
        return old, new


def views_of(pairing: Pairing, times: tuple[Sample, Sample]) -> list[View]:
    """Each rank. Captures without a rank number are compared as a whole, and then in order of `times`."""
    old, new = pairing.captures(0), pairing.captures(1)
    ranks: dict[int | None, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, captures in enumerate((old, new)):
        for number, capture in captures.items():
            ranks[capture.rank][side].append(number)
    if len(ranks) > 1 and None not in ranks:
        return [View(captures, f"rank {rank}") for rank, captures in ranks.items()]
    views = [View((list(old), list(new)))]
    was, now = (_slowest_first(each.known()) for each in times)
    if len(now) > 1:
        pairs = zip(was, now, strict=True) if len(was) == len(now) else [(was[0], now[0])]
        views += [View(([one], [other]), new[other].id, is_sure=False) for one, other in pairs]
    return views


def _slowest_first(times: Sample) -> list[int]:
    numbers: list[int] = np.unique(times.captures).tolist()
    return sorted(numbers, key=lambda number: -times.where(times.captures == number).centre)


def named(captures: Sequence[Capture]) -> str:
    names = [each.id if each.rank is None else f"rank {each.rank} ({each.id})" for each in captures]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def lagging(
    pairing: Pairing, times: tuple[Sample, Sample], settings: Settings
) -> Iterator[tuple[View, Difference, float]]:
    """The ranks where a site saves under half of what it does on the others, with their time after."""
    views = [view for view in views_of(pairing, times) if view.label]
    own = (
        difference(*view.of(times), settings, settings.shape_noise_pct, tests=len(views)) for view in views
    )
    found = [(view, each) for view, each in zip(views, own, strict=True) if each and each.before]
    for view, each in found if len(found) > 1 else ():
        others = [other for _, other in found if other is not each]
        expected_us = each.before * median(other.saved / other.before for other in others)
        if expected_us > 0 and each.saved + each.noise < expected_us / 2:
            yield view, each, median(other.after for other in others)
