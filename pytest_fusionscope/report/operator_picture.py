"""A review's operator diff, as the parts of two bars: the step before, and the step after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.report.formatting import counted
from pytest_fusionscope.review.results import OperatorDiff

_MOST_NAMED = 20
# By their classes in page.css.
FATES = {"gone": "gone", "new": "new", "less": "less time", "more": "more time", "same": "no clear change"}


class Part(NamedTuple):
    """One operator, or several. Pairs are a step's, before and after."""

    label: str
    fate: str
    calls: tuple[float, float]
    time_us: tuple[float, float]


def operator_parts(operators: Sequence[OperatorDiff]) -> list[Part]:
    """The largest change first. Every operator is in one part, so that each bar is a whole step."""
    moved = [each for each in operators if each.moved]
    parts = [
        Part(each.op, _fate(each.calls, each.time_us), each.calls, each.time_us)
        for each in moved[:_MOST_NAMED]
    ]
    if smaller := moved[_MOST_NAMED:]:
        calls, time_us = _sums(smaller)
        parts.append(Part(counted(len(smaller), "smaller change"), _fate(calls, time_us), calls, time_us))
    if steady := [each for each in operators if not each.moved]:
        parts.append(
            Part(counted(len(steady), "other operator" if moved else "operator"), "same", *_sums(steady))
        )
    return parts


def _fate(calls: tuple[float, float], time_us: tuple[float, float]) -> str:
    if not calls[1]:
        return "gone"
    if not calls[0]:
        return "new"
    if time_us[0] == time_us[1]:
        return "same"
    return "more" if time_us[1] > time_us[0] else "less"


def _sums(operators: Sequence[OperatorDiff]) -> tuple[tuple[float, float], tuple[float, float]]:
    calls = sum(each.calls[0] for each in operators), sum(each.calls[1] for each in operators)
    time_us = sum(each.time_us[0] for each in operators), sum(each.time_us[1] for each in operators)
    return calls, time_us
