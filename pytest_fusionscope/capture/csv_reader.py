"""Stream kernel_details and op_summary files into a KernelTable."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import ENCODINGS_READ
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture import columns
from pytest_fusionscope.capture.cells import MISSING_TEXTS
from pytest_fusionscope.capture.csv_dialect import (
    Dialect,
    data_rows,
    is_blank,
    opened,
    ragged_row_error,
    sniff,
)
from pytest_fusionscope.capture.table import KernelTable
from pytest_fusionscope.capture.table_builder import TableBuilder

_BLOCK_BYTES = 4 * 2**20


class _NotUtf8(Exception):
    """The head of the file was UTF-8, but a later cell is not."""


def read_csv(paths: Sequence[Path], progress: Progress) -> tuple[KernelTable, list[int]]:
    """Read the slices of one export as one table. Also returns each file's row count."""
    dialects = [sniff(path) for path in paths]
    try:
        return _read(dialects, progress)
    except _NotUtf8:
        return _read(
            [replace(d, encoding="gb18030") if d.encoding == "utf-8" else d for d in dialects], progress
        )


def _read(dialects: Sequence[Dialect], progress: Progress) -> tuple[KernelTable, list[int]]:
    builder = TableBuilder()
    counts = []
    for dialect in dialects:
        before = builder.rows
        for batch in _batches(dialect, progress):
            builder.add(batch, builder.rows - before, partial(_cell_place, dialect))
        counts.append(builder.rows - before)
    return builder.finish(dialects[0].path), counts


def _batches(dialect: Dialect, progress: Progress) -> Iterator[dict[str, Any]]:
    path, size = dialect.path, dialect.path.stat().st_size
    with opened(path) as (content, raw):
        content.read(dialect.data_offset)
        try:
            for chunk in _whole_lines(dialect, content):
                for batch in _parse(dialect, chunk).to_batches():
                    if len(batch := _without_blank_rows(batch)):
                        yield dict(zip(batch.schema.names, batch.columns, strict=True))
                progress(path.name, raw.tell(), size)
        except UnicodeError as error:
            raise FusionscopeError(f"{path}: cut off or not in {ENCODINGS_READ}: {error}") from error
        except pa.ArrowInvalid as error:
            if "invalid UTF8" in str(error) and dialect.encoding == "utf-8":
                raise _NotUtf8 from error
            raise ragged_row_error(dialect) or FusionscopeError(f"{path}: not a CSV: {error}") from error


def _whole_lines(dialect: Dialect, content: Any) -> Iterator[bytes]:
    """UTF-8 chunks that end at a line end. Reading them here keeps memory flat and errors in one thread."""
    decoder = None if dialect.encoding == "utf-8" else codecs.getincrementaldecoder(dialect.encoding)()
    rest = b""
    while data := content.read(_BLOCK_BYTES):
        if decoder:
            data = decoder.decode(data).encode()
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            yield b"".join((rest, memoryview(data)[:end]))
            rest = data[end:]
        else:
            rest += data
            if len(rest) > _BLOCK_BYTES:
                raise pa.ArrowInvalid("a line has no end")
    if decoder:
        decoder.decode(b"", final=True)
    if rest:
        yield rest + b"\n"


def _parse(dialect: Dialect, chunk: bytes) -> Any:
    wanted = {position: column for column, position in dialect.positions.items()}
    names = [wanted.get(position, f"unused {position}") for position in range(len(dialect.header))]
    label = pa.dictionary(pa.int32(), pa.string())
    parse = partial(
        pyarrow.csv.read_csv,
        read_options=pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES // 2 + 2**16),
        parse_options=pyarrow.csv.ParseOptions(delimiter=dialect.delimiter),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types={c: label if c in columns.TEXT_COLUMNS else pa.string() for c in wanted.values()},
            include_columns=list(wanted.values()),
            null_values=MISSING_TEXTS,
            strings_can_be_null=True,
        ),
    )
    try:
        return parse(pa.BufferReader(chunk))
    except pa.ArrowInvalid:
        # A line of spaces or stray separators has the wrong width, but holds no data.
        kept = [
            line for line in chunk.splitlines() if not is_blank(line.decode("latin-1"), dialect.delimiter)
        ]
        return parse(pa.BufferReader(b"\n".join(kept) + b"\n"))


def _without_blank_rows(batch: Any) -> Any:
    if not batch.column("name").null_count:
        return batch
    return batch.filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))


def _cell_place(dialect: Dialect, row: int, column: str) -> str:
    line = next((f":{number}" for number, _, _ in islice(data_rows(dialect), row, None)), "")
    return (
        f"{dialect.path}{line}: data row {row}, column {dialect.header[dialect.positions[column]].strip()!r}"
    )
