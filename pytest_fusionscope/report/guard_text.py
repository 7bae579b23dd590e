"""Why a guard's comparison with its record fails."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.report.review_summary import verdict_line, why_no_review
from pytest_fusionscope.report.review_text import moved_operators, short_title
from pytest_fusionscope.report.terminal import table_text
from pytest_fusionscope.review.results import Comparison, Regression

_TABLE_WIDTH = 110
_CAUSES_SHOWN, _OPERATORS_SHOWN = 5, 12


def guard_text(comparison: Comparison, *, time: bool) -> str:
    """Empty if the guard holds. Without `time`, only what does not vary between runs counts."""
    reviews = comparison.reviews
    if time:
        causes = [
            comparison.slower,
            *(verdict_line(each) for each in reviews if each.harms),
            comparison.in_doubt,
        ]
        causes += [why_no_review(comparison)] if comparison.outcome is Outcome.UNKNOWN else []
    else:
        causes = [f"{short_title(each)}: {each.unfuses}" for each in reviews if each.unfuses]
    found = list(dict.fromkeys(filter(None, (*causes, comparison.unfuses))))
    if not found:
        return ""
    moved = [each for each in moved_operators(comparison) if time or each.calls[0] != each.calls[1]]
    rows = [
        [each.op, "{:g} -> {:g}".format(*each.calls), *["{:,.1f} -> {:,.1f}".format(*each.time_us)] * time]
        for each in moved[:_OPERATORS_SHOWN]
    ]
    columns = ("operator", "calls a step", *["us a step"] * time)
    table = [table_text(columns, rows, _TABLE_WIDTH, (1, 2))] if rows else []
    return "\n".join([*map(printable, found[:_CAUSES_SHOWN]), *table])


def counts_text(moved: Sequence[Regression]) -> str:
    """Against a record of schema 1."""
    if not moved:
        return ""
    rows = [list(map(str, each)) for each in moved]
    table = table_text(("operator", "figure", "old", "new"), rows, _TABLE_WIDTH, (2, 3))
    return as_lines(["some operators no longer run as the record says", table])
