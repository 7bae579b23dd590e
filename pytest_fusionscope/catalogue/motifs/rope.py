"""Rotary position embedding, half-split, interleaved or partial, and its backward pass."""

from __future__ import annotations

from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, VIEWS, Motif
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Op,
    Value,
    add,
    among,
    either,
    maybe,
    mul,
    of_three,
    op,
    part_of,
    scale,
    sub,
)

_X, _COS, _SIN = Value("x"), Value("cos"), Value("sin")
_HALF = part_of(_X).named("half")


def _rotation(half: Expr, other_half: Expr) -> Expr:
    """x * cos + rotate_half(x) * sin"""
    negated = either(op("neg", half).named("negated"), scale(half).named("scaled"))
    turned = among("concat", negated, other_half).named("turned")
    return add(mul(_X, _COS).named("straight"), mul(turned, _SIN))


def _term(half: str, table: str) -> Op:
    return mul(maybe(part_of, Value(half)), maybe(part_of, Value(table)))


# (x1 * cos - x2 * sin, x1 * sin + x2 * cos), joined or written into every other element of the result.
_FIRST_TERM = _term("x", "cos").named("term")
_BY_MINUS_SIN = mul(maybe(part_of, Value("x2")), op("neg", maybe(part_of, _SIN)))
_REAL = either(
    sub(_FIRST_TERM, _term("x2", "sin").named("cross")).named("real"),
    add(_FIRST_TERM, _BY_MINUS_SIN.named("cross")).named("real_by_adding"),
)
_IMAGINARY = add(_term("x", "sin").named("first_by_sin"), _term("x2", "cos").named("second_by_cos"))
_PAIRWISE = either(
    among("concat", _REAL, _IMAGINARY).named("joined"),
    among("viewcopy", among("viewcopy", _REAL), _IMAGINARY),
    among("viewcopy", among("viewcopy", _IMAGINARY), _REAL),
)


def _is_rotation(m: Operands) -> bool:
    if m.has("term"):
        return m.size("result") >= 2 * m.size("term") and m.shape("cos") == m.shape("sin")
    return (
        m.size("straight") == m.size("result") == m.size("turned") == 2 * m.size("half")
        and m.shape("cos") == m.shape("sin")
        and m.width("cos") == m.width("result")
    )


ROPE = Motif(
    "RoPE",
    # A half is a kernel only where the next operator cannot read a strided view.
    (
        _rotation(_HALF, part_of(_X)),
        _rotation(either(_HALF, Value("half")), either(part_of(_X), ANY)),
        _PAIRWISE,
    ),
    _is_rotation,
    through=VIEWS,
    distinctive=True,
    becomes="RotaryPositionEmbedding",
    takes=("x", "cos", "sin"),
    hazards=("half-split and interleaved rotation are different operators",),
)

# The gradient of a slice is that slice written into zeros.
_BY_SIN = mul(_X, _SIN).named("by_sin")


def _padded(half: Expr) -> Expr:
    return either(op("viewcopy", op("zeroslike fill"), half), among("stridedslicegrad pad", half))


ROPE_BACKWARD = Motif(
    "RoPE backward",
    (
        of_three(
            add,
            _padded(op("neg", part_of(_BY_SIN)).named("half")),
            _padded(part_of(_BY_SIN)),
            mul(_X, _COS),
        ),
    ),
    lambda m: m.size("x") == m.size("result") == 2 * m.size("half") and m.shape("cos") == m.shape("sin"),
    through=LAYOUTS,
    distinctive=True,
    becomes="RotaryPositionEmbeddingGrad",
    is_backward=True,
)
