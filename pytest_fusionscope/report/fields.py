"""The machinery of the report model: how it is filled in, and how it becomes JSON."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from pytest_fusionscope.base.files import SCHEMA, EncodedJson, json_text
from pytest_fusionscope.base.findings import Finding

Json = dict[str, Any]
T = TypeVar("T")
_NEVER, _IF_SET = "never in JSON", "in JSON if set"
# For the pages and the terminal alone.
NotInJson = Annotated[T, _NEVER]
# Left out of the JSON where it is None.
InJsonIfSet = Annotated[T, _IF_SET]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """A plain value that holds no part of the capture."""


R = TypeVar("R", bound=Report)


def filled(kind: type[R], source: object, /, **given: Any) -> R:
    """Each field that is not given comes from the attribute of `source` that has its name."""
    copied = {name: getattr(source, name) for name in _required(kind) if name not in given}
    return kind(**copied, **given)


def as_json(value: Any) -> Any:
    """Figures are rounded to four decimals, infinity becomes null, and enums become their values."""
    return _converted(value, row_lists)


def document(value: Report | Json) -> Json:
    return {"schema": SCHEMA} | dict(as_json(value))


def document_text(value: Report | Json) -> str:
    """The text of `document(value)`."""
    return json_text({"schema": SCHEMA} | _converted(value, _encoded_rows))


def _converted(value: Any, rows: Callable[[Any], Any]) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):
        return round(float(value), 4) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_converted(each, rows) for each in value]
    if isinstance(value, Report):
        pairs = ((key, getattr(value, name), always) for name, key, always in _json_fields(type(value)))
        return {key: _converted(each, rows) for key, each, always in pairs if always or each is not None}
    if isinstance(value, dict):
        return {str(key): _converted(each, rows) for key, each in value.items()}
    if isinstance(value, Finding):
        return value.as_json()
    return rows(value) if isinstance(value, np.ndarray) else value


def row_lists(rows: np.ndarray) -> list[list[int]]:
    """-1 fills up a site that is shorter than the others."""
    lists: list[list[int]] = rows.tolist()
    return [[row for row in site if row >= 0] for site in lists] if (rows < 0).any() else lists


def _encoded_rows(rows: np.ndarray) -> EncodedJson:
    """Rows run to millions, and one format operation is several times faster than encoding nested lists."""
    templates = [f"[{', '.join(['%d'] * members)}]" for members in range(rows.shape[1] + 1)]
    template = ", ".join(map(templates.__getitem__, (rows >= 0).sum(axis=1).tolist()))
    return EncodedJson(f"[{template}]" % tuple(rows[rows >= 0].tolist()))


@cache
def _required(kind: type) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.required]


@cache
def _json_fields(kind: type) -> list[tuple[str, str, bool]]:
    """Attribute, JSON key, and whether it is written even when it is None."""
    marked = ((field, getattr(field.type, "__metadata__", ())) for field in msgspec.structs.fields(kind))
    return [
        (field.name, field.encode_name, _IF_SET not in marks)
        for field, marks in marked
        if _NEVER not in marks
    ]


def to_wire(value: Any) -> bytes:
    """Every field and every digit, for another process."""
    return msgspec.msgpack.encode(value, enc_hook=lambda numbers: numbers.tolist())


def from_wire(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, rows: np.array(rows, np.int64))
