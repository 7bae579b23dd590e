"""Reading small text files within a budget, and replacing files atomically."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pytest_fusionscope.base.errors import FusionscopeError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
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


def decode(data: bytes, path: object, *, partial: bool = False) -> tuple[str, str, bytes]:
    """Return the text, its encoding and its byte-order mark. `partial` data may end inside a character."""
    marked = [(mark, name) for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)]
    for mark, encoding in marked or [(b"", "utf-8"), (codecs.encode("\ufeff", "gb18030"), "gb18030")]:
        present = mark if data.startswith(mark) else b""
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(data[len(present) :], final=not partial)
        except UnicodeError:
            continue
        return text, encoding, present
    raise FusionscopeError(f"{path}: not text in a known encoding; save it as {ENCODINGS_READ}")


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), path)[0]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES))
    except RecursionError:
        raise FusionscopeError(f"{path}: JSON nested too deeply") from None
    except ValueError as error:
        raise FusionscopeError(f"{path}: not valid JSON: {error}") from error


class EncodedJson(str):
    """Text that is JSON already, which `json_text` writes as it stands."""


def json_text(value: Any, *, sort_keys: bool = False) -> str:
    """Indented JSON in which a list of plain values stays on one line."""
    compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode

    def lines(item: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(item, dict) and item:
            pairs = sorted(item.items()) if sort_keys else item.items()
            body = ",\n".join(f"{inner}{compact(key)}: {lines(each, inner)}" for key, each in pairs)
            return f"{{\n{body}\n{indent}}}"
        if isinstance(item, list | tuple) and item and isinstance(item[0], dict):
            return "[\n" + ",\n".join(inner + lines(each, inner) for each in item) + f"\n{indent}]"
        return item if isinstance(item, EncodedJson) else compact(item)

    return lines(value, "") + "\n"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and rename on success, so a failure leaves the earlier file whole."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                scratch.chmod(target.stat().st_mode & 0o7777)
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot write it: {error.strerror or error}") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
