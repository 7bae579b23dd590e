"""Gated activations: SwiGLU, GeGLU and their kin."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import (
    Expr,
    Value,
    among,
    div,
    either,
    maybe,
    mul,
    of_three,
    op,
    part_of,
    scale,
    shift,
)

_GATE, _UP, _PACKED = Value("x"), Value("up"), Value("packed")


def _silu_by_exp(inner: Expr) -> Expr:
    return div(inner, shift(op("exp", op("neg", inner))).named("one_plus_exp"))


def silu(inner: Expr) -> Expr:
    return either(op("silu", inner), mul(inner, op("sigmoid", inner)), _silu_by_exp(inner))


IS_SILU = Need(
    lambda m: not m.has("one_plus_exp") or m["one_plus_exp"].known("other") == 1,
    "the number that is added to the Exp must be 1",
    "the number that is added to the Exp is not 1",
)


def _swiglu(gate: Expr, up: Expr) -> Expr:
    activated = either(op("silu", gate), _silu_by_exp(gate))
    return either(mul(activated, up), of_three(mul, op("sigmoid", gate), gate, up))


def _is_gated(m: Operands) -> bool:
    if m.has("packed"):
        return m.size("packed") == 2 * m.size("result")
    return m.size("x") == m.size("up") == m.size("result") and not m.same("x", "up")


# One Split gives both halves, or two slices give one each.
_GATE_HALF, _UP_HALF = part_of(_PACKED).named("gate_half"), part_of(_PACKED).named("up_half")
SWIGLU = Motif(
    "SwiGLU",
    (either(_swiglu(_GATE_HALF, _UP_HALF), _swiglu(_GATE_HALF, _GATE_HALF)), _swiglu(_GATE, _UP)),
    _is_gated,
    distinctive=True,
    becomes="SwiGlu",
    takes=("packed", "x", "up"),
    tells=("up",),
    hazards=("the ready-made operator wants gate and up packed in one tensor",),
)
SILU = Motif(
    "SiLU", (mul(_GATE, op("sigmoid", _GATE)),), lambda m: m.size("x") == m.size("result"), becomes="Silu"
)
GEGLU = Motif(
    "GeGLU",
    (mul(op("gelu", _GATE_HALF), either(_UP_HALF, _GATE_HALF)), mul(op("gelu", _GATE), _UP)),
    _is_gated,
    distinctive=True,
    becomes="GeGlu",
    takes=("packed", "x", "up"),
    tells=("up",),
)
_CLIPPED_GATE = op("clip", maybe(part_of, _GATE)).named("clipped")
_CLIPPED_UP = shift(maybe(partial(op, "clip"), op("clip", maybe(part_of, _UP)).named("clipped_up")))
_SIGMOID = op("sigmoid", scale(_CLIPPED_GATE).named("alpha"))
CLIPPED_GLU = Motif(
    "clipped SwiGLU",
    (of_three(mul, _SIGMOID, _CLIPPED_GATE, _CLIPPED_UP.named("bias")),),
    lambda m: m.size("clipped") == m.size("result"),
    distinctive=True,
    becomes="ClippedSwiglu",
)
_INCOMING = Value("incoming")
SWIGLU_BACKWARD = Motif(
    "SwiGLU backward",
    (among("silugrad", mul(_INCOMING, _UP), _GATE),),
    lambda m: m.size("incoming") == m.size("up") == m.size("result") == m.size("other"),
    beside=(mul(_INCOMING, Value("other")),),
    distinctive=True,
    is_backward=True,
)
