"""RMSNorm: x / sqrt(mean(x^2) + eps) * weight, and its backward pass."""

from __future__ import annotations

import math

from pytest_fusionscope.catalogue.operands import (
    ROW_STATISTICS,
    Need,
    Operands,
    UnrecordedError,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Value,
    add,
    div,
    either,
    mul,
    op,
    scale,
    scaled,
    shift,
    squared,
)

_X, _WEIGHT = Value("x"), Value("weight")


def mean(inner: Expr, name: str) -> Expr:
    return either(op("reducemean", inner).named(name), scale(op("reducesum", inner).named(name)))


def over_root(numerator: Expr, variance: Expr) -> Expr:
    """numerator / sqrt(variance + eps)."""
    # An epsilon that is kept as a tensor makes the Add a sum.
    padded = either(shift(variance).named("padded"), add(variance, Value("eps")))
    root = op("sqrt", padded)
    inverse = either(op("rsqrt pow", padded), op("reciprocal", root))
    return either(
        mul(numerator, inverse), div(numerator, either(root, shift(op("sqrt", variance)).named("late_eps")))
    )


_MEAN_SQUARE = mean(squared(_X), "statistic")
_NORMED = over_root(_X, _MEAN_SQUARE)
# F.normalize(x) * sqrt(width)
_LENGTH = op("clip", op("lpnorm", _X).named("statistic")).named("least_length")
_NORMALISED = scale(div(_X, _LENGTH)).named("by_length")
_GAIN = either(shift(_WEIGHT).named("one_plus"), _WEIGHT)


def _fits_the_rows(m: Operands, name: str) -> bool:
    """The weight of a grouped norm spans several of its rows, and is no part of the call."""
    return m.is_row_vector(name, "result") and m.is_row_vector(name, "x")


def is_weight(m: Operands, name: str) -> bool:
    """A parameter has no batch axes, which tells it from a DiT's scale."""
    return not m.has(name) or (_fits_the_rows(m, name) and len(m.shape(name)) == 1)


def _is_rms_norm(m: Operands) -> bool:
    weight_fits = not m.has("weight") or _fits_the_rows(m, "weight")
    return (
        m.size("result") == m.size("x") > m.size("statistic")
        and (not m.has("eps") or m.size("eps") == 1)
        and (is_weight(m, "weight") if m.has("one_plus") else weight_fits)
    )


RMS_NORM = Motif(
    "RMSNorm",
    (either(mul(_NORMED, _GAIN), over_root(mul(_X, _GAIN), _MEAN_SQUARE), mul(_NORMALISED, _GAIN)), _NORMED),
    _is_rms_norm,
    distinctive=True,
    becomes="RmsNorm",
    takes=("x", "weight"),
    tells=("one_plus", "weight", "late_eps"),
    hazards=("accumulate the mean square in fp32",),
)


def _is_over_the_last_axis(m: Operands, name: str) -> bool:
    return recorded.is_over_last_axis if (recorded := m.recorded(name)) else m.is_row_statistic(name, "x")


OVER_THE_LAST_AXIS = Need(
    lambda m: all(
        _is_over_the_last_axis(m, name) for name in ("statistic", "variance", "spread") if m.has(name)
    ),
    "the mean must be over the last axis",
    "the mean is not over the last axis",
)


def _has_its_constants(m: Operands) -> bool:
    """A row of equal numbers is normalised to their sign. The weight holds the same number."""
    if not m.has("by_length"):
        return m.computes(lambda x: math.copysign(1, x) * (x + m.has("one_plus") if m.has("weight") else 1))
    factor, length = m["by_length"].argument("other"), m["statistic"]
    if factor is None:
        raise UnrecordedError
    return math.isclose(factor**2, m.width("x"), rel_tol=1e-4) and length.argument("ord", default=2) == 2


def computing_dtype(m: Operands) -> str | None:
    """For a norm that is written out: x's own, unless the model keeps a wider result."""
    return "FLOAT" if m["result"].dtype == "FLOAT" else m["x"].dtype


RMS_NORM_NEEDS = (
    OVER_THE_LAST_AXIS,
    ROW_STATISTICS,
    floating("x"),
    Need(
        _has_its_constants,
        "confirm that the code divides x by the root of its mean square",
        "its exponents or constants are not RMSNorm's",
    ),
)

# What autograd makes of the forward pass. `inverse` is the saved rsqrt, and `incoming` the gradient.
_INCOMING = Value("incoming")


def _input_gradient(weighted: Expr) -> Expr:
    through_root = mul(scaled(op("reducesum", mul(weighted, _X)).named("statistic")), scaled(op("pow", ANY)))
    through_square = mul(scaled(through_root), scale(op("pow", _X)))
    return add(mul(weighted, Value("inverse")), scaled(through_square))


RMS_NORM_BACKWARD = Motif(
    "RMSNorm backward",
    (_input_gradient(mul(_INCOMING, _WEIGHT).named("weighted")), _input_gradient(_INCOMING)),
    lambda m: (
        m.size("x") == m.size("incoming") > m.size("inverse") == m.size("statistic")
        and (not m.has("weight") or m.is_row_vector("weight", "x"))
        and (not m.has("weight_gradient") or m.is_row_vector("weight_gradient", "x"))
    ),
    perhaps_beside=(op("reducesum", mul(_INCOMING, ANY)).named("weight_gradient"),),
    through=LAYOUTS,
    distinctive=True,
    becomes="RmsNormGrad",
    is_backward=True,
)
