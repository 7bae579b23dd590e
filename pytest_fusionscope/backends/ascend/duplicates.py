"""Rows that state one task twice, as when two exports of a run were joined."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.backends.ascend.qualification import COARSE_NS, some_rows
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.table import KernelTable, Mask

DUPLICATE_ROWS = "duplicate-rows"


def without_duplicates(table: KernelTable, communication: Mask) -> tuple[KernelTable, Finding] | None:
    """None if there are none. `table` is in start order, with ties broken by content."""
    duration_us = table.number("duration_us")
    later = np.flatnonzero(table.start_ns[1:] == table.start_ns[:-1]) + 1
    for values in (duration_us, table.text("name").codes, table.text("stream").codes):
        later = later[values[later] == values[later - 1]]
    # The profiler itself repeats collectives, and tasks that take no time can share an instant.
    if not (~communication[later] & (duration_us[later] > 0)).any():
        return None
    # Rounding makes different launches tie, and has a finding of its own.
    if table.rounded_start_row is not None or not (table.start_ns % COARSE_NS).any():
        return None
    message = (
        f"{some_rows(table.row[later])}: the same name, stream, start and duration as another row, "
        "so each task is counted once; if files were joined, use the profiler's original file"
    )
    return table.take(np.delete(np.arange(len(table)), later)), warning(DUPLICATE_ROWS, message)
