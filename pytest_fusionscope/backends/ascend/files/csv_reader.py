"""Stream kernel_details and op_summary files into a KernelTable."""

from __future__ import annotations

import csv
import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.backends.ascend.files.cells import MISSING_TEXTS
from pytest_fusionscope.backends.ascend.files.csv_dialect import (
    MAX_LINE_CHARACTERS,
    Dialect,
    data_rows,
    is_blank,
    opened_at_data,
    ragged_row_error,
    sniff,
)
from pytest_fusionscope.backends.ascend.files.last_cell import cut_last_cell
from pytest_fusionscope.backends.ascend.files.table_builder import TableBuilder
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import decode
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.table import KernelTable

CHUNK_BYTES = 2 * 2**20
# Chunks are parsed while earlier ones are converted. More threads than this only wait for that.
_PARSERS = 2
_TYPICAL_CELL_BYTES = 4


def read_csv(
    paths: Sequence[Path], findings: list[Finding], progress: Progress
) -> tuple[KernelTable, list[int]]:
    """Read the slices of one export as one table. Also returns each file's row count."""
    dialects = [sniff(path) for path in paths]
    builder = TableBuilder(
        sum(d.path.stat().st_size // (_TYPICAL_CELL_BYTES * len(d.header)) for d in dialects)
    )
    counts = []
    for dialect in dialects:
        before = builder.rows
        for table in _tables(dialect, findings, progress):
            for batch in map(_without_blank_rows, table.to_batches()):
                if len(batch):
                    cells = dict(zip(batch.schema.names, batch.columns, strict=True))
                    builder.add(cells, builder.rows - before, partial(_cell_place, dialect))
        counts.append(builder.rows - before)
    pa.default_memory_pool().release_unused()  # what the parsing threads freed stays theirs otherwise
    return builder.finish(dialects[0].path), counts


def _tables(dialect: Dialect, findings: list[Finding], progress: Progress) -> Iterator[Any]:
    path, size = dialect.path, dialect.path.stat().st_size
    parsing: deque[Future[Any]] = deque()
    with opened_at_data(dialect) as (content, raw), ThreadPoolExecutor(_PARSERS) as pool:
        try:
            for chunk in _whole_lines(dialect, content, findings):
                parsing.append(pool.submit(_parse, dialect, chunk))
                if len(parsing) > _PARSERS:
                    yield parsing.popleft().result()
                    progress(path.name, raw.tell(), size)
            yield from (future.result() for future in parsing)
        except pa.ArrowInvalid as error:
            raise ragged_row_error(dialect) or FusionscopeError(f"{path}: not a CSV: {error}") from error


def _whole_lines(dialect: Dialect, content: IO[bytes], findings: list[Finding]) -> Iterator[memoryview]:
    """Chunks that end where a row does, so that memory stays flat."""
    # Stepping back over a part line spares copying every chunk, where the file allows it.
    can_step_back = isinstance(content, io.BufferedReader) and content.seekable()
    rest, lines = b"", memoryview(b"")
    while data := content.read(CHUNK_BYTES):
        data = rest + data
        end = _last_row_end(data, dialect)
        if end:
            lines = memoryview(data)[:end]
            yield lines
        elif len(data) > CHUNK_BYTES:
            raise pa.ArrowInvalid("a line has no end")
        rest = data[end:]
        if end and can_step_back:
            content.seek(-len(rest), io.SEEK_CUR)
            rest = b""
    if rest:
        findings += cut_last_cell(dialect, lines, rest)
        yield memoryview(rest + b"\n")


def _last_row_end(data: bytes, dialect: Dialect) -> int:
    """A line end inside a quoted cell ends no row."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r", -MAX_LINE_CHARACTERS)) + 1
    last = data[data.rfind(b"\n", 0, max(end - 1, 0)) + 1 : end]
    # The usual case spares counting every quote: the last line is a whole row.
    is_wide = last.count(dialect.delimiter.encode()) >= len(dialect.header) - 1
    if is_wide and not last.count(b'"') % 2 and b"\r" not in last.rstrip():
        return end
    lines = data[max(end - MAX_LINE_CHARACTERS, 0) : end].splitlines(keepends=True)
    earlier, quotes = end, data.count(b'"', 0, end)
    while quotes % 2 and lines:
        quotes -= lines[-1].count(b'"')
        earlier -= len(lines.pop())
    return end if quotes % 2 else earlier


def _lines_with_data(chunk: memoryview, delimiter: str) -> Iterator[bytes]:
    quoted = False
    for line in bytes(chunk).splitlines(keepends=True):
        toggles = bool(line.count(b'"') % 2)
        if quoted or toggles or not is_blank(line.decode("latin-1"), delimiter):
            yield line
        quoted ^= toggles


def _require_closed_quotes(dialect: Dialect, chunk: memoryview) -> None:
    """An open quote in a last column of free text would swallow the rows below it without a sign."""
    if len(dialect.header) - 1 in dialect.positions.values() or not bytes(chunk).count(b'"') % 2:
        return
    text = io.StringIO(bytes(chunk).decode("latin-1").replace("\0", "?"), newline="")
    try:
        deque(csv.reader(text, delimiter=dialect.delimiter, strict=True), 0)
    except csv.Error as error:
        raise ragged_row_error(dialect) or FusionscopeError(
            f"{dialect.path}: a quote is never closed; look in column {dialect.header[-1]!r}"
        ) from error


def _parse(dialect: Dialect, chunk: memoryview) -> Any:
    _require_closed_quotes(dialect, chunk)
    try:
        return _parse_as(pa.float64(), dialect, chunk)
    except pa.ArrowInvalid:
        # Not as the profiler writes it. Numbers stay text for a closer look, and a line of spaces or
        # stray separators, which has the wrong width but no data, is dropped.
        kept = b"".join(_lines_with_data(chunk, dialect.delimiter))
        # A file whose head is all ASCII shows its encoding only here.
        text = decode(kept + b"\n", dialect.path).text
        return _parse_as(pa.string(), dialect, text.encode())


def _parse_as(number: Any, dialect: Dialect, chunk: bytes | memoryview) -> Any:
    wanted = {position: column for column, position in dialect.positions.items()}
    names = [wanted.get(position, f"unused {position}") for position in range(len(dialect.header))]
    types = dict.fromkeys(columns.TEXT_COLUMNS, pa.dictionary(pa.int32(), pa.string())) | {
        "start": pa.string()
    }
    return pyarrow.csv.read_csv(
        pa.BufferReader(chunk),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=dialect.delimiter),
        pyarrow.csv.ConvertOptions(
            column_types={column: types.get(column, number) for column in wanted.values()},
            include_columns=list(wanted.values()),
            null_values=MISSING_TEXTS,
            strings_can_be_null=True,
        ),
    )


def _without_blank_rows(batch: Any) -> Any:
    if not batch.column("name").null_count:
        return batch
    return batch.filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))


def _cell_place(dialect: Dialect, row: int, column: str) -> str:
    line = next((f":{number}" for number, _, _ in islice(data_rows(dialect), row, None)), "")
    return (
        f"{dialect.path}{line}: data row {row}, column {dialect.header[dialect.positions[column]].strip()!r}"
    )
