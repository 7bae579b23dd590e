"""A capture's nearest misses and unknown operators, in a few lines for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_fusionscope.analysis.results import Analysis, RecognisedOperator
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.report.formatting import number

_MAX_MISSES, _MAX_UNKNOWN = 3, 6


def operator_lines(capture: Analysis) -> Iterator[str]:
    pooled: dict[tuple[str, str | None, str | None], list[RecognisedOperator]] = defaultdict(list)
    for found in (found for block in capture.blocks for found in block.operators):
        pooled[found.pattern, found.operator, found.nearest_miss].append(found)
    longest_first = sorted(pooled.values(), key=lambda group: -sum(found.total_us for found in group))
    for group in [group for group in longest_first if group[0].nearest_miss][:_MAX_MISSES]:
        yield f"nearest miss: {group[0].nearest_miss} ({_where(group)})"
    if unknown := capture.unknown_operators:
        shares = (
            f"{printable(each.op)} {number(each.time_pct, unit='%')}" for each in unknown[:_MAX_UNKNOWN]
        )
        more = f" and {len(unknown) - _MAX_UNKNOWN} more" if len(unknown) > _MAX_UNKNOWN else ""
        yield f"unknown operators, by their share of the compute time: {', '.join(shares)}{more}"


def _where(group: list[RecognisedOperator]) -> str:
    sites = sum(len(found.row_matrix) for found in group)
    return f"{sites:,} site{'s' * (sites > 1)} from row {min(found.first_row for found in group)}"
