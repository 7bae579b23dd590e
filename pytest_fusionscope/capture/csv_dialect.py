"""Work out how a CSV was saved, and walk it line by line when a fault must be located."""

from __future__ import annotations

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import decode
from pytest_fusionscope.capture import columns

MAX_FILE_BYTES = 16 * 2**30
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
    # Bytes before the first data row, in the file's own encoding.
    data_offset: int
    positions: dict[str, int]


@contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the file's content, unpacked if it is gzip, and the file itself for measuring progress."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FusionscopeError(f"{path}: larger than the limit of 16 GiB; profile fewer steps")
        with path.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            yield (cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if packed else raw), raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FusionscopeError(f"{path}: the gzip data is cut off or damaged; copy it again") from error
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot read it: {error.strerror or error}") from error


def sniff(path: Path) -> Dialect:
    with opened(path) as (content, _):
        head = content.read(_HEAD_BYTES)
    if not head.strip():
        raise FusionscopeError(f"{path}: the file is empty; export the capture again")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FusionscopeError(f"{path}: this is a workbook or an archive; use the profiler's own CSV")
    text, encoding, mark = decode(_whole_characters(head), path)
    offset = len(mark)
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        offset += len(line.encode(encoding))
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


def data_rows(dialect: Dialect) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each non-blank row's line number, its cells, and whether a line end follows it."""
    with opened(dialect.path) as (content, _):
        content.read(dialect.data_offset)
        text = io.TextIOWrapper(content, dialect.encoding, "replace", newline="")
        lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")
        for number, line in enumerate(lines, dialect.header_line + 1):
            if len(line) >= MAX_LINE_CHARACTERS:
                raise FusionscopeError(
                    f"{dialect.path}:{number}: the line is past the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters"
                )
            if not is_blank(line, dialect.delimiter):
                cells = next(csv.reader([line.replace("\0", "?")], delimiter=dialect.delimiter))
                yield number, cells, line.endswith(("\n", "\r"))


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
