"""An operator's inputs, as a trace records them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from pytest_fusionscope.backends.pytorch.aten import plain_name
from pytest_fusionscope.backends.pytorch.events import Described

# In the order of torch's ScalarType, by whose number an argument gives a dtype.
_TYPES = {
    "unsigned char": "UINT8",
    "signed char": "INT8",
    "short int": "INT16",
    "int": "INT32",
    "long int": "INT64",
    "c10::Half": "FLOAT16",
    "float": "FLOAT",
    "double": "DOUBLE",
    "c10::complex<c10::Half>": "COMPLEX32",
    "c10::complex<float>": "COMPLEX64",
    "c10::complex<double>": "COMPLEX128",
    "bool": "BOOL",
    "c10::qint8": "QINT8",
    "c10::quint8": "QUINT8",
    "c10::qint32": "QINT32",
    "c10::BFloat16": "BF16",
}
_BY_NUMBER = dict(enumerate(_TYPES.values())) | {23: "FLOAT8_E5M2", 24: "FLOAT8_E4M3FN"}
# Compilers other than GCC spell the integers in their own ways.
_TYPES |= {"short": "INT16", "long": "INT64", "long long": "INT64", "__int64": "INT64"}
_TYPES |= {"c10::Float8_e5m2": "FLOAT8_E5M2", "c10::Float8_e4m3fn": "FLOAT8_E4M3FN"}
TENSOR_LIST = "TensorList"
# Given a second tensor, these reduce nothing.
_OF_TWO_TENSORS = {"max": "maximum", "min": "minimum"}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Call:
    name: str
    # By place in the operator's schema: an Operand, a tuple of them, a number, a list of numbers,
    # or None for an argument that was left out or is not recorded.
    arguments: tuple[Any, ...]
    # Traces from before torch 2.1 hold no argument that is no tensor.
    has_values: bool

    @property
    def tensors(self) -> list[Operand]:
        lists = ((given,) if isinstance(given, Operand) else given for given in self.arguments)
        return [tensor for given in lists if isinstance(given, tuple) for tensor in given]

    def at(self, place: int) -> Any:
        return self.arguments[place] if place < len(self.arguments) else None

    def dtype_at(self, place: int) -> str | None:
        """Of an argument that is a dtype. None if it was left out."""
        return None if self.at(place) is None else _BY_NUMBER[self.at(place)]


def call_of(event: Described, list_dtype: str) -> Call | None:
    """None without shapes. A trace does not give the dtype of a list's tensors, so the caller must."""
    try:
        shapes = msgspec.json.decode(event.shapes, type=list[list[int | list[int]]])
        types = msgspec.json.decode(event.types, type=list[str])
        values = msgspec.json.decode(event.values, type=list[str] | None)
        arguments = [
            _argument(shape, kind, value, list_dtype)
            for shape, kind, value in zip(shapes, types, values or [""] * len(types), strict=True)
        ]
    except (msgspec.DecodeError, ValueError, TypeError):
        return None
    name = plain_name(event.name)
    if name in _OF_TWO_TENSORS and len(arguments) > 1 and isinstance(arguments[1], Operand):
        name = _OF_TWO_TENSORS[name]
    return Call(name, tuple(arguments), values is not None)


def _argument(shape: list[Any], kind: str, value: str, list_dtype: str) -> Any:
    if kind in _TYPES:
        return Operand(tuple(map(int, shape)), _TYPES[kind])
    if kind == TENSOR_LIST:
        return tuple(Operand(tuple(part), list_dtype) for part in shape)
    if shape:  # a tensor of a type that we do not know
        return Operand(tuple(map(int, shape)), "")
    if value.startswith("["):
        return [_number(text) for text in value.strip("[]").split(",") if text.strip()]
    return _number(value)


def _number(text: str) -> bool | int | float | None:
    if (text := text.strip()) in ("True", "False"):
        return text == "True"
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return None
