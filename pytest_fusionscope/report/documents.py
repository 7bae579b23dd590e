"""Results as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import uuid
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import numpy as np

from pytest_fusionscope.analysis.items import row_lists
from pytest_fusionscope.analysis.step_account import Phase
from pytest_fusionscope.base.fields import IN_JSON_IF_SET, NEVER_IN_JSON, Result
from pytest_fusionscope.base.files import SCHEMA, json_text
from pytest_fusionscope.base.findings import Finding

Json = dict[str, Any]


def document(value: Result | Json) -> Json:
    """Figures are rounded to four decimals, infinity becomes null, and enums become their values."""
    return {"schema": SCHEMA} | dict(_plain(value, row_lists))


def document_text(value: Result | Json) -> str:
    """The text of `document(value)`."""
    # Rows run to millions, so each table of them stays on one line. It passes the encoder as a marked string.
    mark = uuid.uuid4().hex
    plain = _plain(value, lambda rows: f"{mark}{json.dumps(row_lists(rows))}{mark}")
    return json_text({"schema": SCHEMA} | plain).replace(f'"{mark}', "").replace(f'{mark}"', "")


def _plain(value: Any, rows: Callable[[np.ndarray], object]) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):
        return round(float(value), 4) if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | tuple):
        return [_plain(entry, rows) for entry in value]
    if isinstance(value, dict):
        return {str(key): _plain(entry, rows) for key, entry in value.items()}
    if isinstance(value, np.ndarray):
        return rows(value)
    if isinstance(value, Finding):
        return value.as_json()
    kind: type = type(value)
    fields = ((key, getattr(value, name), always) for name, key, always in _json_fields(kind))
    return {key: _plain(entry, rows) for key, entry, always in fields if always or entry is not None}


@cache
def _json_fields(kind: type) -> list[tuple[str, str, bool]]:
    """Attribute, JSON key, and whether it is written even when it is None."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        if issubclass(kind, Phase):
            names.insert(len(dataclasses.fields(Phase)), "bound")
        return [(name, name, True) for name in names]
    marked = ((field, getattr(field.type, "__metadata__", ())) for field in msgspec.structs.fields(kind))
    return [
        (field.name, field.encode_name, IN_JSON_IF_SET not in marks)
        for field, marks in marked
        if NEVER_IN_JSON not in marks
    ]
