"""Check what users store (settings, peak files, records) against its declared type."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta

from pytest_fusionscope.base.errors import FusionscopeError

# Far above any real figure. It keeps out infinity, and products that would overflow.
_LARGEST = 1e100

# A field's description completes the sentence "it must be ...".
Positive = Annotated[float, Meta(gt=0, le=_LARGEST, description="a number above 0")]
NotNegative = Annotated[float, Meta(ge=0, le=_LARGEST, description="a number, 0 or more")]
Count = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
Switch = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(description="a string")]
Texts = Annotated[tuple[str, ...], Meta(description="a list of strings")]

S = TypeVar("S", bound=msgspec.Struct)


class Fault(NamedTuple):
    field: str
    expected: str


class LaterSchemaError(FusionscopeError):
    """A later release wrote the file, so this one can neither read it nor safely overwrite it."""


def refuse_later(schema: object, newest: int, origin: object) -> None:
    if isinstance(schema, int | float) and schema > newest:
        raise LaterSchemaError(
            f"{origin}: schema {schema} is from a later release, and this one reads up to {newest}; "
            "upgrade pytest-fusionscope"
        )


def faults(given: Mapping[str, Any], kind: type[msgspec.Struct]) -> Iterator[Fault]:
    """Every field that is missing or of the wrong kind. Keys that `kind` lacks are passed over."""
    for field in msgspec.structs.fields(kind):
        try:
            if field.required or field.name in given:
                msgspec.convert(given.get(field.name), field.type)
        except (msgspec.ValidationError, OverflowError):
            yield Fault(field.name, _expected(field.type))


def validated(given: Mapping[str, Any], kind: type[S], origin: object) -> S:
    for field, expected in faults(given, kind):
        found = f"not {reprlib.repr(given[field])}" if field in given else "but it is missing"
        raise FusionscopeError(f"{origin}: {field} must be {expected}, {found}")
    return msgspec.convert(given, kind)


def _expected(annotation: Any) -> str:
    if isinstance(annotation, Meta):
        return annotation.description or ""
    if choices := getattr(annotation, "__members__", None):
        return "one of " + ", ".join(choices.values())
    return next(filter(None, map(_expected, reversed(get_args(annotation)))), "")
