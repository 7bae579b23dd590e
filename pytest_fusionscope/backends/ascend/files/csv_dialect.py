"""Work out how a CSV was saved, and walk it line by line when a fault must be located."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pyarrow as pa

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.backends.ascend.files.cells import MISSING_TEXTS
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import ENCODINGS_READ, decode
from pytest_fusionscope.capture.opening import opened

MAX_LINE_CHARACTERS = 2**17
_MAX_TITLE_LINES = 50
_HEAD_BYTES = 2**16
_DELIMITERS = ",;\t|"
# 0 is the high byte of an ASCII character in UTF-16.
_CUT_AFTER = b"\0\t\n\r,;"


@dataclass(frozen=True)
class Dialect:
    path: Path
    encoding: str
    delimiter: str
    header_line: int
    header: tuple[str, ...]
    # Bytes before the first data row, in UTF-8.
    data_offset: int
    positions: dict[str, int]


def sniff(path: Path) -> Dialect:
    with opened(path) as (content, _):
        head = content.read(_HEAD_BYTES)
    if not head.strip():
        raise FusionscopeError(f"{path}: the file is empty; export the capture again")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FusionscopeError(f"{path}: this is a workbook or an archive; use the profiler's own CSV")
    text, encoding, mark = decode(_whole_characters(head), path)
    offset = len(mark.encode())
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        offset += len(line.encode())
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.replace("\0", "?")], delimiter=delimiter), [])
            if columns.looks_like_header(cells):
                positions = columns.locate(cells, f"{path}:{number}")
                return Dialect(path, encoding, delimiter, number, tuple(cells), offset, positions)
    raise FusionscopeError(
        f"{path}: no header with 'Name', 'Start Time(us)' and 'Duration(us)' (or op_summary's spellings) "
        f"in the first {_MAX_TITLE_LINES} lines; give a kernel_details.csv or an op_summary.csv"
    )


def _whole_characters(head: bytes) -> bytes:
    """Cut after a separator or a line end at an even offset, which splits no character in any encoding."""
    if len(head) < _HEAD_BYTES:
        return head
    return head[: next((end for end in range(len(head), 0, -2) if head[end - 1] in _CUT_AFTER), None)]


@contextmanager
def opened_at_data(dialect: Dialect) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The rows below the header in UTF-8, and the file itself for measuring progress."""
    with opened(dialect.path) as (content, raw):
        if dialect.encoding != "utf_8":
            content = io.BufferedReader(
                pa.transcoding_input_stream(pa.PythonFile(content, "r"), dialect.encoding, "utf_8")
            )
        try:
            content.read(dialect.data_offset)
            yield content, raw
        except UnicodeError as error:
            raise FusionscopeError(f"{dialect.path}: cut off or not in {ENCODINGS_READ}: {error}") from error


def data_rows(dialect: Dialect) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each non-blank row's line number, its cells, and whether a line end follows it."""
    ended, number = True, dialect.header_line + 1

    def too_long() -> FusionscopeError:
        return FusionscopeError(
            f"{dialect.path}:{number}: the row is past the limit of {MAX_LINE_CHARACTERS:,} characters, "
            "or a quote is never closed"
        )

    def lines(text: IO[str]) -> Iterator[str]:
        nonlocal ended
        while line := text.readline(MAX_LINE_CHARACTERS):
            if len(line) >= MAX_LINE_CHARACTERS:
                raise too_long()
            ended = line.endswith(("\n", "\r"))
            yield line.replace("\0", "?")

    with opened_at_data(dialect) as (content, _):
        text = io.TextIOWrapper(content, "utf_8", "replace", newline="")
        # A quoted cell may hold line breaks, so a row may take several lines.
        rows = csv.reader(lines(text), delimiter=dialect.delimiter)
        try:
            for cells in rows:
                if _holds_data(cells, dialect):
                    yield number, cells, ended
                number = dialect.header_line + 1 + rows.line_num
        except csv.Error:
            raise too_long() from None


def _holds_data(cells: list[str], dialect: Dialect) -> bool:
    if len(cells) != len(dialect.header):
        return not is_blank("".join(cells), dialect.delimiter)
    return any(cells[at].strip() not in MISSING_TEXTS for at in dialect.positions.values())


def is_blank(line: str, delimiter: str) -> bool:
    return not line.strip(f' "\t\r\n{delimiter}')


def ragged_row_error(dialect: Dialect) -> FusionscopeError | None:
    width = len(dialect.header)
    for row, (line, cells, ended) in enumerate(data_rows(dialect)):
        if len(cells) == width:
            continue
        if len(cells) > width:
            cause = (
                f"the row is long: it runs past the last column {dialect.header[-1]!r}; "
                f"quote any cell that holds {dialect.delimiter!r}"
            )
        else:
            what = "the row is short" if ended else "the file is cut off"
            cause = f"{what}: it ends before column {dialect.header[len(cells)]!r}; export or copy it again"
        return FusionscopeError(
            f"{dialect.path}:{line}: data row {row} has {len(cells)} cells and the header {width}; {cause}"
        )
    return None
