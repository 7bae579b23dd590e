"""Kernel rows held by column, with repeated text stored once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# The code of the finding that start times no longer tell the order of the kernels.
ORDER_LOST = "start-times-rounded"
TENSOR_COLUMNS = (
    "input_shapes",
    "input_dtypes",
    "input_formats",
    "output_shapes",
    "output_dtypes",
    "output_formats",
)
Floats = NDArray[np.float64]
Integers = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Labels:
    codes: Integers
    values: Sequence[str]

    def __getitem__(self, index: int) -> str:
        return self.values[int(self.codes[index])]

    def take(self, index: Integers) -> Labels:
        return Labels(self.codes[index], self.values)

    def where(self, per_value: Iterable[bool]) -> Mask:
        """Spread one answer per distinct value over the rows."""
        answers = np.fromiter(per_value, bool, len(self.values))
        return answers.take(self.codes) if answers.any() else np.zeros(self.codes.shape, bool)

    def ranks(self) -> Integers:
        """Codes that depend on the text alone, not on the order of the file."""
        order = sorted(range(len(self.values)), key=self.values.__getitem__)
        return np.argsort(order)[self.codes]

    @staticmethod
    def of(per_group: Iterable[str], groups: Integers) -> Labels:
        known: dict[str, int] = {}
        codes = np.array([known.setdefault(text, len(known)) for text in per_group], np.int32)
        return Labels(codes[groups], list(known))


@dataclass(frozen=True)
class KernelTable:
    """`row` is each kernel's 0-based data row in its file. Absent text is "", an absent number NaN."""

    row: Integers
    start_ns: Integers
    texts: Mapping[str, Labels]
    numbers: Mapping[str, Floats]
    rounded_start_row: int | None = None
    # The chip's name, in a table that was read from a database which gives it.
    database_chip: str = ""

    def __len__(self) -> int:
        return len(self.row)

    def text(self, column: str) -> Labels:
        return self.texts.get(column) or Labels(np.broadcast_to(np.int32(0), len(self)), [""])

    def number(self, *columns: str) -> Floats:
        """The first of `columns` that the table has."""
        for column in columns:
            if column in self.numbers:
                return self.numbers[column]
        return np.broadcast_to(np.float64("nan"), len(self))

    def take(self, index: Integers) -> KernelTable:
        return KernelTable(
            self.row[index],
            self.start_ns[index],
            {name: labels.take(index) for name, labels in self.texts.items()},
            {name: values[index] for name, values in self.numbers.items()},
            self.rounded_start_row,
            self.database_chip,
        )


def rows_as_text(tables: Sequence[KernelTable], title: Callable[[str], str]) -> Iterator[list[str]]:
    """A header, and then the rows of one file's tables in the order of that file. Starts are in us."""
    yield [title(column) for column in ("start", *tables[0].texts, *tables[0].numbers)]
    places = [(table, index) for table in tables for index in range(len(table))]
    for place in np.argsort(np.concatenate([table.row for table in tables])).tolist():
        table, index = places[place]
        numbers = (float(values[index]) for values in table.numbers.values())
        yield [
            str(Decimal(int(table.start_ns[index])).scaleb(-3)),
            *(labels[index] or "N/A" for labels in table.texts.values()),
            *("N/A" if math.isnan(value) else f"{value:.15g}" for value in numbers),
        ]


def group_rows(*columns: Labels) -> tuple[Integers, Integers]:
    """Number the distinct combinations in order of first appearance. Returns groups and first rows."""
    key = np.zeros(len(columns[0].codes), np.int64)
    capacity = 1
    for labels in columns:
        if capacity * len(labels.values) >= 2**62:
            distinct, key = np.unique(key, return_inverse=True)
            capacity = len(distinct)
        key *= len(labels.values)
        key += labels.codes
        capacity *= len(labels.values)
    # A hash table numbers values as they appear, and needs no sort.
    encoded = pc.dictionary_encode(pa.Array.from_buffers(pa.int64(), len(key), [None, pa.py_buffer(key)]))
    groups = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(key))
    return groups, np.searchsorted(
        np.maximum.accumulate(groups), np.arange(len(encoded.dictionary), dtype=np.int32)
    )


def column_medians(values: Floats) -> Floats:
    """Medians down axis 0, ignoring NaN; NaN where nothing is known."""
    if len(values) == 1:
        return np.asarray(values[0])
    ordered = np.ascontiguousarray(values.T)  # sorting is several times faster along contiguous memory
    ordered = np.sort(ordered, axis=1)
    known = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True), 1)
    low, high = (np.take_along_axis(ordered, middle, 1)[:, 0] for middle in ((known - 1) // 2, known // 2))
    return np.asarray((low + high) / 2)


def robust_deviation(values: Floats) -> float:
    """The median absolute deviation, scaled to equal the standard deviation of normal data."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))
