"""Collect batches of cells, from any reader, into a KernelTable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.backends.ascend.files.cells import is_missing, parse_floats, parse_start_ns, to_numpy
from pytest_fusionscope.backends.ascend.files.decimal_marks import BadCell, DecimalMarks
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture.table import Floats, Integers, KernelTable, Labels, Mask

MAX_ROWS = 20_000_000
_MAX_DURATION_US = 1e12  # eleven days
# A spreadsheet may show a ratio of 0.052 as 5.2%. The utilisation is in percent already.
_PERCENT_EXPONENTS = dict.fromkeys(columns.RATIO_COLUMNS, "e-2") | {"cube_utilization": "e0"}

# Names a cell for an error message, from its data row in the file and its column.
Locator = Callable[[int, str], str]


class TableBuilder:
    def __init__(self, expected_rows: int = 0) -> None:
        self.rows = 0
        # Room that is never written costs no memory, so a generous guess saves copying.
        self._expected_rows = min(expected_rows, MAX_ROWS)
        self._columns: dict[str, Any] = {}
        self._codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._rounded_start_row: int | None = None
        self._marks = DecimalMarks()

    def add(self, batch: Mapping[str, Any], first_row: int, place: Locator) -> None:
        """Add pyarrow arrays, keyed by column. Numbers may still be text."""
        if self._columns and set(batch) != set(self._columns):
            raise FusionscopeError(f"{place(first_row, 'name')}: its columns differ from the first slice's")
        if not first_row:  # each slice may have been saved in its own way
            self._marks = DecimalMarks()
        self._marks.learn({column: batch[column] for column in batch if column not in columns.TEXT_COLUMNS})
        for column, array in batch.items():
            try:
                self._append(column, self._convert(column, array))
            except BadCell as bad:
                raise FusionscopeError(
                    f"{place(first_row + bad.index, column)}: {bad}; "
                    "mend the cell or export the capture again"
                ) from None
        self.rows += len(batch["name"])
        if self.rows > MAX_ROWS:
            raise FusionscopeError(
                f"{place(first_row, 'name')}: past the limit of {MAX_ROWS:,} rows; profile fewer steps"
            )

    def _append(self, column: str, values: Integers | Floats) -> None:
        stored, end = self._columns.get(column, values[:0]), self.rows + len(values)
        if end > len(stored):
            earlier, stored = stored, np.empty(max(self._expected_rows, 2 * end), values.dtype)
            stored[: self.rows] = earlier[: self.rows]
        stored[self.rows : end] = values
        self._columns[column] = stored

    def _convert(self, column: str, array: Any) -> Integers | Floats:
        if column in columns.TEXT_COLUMNS:
            return self._encode(column, array)
        decimal = self._marks.of(column, array, whole=column in columns.WHOLE_NUMBER_COLUMNS)
        if column == "start":
            starts, rounded = parse_start_ns(array, decimal)
            if rounded is not None and self._rounded_start_row is None:
                self._rounded_start_row = self.rows + rounded
            return starts
        values = parse_floats(array, decimal, _PERCENT_EXPONENTS.get(column))
        if column == "duration_us":
            _refuse(np.isnan(values), array, "the duration is missing")
            _refuse(values < 0, array, "the duration {} is negative")
            _refuse(values > _MAX_DURATION_US, array, "{} is not a duration in microseconds")
        elif column in ("step", "device"):
            _refuse(np.isinf(values), array, "{} is not a number")
        return values

    def _encode(self, column: str, array: Any) -> Integers:
        if not pa.types.is_dictionary(array.type):
            array = pc.dictionary_encode(array)
        known = self._codes[column]
        texts = [*array.dictionary.to_pylist(), ""]
        codes = np.array([known.setdefault(text.strip(), len(known)) for text in texts], np.int32)
        indices = to_numpy(array.indices, np.int32)
        if array.null_count:
            indices = np.where(is_missing(array), len(texts) - 1, indices)
        encoded: Integers = codes[indices]
        if column == "name":
            _refuse(encoded == known[""], array, "the kernel has no name")
        return encoded

    def finish(self, where: object) -> KernelTable:
        if not self.rows:
            raise FusionscopeError(f"{where}: it holds no kernel rows; profile a step that runs on the NPU")
        joined = {column: values[: self.rows] for column, values in self._columns.items()}
        start_ns = joined.pop("start")
        texts = {column: Labels(joined.pop(column), list(codes)) for column, codes in self._codes.items()}
        return KernelTable(np.arange(self.rows), start_ns, texts, joined, self._rounded_start_row)


def _refuse(bad: Mask, array: Any, cause: str) -> None:
    if bad.any():
        index = int(bad.argmax())
        raise BadCell(index, cause.format(array[index].as_py()))
