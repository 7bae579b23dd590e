"""The input's rows, with the theory columns added."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pytest_fusionscope.base.writing import replacing
from pytest_fusionscope.benefit.theory import CaptureTheory

THEORY_COLUMNS = (
    "theoretical_memory_time_us",
    "theoretical_compute_time_us",
    "theoretical_operator_time_us",
    "fixed_overhead_us",
    "bound_type",
    "duration_over_theoretical",
    "theory_supported",
)
_SIGNED_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*)([eE][+-]?\d+)?")


def write_theory_csv(theories: Sequence[CaptureTheory], rows: Iterator[list[str]], out: Path) -> None:
    """`theories` holds the devices of one run, and `rows` that run's header and rows."""
    captures = [theory.capture for theory in theories]
    order = np.argsort(np.concatenate([capture.table.row for capture in captures]))
    figures = np.concatenate(
        [
            np.stack((t.memory_us, t.compute_us, t.overhead_us, t.capture.duration_us, t.supported), axis=1)
            for t in theories
        ]
    )
    header = next(rows)
    # The output of an earlier run may be the input: its theory columns are replaced, not repeated.
    kept = [index for index, title in enumerate(header) if title not in THEORY_COLUMNS]
    with replacing(out) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*(_as_text(header[index]) for index in kept), *THEORY_COLUMNS])
        for cells, values in zip(rows, figures[order], strict=True):
            writer.writerow([*(_as_text(cells[index]) for index in kept), *_theory_cells(*values.tolist())])
        text.flush()
        text.detach()


def _as_text(cell: str) -> str:
    """A spreadsheet would run such a cell as a formula; a leading apostrophe keeps it text."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _SIGNED_NUMBER.fullmatch(cell.strip())
    return f"'{cell}" if is_formula else cell


def _figure(value: float) -> str:
    return "" if math.isnan(value) else np.format_float_positional(value, 9, fractional=False, trim="0")


def _theory_cells(
    memory_us: float, compute_us: float, overhead_us: float, duration_us: float, supported: float
) -> list[str]:
    time_us = max(memory_us, compute_us)
    bound = "" if math.isnan(time_us) else "memory" if memory_us >= compute_us else "compute"
    times = map(_figure, (memory_us, compute_us, time_us, overhead_us))
    return [*times, bound, _figure(duration_us / time_us), str(bool(supported))]
