"""Turn columns of text into numbers, as the profiler or a spreadsheet wrote them."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytest_fusionscope.backends.ascend.files.decimal_marks import BadCell, count_matching
from pytest_fusionscope.capture.table import Floats, Integers

MISSING_TEXTS = ("", "N/A", "n/a", "#N/A", "NA", "NULL", "null", "NaN", "nan", "None")
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_PERCENT_SIGN = r"(\d)[\s\x{a0}\x{202f}]*[%％]\s*$"
_MAX_START_US = 2**62 // 1000
# Fewer digits than this in exponent notation cannot tell microseconds of Unix time apart.
_START_DIGITS = 16


def to_numpy(array: Any, dtype: type[np.generic], words: int = 1) -> Any:
    """View a null-free array's buffer. pyarrow's own conversion would import pandas, which takes 0.4 s."""
    values = np.frombuffer(array.buffers()[1] or b"", dtype, (array.offset + len(array)) * words)
    return values[array.offset * words :: words]


def is_missing(array: Any) -> Any:
    """For an array that has nulls."""
    valid = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return valid[array.offset : array.offset + len(array)] == 0


def parse_floats(array: Any, decimal: str, percent_exponent: str | None = None) -> Floats:
    """Missing cells become NaN. `percent_exponent` stands in for a percent sign, where one is allowed."""
    parsed = array
    if array.type != pa.float64():
        if percent_exponent is not None:
            array = pc.replace_substring_regex(array, _PERCENT_SIGN, rf"\1{percent_exponent}")
        parsed = _cast_at_once(array, decimal)
        if parsed is None:
            return np.array([float(text or "nan") for text in _plain_numbers(array.to_pylist(), decimal)])
    values: Floats = to_numpy(parsed, np.float64)
    return np.where(is_missing(parsed), np.nan, values) if parsed.null_count else values


def _cast_at_once(array: Any, decimal: str) -> Any:
    """None if some cell needs a closer look."""
    if count_matching(array, "[.]" if decimal == "," else ","):
        return None
    try:
        return pc.cast(pc.replace_substring(array, decimal, "."), pa.float64())
    except pa.ArrowInvalid:
        return None


def parse_start_ns(array: Any, decimal: str) -> tuple[Integers, int | None]:
    """Parse microseconds exactly, since a float64 resolves only 0.25 us of Unix time.

    Also returns the index of the first cell that exponent notation has rounded, if any.
    """
    trimmed = pc.utf8_trim_whitespace(array)
    characters = bytes(trimmed.buffers()[2] or b"")
    has_exponent = b"e" in characters or b"E" in characters
    if not trimmed.null_count and not has_exponent:
        try:
            exact = pc.cast(trimmed, pa.decimal128(19, 3))
        except pa.ArrowInvalid:
            pass
        else:
            starts = to_numpy(exact, np.int64, words=2).copy()
            if ((starts >= 0) & (starts < _MAX_START_US * 1000)).all():
                return starts, None
    nanoseconds, rounded = [], None
    for index, text in enumerate(_plain_numbers(trimmed.to_pylist(), decimal)):
        if text is None:
            raise BadCell(index, "the start time is missing")
        value = Decimal(text)
        if not 0 <= value < _MAX_START_US:
            raise BadCell(index, f"{text} is not a start time in microseconds")
        _, digits, exponent = value.as_tuple()
        if rounded is None and int(exponent) > 0 and len(digits) < _START_DIGITS:
            rounded = index
        nanoseconds.append(int(value * 1000))
    return np.array(nanoseconds, np.int64), rounded


def _plain_numbers(cells: list[str | None], decimal: str) -> list[str | None]:
    """Rewrite a column with decimal commas, grouped thousands or stray spaces as Python reads numbers."""
    texts = [_tidy(cell) for cell in cells]
    group = "." if decimal == "," else ","
    grouped = re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{decimal}\d*)?(e-?\d)?")
    plain: list[str | None] = []
    for index, text in enumerate(texts):
        if text is not None:
            if group in text and not grouped.fullmatch(text):
                raise BadCell(
                    index, f"{cells[index]!r} mixes decimal marks with the rest of its column or file"
                )
            text = text.replace(group, "").replace(decimal, ".")
            if not _NUMBER.fullmatch(text):
                raise BadCell(index, f"{cells[index]!r} is not a number")
        plain.append(text)
    return plain


def _tidy(cell: str | None) -> str | None:
    if cell is None:
        return None
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    text = cell.strip()
    if " " in text and re.fullmatch(r"[+-]?\d{1,3}( \d{3})+([.,]\d*)?", text):
        text = text.replace(" ", "")
    return None if text in MISSING_TEXTS else text
