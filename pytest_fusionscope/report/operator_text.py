"""A capture's recognised and unknown operators, in a few lines for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.report.formatting import number
from pytest_fusionscope.report.model import CaptureReport, OperatorReport

_MAX_OPERATORS, _MAX_MISSES, _MAX_UNKNOWN = 10, 3, 6


def operator_lines(capture: CaptureReport) -> Iterator[str]:
    pooled: dict[tuple[str, str | None, str | None], list[OperatorReport]] = defaultdict(list)
    for found in (found for block in capture.blocks for found in block.operators):
        pooled[found.pattern, found.operator, found.nearest_miss].append(found)
    longest_first = sorted(pooled.values(), key=lambda group: -sum(found.total_us for found in group))
    fitting = [group for group in longest_first if group[0].operator]
    fitting.sort(key=lambda group: not any(found.exclusive for found in group))
    if fitting:
        yield f"ready-made operators (chip {capture.chip or 'unknown'}), by the time of their kernels:"
    for group in fitting[:_MAX_OPERATORS]:
        first = group[0]
        call = f" ({first.call})" if first.call else ""
        choice = "" if any(found.exclusive for found in group) else ", as an alternative"
        yield f"  {first.pattern}: {first.operator}{call}, {_where(group)}{choice}"
        for condition in dict.fromkeys(text for found in group for text in found.conditions):
            yield f"    - {printable(condition)}"
    if len(fitting) > _MAX_OPERATORS:
        yield f"  and {len(fitting) - _MAX_OPERATORS} more, listed in the reports"
    for group in [group for group in longest_first if group[0].nearest_miss][:_MAX_MISSES]:
        yield f"nearest miss: {group[0].nearest_miss} ({_where(group)})"
    if unknown := capture.unknown_operators:
        shares = (
            f"{printable(each.op)} {number(each.time_pct, unit='%')}" for each in unknown[:_MAX_UNKNOWN]
        )
        more = f" and {len(unknown) - _MAX_UNKNOWN} more" if len(unknown) > _MAX_UNKNOWN else ""
        yield f"unknown operators, by their share of the compute time: {', '.join(shares)}{more}"


def _where(group: list[OperatorReport]) -> str:
    sites = sum(len(found.row_matrix) for found in group)
    return f"{sites:,} site{'s' * (sites > 1)} from row {min(found.first_row for found in group)}"
