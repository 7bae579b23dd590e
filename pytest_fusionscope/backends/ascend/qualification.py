"""Whether a capture can carry a benefit estimate, and what else its reader should know."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.table import ORDER_LOST, Integers, KernelTable, Mask

RECOLLECT = (
    "Collect again with `msprof --task-time=l1 --aic-mode=task-based --aic-metrics=PipeUtilization`, or in "
    "torch_npu with `_ExperimentalConfig(profiler_level=ProfilerLevel.Level1, "
    "aic_metrics=AiCMetrics.PipeUtilization)`."
)
COARSE_NS = 10_000
_ROWS_PAST_CHANCE = 3
_ONLY_ROUGH = "so any plan is rough and no unit is priced"
_PIPES = ("vec", "mac", "mte2", "mte3")


def qualify(table: KernelTable, compute: Mask, impossible: Mask) -> Iterator[Finding]:
    yield from _rounded_starts(table, compute)
    sound = ~impossible
    missing, active = [], False
    for pipe in _PIPES:
        family = [values[sound] for name, values in table.numbers.items() if name.endswith(f"{pipe}_ratio")]
        active = active or any((values > 0).any() for values in family)
        if not any(np.isfinite(values).any() for values in family):
            missing.append(pipe)
    if missing:
        names = ", ".join(f"{pipe}_ratio" for pipe in missing)
        yield Finding(
            "no-pipe-ratios",
            f"no row has a usable {names}, {_ONLY_ROUGH}. {_remedy(table, missing)}",
        )
    elif not active:
        yield Finding("zero-pipe-ratios", f"every pipe ratio is 0, {_ONLY_ROUGH}. {RECOLLECT}")
    if impossible.any():
        yield warning(
            "impossible-counters",
            f"{some_rows(table.row[impossible])}: impossible counters (core time far above the duration, "
            "or a ratio out of range), read as unknown",
        )
    shapes = table.text("input_shapes")
    if not shapes.where(map(bool, shapes.values)).any():
        yield warning(
            "no-shapes",
            "no tensor shapes are recorded, "
            "so only catalogue patterns and chains that you name become units; "
            "collect at Level1 or above",
        )


def _remedy(table: KernelTable, missing: list[str]) -> str:
    if missing == ["vec"] and "vec_ratio" in table.numbers:
        return (
            "The other pipes are counted, as on a 310B, which never gives vec_ratio with any setting. "
            "Use --structure-only, and judge a built fusion by its times with `fusionscope review`."
        )
    if re.search(r"310P|910(Pro|Premium)?A|910$", table.database_chip):
        return (
            f"The database of an {table.database_chip} never holds per-kernel counters. Give the CSV export "
            "of this run: `msprof --export=on --output=<PROF folder>`, or `export_type=Text` in torch_npu."
        )
    return RECOLLECT


def some_rows(rows: Integers) -> str:
    shown = ", ".join(map(str, np.sort(rows)[:5]))
    return f"data row{'s' * (len(rows) > 1)} {shown}" + (
        f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
    )


def _rounded_starts(table: KernelTable, compute: Mask) -> Iterator[Finding]:
    """A spreadsheet keeps 15 digits at most, which is 10 us of Unix time, and may show fewer."""
    row = table.rounded_start_row
    if row is None and not (table.start_ns % 1000).any():
        order = np.flatnonzero(compute)
        order = order[np.argsort(table.text("stream").codes[order], kind="stable")]
        gap_us = np.diff(table.start_ns[order]) / 1000
        same_stream = np.diff(table.text("stream").codes[order]) == 0
        earlier_us = table.number("duration_us")[order[:-1]]
        clash = same_stream & (gap_us == 0) & (earlier_us > 0)
        if clash.any():
            row = int(table.row[order[1:][clash]].min())
    if row is not None:
        yield Finding(
            ORDER_LOST,
            f"data row {row}: the start times were rounded, as a spreadsheet does on saving, "
            "so the order and "
            "overlap of kernels are lost. Use the profiler's original file, or import that column as text.",
            column="Start Time(us)",
        )
    elif len(table) >= _ROWS_PAST_CHANCE and not (table.start_ns % COARSE_NS).any():
        message = (
            "the start times look rounded to 10 us, as a spreadsheet saves them. "
            "No two kernels tie, so their "
            "order holds, but gaps, overlaps and step periods are that coarse; "
            "use the profiler's original file"
        )
        yield Finding("start-times-coarse", message, "warning", column="Start Time(us)")
