"""What the quantising operators share. Static, dynamic and MX quantisation are different operators."""

from __future__ import annotations

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
)
from pytest_fusionscope.catalogue.structure import (
    Expr,
    op,
)


def quantised(inner: Expr) -> Expr:
    return op("@quantise", inner).named("quantiser")


def quantises(m: Operands) -> bool:
    """The family also holds the dequantisers."""
    return not any(
        word.startswith(("anti", "ascendanti")) or "dequant" in word for word in m.bound["quantiser"].words
    )


def is_static(m: Operands) -> bool:
    return m.has("quantiser", "static_quant")


def is_dynamic(m: Operands) -> bool:
    return m.has("quantiser", "dynamicquant")


def is_mx(m: Operands) -> bool:
    return m.has("quantiser", "dynamicmxquant")


def is_static_or_dynamic(m: Operands) -> bool:
    return is_static(m) or is_dynamic(m)


TO_INTEGERS = Need(
    lambda m: m.dtype("quantiser") in ("INT8", "INT4", "INT32"),  # INT32 is eight packed int4
    "the result must be int8 or int4",
    "the result is not int8 or int4",
)
