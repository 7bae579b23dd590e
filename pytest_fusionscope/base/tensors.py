"""The profiler's shape, dtype and format cells."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

_NAMES_BY_BYTES = {
    16: "COMPLEX128",
    8: "INT64 UINT64 DOUBLE FLOAT64 COMPLEX64",
    4: "FLOAT FLOAT32 INT32 UINT32 QINT32 COMPLEX32",
    2: "FLOAT16 BF16 BFLOAT16 INT16 UINT16 QINT16 QUINT16",
    1: """INT8 UINT8 BOOL QINT8 QUINT8 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0
        DUAL_SUB_INT8 DUAL_SUB_UINT8""",
    3 / 4: "FLOAT6_E3M2 FLOAT6_E2M3",
    1 / 2: "INT4 FLOAT4_E2M1 FLOAT4_E1M2",
    1 / 4: "INT2 UINT2",
    1 / 8: "UINT1",
}
_BYTES = {name: size for size, names in _NAMES_BY_BYTES.items() for name in names.split()}
_SYNONYMS = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE", "BFLOAT16": "BF16"}
_TORCH_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "BF16": "bfloat16"}
_SPELT_ALIKE = frozenset(
    """FLOAT16 INT64 INT32 INT16 INT8 UINT8 BOOL COMPLEX64 COMPLEX128 FLOAT8_E5M2 FLOAT8_E4M3FN""".split()  # noqa: SIM905
)
_UNKNOWN_DIMENSION = 2**32 - 1  # -1, stored unsigned
_TOO_MANY_ELEMENTS = 2**63  # no tensor has as many, so the cell is damaged
NOT_RECORDED = frozenset({"", "N/A", "NULL"})


class Tensor(NamedTuple):
    """One slot. An empty shape is a scalar or an omitted input; None is not known."""

    shape: tuple[int, ...] | None
    dtype: str
    layout: str
    elements: int | None
    # 0 for an input that was omitted.
    bytes: float | None

    def __str__(self) -> str:
        return f"{self.dtype.lower()}[{'?' if self.shape is None else ','.join(map(str, self.shape))}]"


Tensors = tuple[Tensor, ...]


@lru_cache(maxsize=1024)
def _plain_names(dtype: str, layout: str) -> tuple[str, str]:
    dtype = dtype.strip().upper().removeprefix("DT_")
    if dtype != "FLOAT_":  # which states no width, unlike FLOAT
        dtype = dtype.removesuffix("_")
    return _SYNONYMS.get(dtype, dtype), layout.strip().upper().split(":")[0].removeprefix("FORMAT_")


@lru_cache(maxsize=2**16)
def _tensor(shape_text: str, dtype: str, layout: str) -> Tensor:
    dtype, layout = _plain_names(dtype, layout)
    if not shape_text.strip():
        return Tensor((), dtype, layout, 1, 0.0 if dtype in ("", "UNDEFINED") else _BYTES.get(dtype))
    try:
        shape = tuple(map(int, shape_text.split(",")))
    except ValueError:
        return Tensor(None, dtype, layout, None, None)
    elements = math.prod(shape)
    if min(shape) < 0 or max(shape) >= _UNKNOWN_DIMENSION or elements >= _TOO_MANY_ELEMENTS:
        return Tensor(None, dtype, layout, None, None)
    return Tensor(shape, dtype, layout, elements, elements * _BYTES[dtype] if dtype in _BYTES else None)


@lru_cache(maxsize=2**16)
def parse_tensors(shapes: str, dtypes: str, layouts: str) -> Tensors | None:
    """The slots of one side of a kernel, or None if they were not recorded."""
    if shapes in NOT_RECORDED and (shapes or dtypes in NOT_RECORDED):
        return None
    slots = shapes.strip('"').split(";")
    padding = [""] * len(slots)
    return tuple(map(_tensor, slots, dtypes.split(";") + padding, layouts.split(";") + padding))


def capture_name(dtype: str) -> str:
    """Of a dtype as a capture or torch spells it."""
    return _SYNONYMS.get(dtype.upper(), dtype.upper())


def torch_name(dtype: str) -> str | None:
    """Of a dtype as a capture or torch spells it. None for one that torch lacks, or that is no dtype."""
    name = capture_name(dtype)
    if name in _TORCH_NAMES:
        return _TORCH_NAMES[name]
    return name.lower() if name in _SPELT_ALIKE else None


def loses_values(before: str, after: str) -> bool:
    """Whether a Cast truncates, wraps round or quantises. Rounding to 16 bits does not count."""
    if before in (after, "BOOL") or not (before in _BYTES and after in _BYTES):
        return False
    return _BYTES[after] <= 1 or ("INT" in after and "INT" not in before)


def holds_values_of(dtype: str, other: str) -> bool:
    """Whether it is the same dtype, or a wider one of the same kind. Neither 16-bit float holds the other."""
    if dtype == other or not (dtype in _BYTES and other in _BYTES):
        return dtype == other
    return _BYTES[dtype] > _BYTES[other] and ("INT" in dtype) == ("INT" in other) and other != "BOOL"


def largest(tensors: Tensors | None) -> Tensor | None:
    sized = [tensor for tensor in tensors or () if tensor.elements is not None]
    return max(sized, key=lambda tensor: tensor.elements or 0, default=None)


@lru_cache(maxsize=2**12)
def describe(tensors: Tensors | None) -> str:
    if tensors is None:
        return "not recorded"
    return " ".join(str(tensor) for tensor in tensors if tensor.shape != ()) or "scalar"
