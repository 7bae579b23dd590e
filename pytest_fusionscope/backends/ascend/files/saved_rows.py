"""A run's rows as text, for a table that adds columns to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_fusionscope.backends.ascend.files.csv_dialect import data_rows, sniff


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
