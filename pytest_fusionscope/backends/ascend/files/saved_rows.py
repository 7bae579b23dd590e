"""A run's rows as text, for a table that adds columns to them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.backends.ascend.files.csv_dialect import data_rows, sniff
from pytest_fusionscope.capture.model import Capture


def csv_rows(files: Sequence[Path]) -> Iterator[list[str]]:
    dialects = [sniff(path) for path in files]
    header = list(dialects[0].header)
    yield header
    for dialect in dialects:
        order = [dialect.header.index(title) if title in dialect.header else None for title in header]
        for _, cells, _ in data_rows(dialect):
            yield (
                cells if list(dialect.header) == header else ["" if at is None else cells[at] for at in order]
            )


def rebuilt_rows(captures: Sequence[Capture]) -> Iterator[list[str]]:
    """For a database or an extension's format: the columns that were read, under kernel_details' titles."""
    first = captures[0].table
    yield [columns.title(column) for column in ("start", *first.texts, *first.numbers)]
    order = np.argsort(np.concatenate([capture.table.row for capture in captures]))
    places = [(capture.table, index) for capture in captures for index in range(capture.rows)]
    for table, index in (places[at] for at in order.tolist()):
        numbers = (float(values[index]) for values in table.numbers.values())
        yield [
            str(Decimal(int(table.start_ns[index])).scaleb(-3)),
            *(labels[index] or "N/A" for labels in table.texts.values()),
            *("N/A" if math.isnan(value) else f"{value:.15g}" for value in numbers),
        ]
