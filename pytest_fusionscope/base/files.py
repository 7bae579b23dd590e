"""Reading small text files within a budget, and writing JSON text."""

from __future__ import annotations

import codecs
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from pytest_fusionscope.base.errors import FusionscopeError

_ENCODINGS = ["utf_8", "utf_16", "gb18030"]
# Python's "utf_16" writes the machine's own byte order, whichever it read.
_BYTE_ORDERS = {codecs.BOM_UTF16_LE: "utf_16_le", codecs.BOM_UTF16_BE: "utf_16_be"}
ENCODINGS_READ = "UTF-8, UTF-16 with a byte-order mark, or GB18030"
MAX_JSON_BYTES = 16 * 2**20
# Of every JSON report. Stored records and peak files have their own.
SCHEMA = 1


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot read it: {error.strerror}") from error
    if len(data) > limit:
        raise FusionscopeError(f"{path}: larger than the limit of {limit // 1024:,} KiB")
    return data


class Decoded(NamedTuple):
    """`(mark + text).encode(encoding)` gives the same bytes again."""

    text: str
    encoding: str
    # The byte-order mark, or "".
    mark: str


def decode(data: bytes, path: object) -> Decoded:
    import charset_normalizer  # slow to import, and the plugin loads this module

    # Kernel names and shapes are no natural language, so only validity counts: no text is too "messy".
    reading = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if reading is None:
        raise FusionscopeError(f"{path}: not text in a known encoding; save it as {ENCODINGS_READ}")
    return Decoded(str(reading), _BYTE_ORDERS.get(data[:2], reading.encoding), "\ufeff" * reading.bom)


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), path).text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES))
    except RecursionError:
        raise FusionscopeError(f"{path}: JSON nested too deeply") from None
    except ValueError as error:
        raise FusionscopeError(f"{path}: not valid JSON: {error}") from error


def json_text(value: Any, *, sort_keys: bool = False) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, sort_keys=sort_keys) + "\n"
