"""Gated activations: SwiGLU, GeGLU and their kin."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.known.gelu import gelu_forms
from pytest_fusionscope.catalogue.operands import (
    FLOATS,
    Need,
    Operands,
    caveat,
    floating,
    spelt,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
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
_PACK = "pack the gate and up weights into one, so that one MatMul gives both halves"
_PACKING = "gate_up = gate_up_proj(x)  # one Linear: the gate's weight and bias, then up's\n"


def silu(inner: Expr) -> Expr:
    by_exp = div(inner, shift(op("exp", op("neg", inner))))
    return either(op("silu", inner), mul(inner, op("sigmoid", inner)), by_exp)


def _swiglu(gate: Expr, up: Expr) -> Expr:
    by_exp = div(gate, shift(op("exp", op("neg", gate))))
    return either(mul(either(op("silu", gate), by_exp), up), of_three(mul, op("sigmoid", gate), gate, up))


def _is_gated(m: Operands) -> bool:
    if m.has("packed"):
        return m.size("packed") == 2 * m.size("result")
    return m.size("x") == m.size("up") == m.size("result") and not m.same("x", "up")


def _packed_width(m: Operands) -> int:
    return 2 * m.width("result")


def _input(m: Operands) -> str:
    return m.dtype("packed" if m.has("packed") else "x")


# One Split gives both halves, or two slices give one each.
_GATE_HALF, _UP_HALF = part_of(_PACKED).named("gate_half"), part_of(_PACKED)
_SWIGLU = Motif(
    "SwiGLU",
    (either(_swiglu(_GATE_HALF, _UP_HALF), _swiglu(_GATE_HALF, _GATE_HALF)), _swiglu(_GATE, _UP)),
    _is_gated,
    distinctive=True,
    becomes="SwiGlu",
    takes=("packed", "x", "up"),
    tells=("up",),
    hazards=("the ready-made operator wants gate and up packed in one tensor",),
)
_GEGLU = Motif(
    "GeGLU",
    (mul(op("gelu", _GATE_HALF), either(_UP_HALF, _GATE_HALF)), mul(op("gelu", _GATE), _UP)),
    _is_gated,
    distinctive=True,
    becomes="GeGlu",
    takes=("packed", "x", "up"),
    tells=("up",),
)
_CLIPPED_GATE = op("clip", maybe(part_of, _GATE)).named("clipped")
_CLIPPED_UP = shift(maybe(partial(op, "clip"), op("clip", maybe(part_of, _UP))))
_CLIPPED = Motif(
    "clipped SwiGLU",
    (of_three(mul, op("sigmoid", scale(_CLIPPED_GATE)), _CLIPPED_GATE, _CLIPPED_UP),),
    lambda m: m.size("clipped") == m.size("result"),
    distinctive=True,
    becomes="ClippedSwiglu",
)
_INCOMING = Value("incoming")
_SWIGLU_BACKWARD = Motif(
    "SwiGLU backward",
    (among("silugrad", mul(_INCOMING, _UP), _GATE),),
    lambda m: m.size("incoming") == m.size("up") == m.size("result") == m.size("other"),
    beside=(mul(_INCOMING, Value("other")),),
    distinctive=True,
    is_backward=True,
)


def _cannot_be_packed(m: Operands) -> bool:
    makers = [m.bound[name].made_by for name in ("x", "up") if m.has(name)]
    return any(words and words.isdisjoint(_PROJECTED) for words in makers)


def _splits_another_axis(m: Operands) -> bool:
    same_rank = m.has("packed") and len(m.shape("packed")) == len(m.shape("result")) > 1
    return same_rank and m.width("packed") == m.width("result")


def _alternates_in_groups(m: Operands) -> bool:
    """A projection whose row holds a gate and an up for each head."""
    packed = m.bound.get("packed")
    if not (packed and "@matmul" in packed.made_by and packed.made_as and packed.made_as.shape):
        return False
    return packed.made_as.elements == 2 * m.size("result") and packed.made_as.shape[-1] > _packed_width(m)


def _gate_is_first(m: Operands) -> bool | None:
    """None where that is not known. Two MatMuls are packed in whichever order the call wants."""
    if not m.has("packed"):
        return True
    recorded = m.recorded("gate_half")
    is_known = recorded and len(recorded.inputs) == 1 and not _splits_another_axis(m)
    return (
        recorded.inputs[0].step == 1 and not recorded.inputs[0].is_second_half
        if recorded and is_known
        else None
    )


# What may stand at the end of a projection.
_PROJECTED = frozenset({"@matmul", "@conv", "@slice", "@layout", "@quantise", "cast", "biasadd"})
_GATED_NEEDS = (
    Need(lambda m: _input(m) in FLOATS, "the input must be fp16, bf16 or fp32", "the input is not a float"),
    Need(
        lambda m: Chip.ASCEND_310P not in m.chips or _input(m) != "BF16",
        "a 310P takes no bf16",
        "a 310P takes no bf16",
    ),
    caveat(_PACK, lambda m: not m.has("packed") and not _cannot_be_packed(m)),
    caveat(
        "gate and up do not both come from a MatMul: joining them costs a copy, which may take the gain",
        _cannot_be_packed,
        (_PACKING, "gate_up = torch.cat([gate, up], dim=-1)\n"),
    ),
    spelt(_PACKING, "", lambda m: m.has("packed")),
    caveat(
        "the halves are not of the last axis: pass their axis as dim",
        lambda m: m.has("packed") and _splits_another_axis(m),
        ("dim=-1", "dim=axis"),
    ),
    caveat(
        "gate and up alternate in groups: view gate_up so that its last axis holds one group of each",
        _alternates_in_groups,
    ),
    caveat(
        "confirm that the first half is the gate; if not, reorder the weight's rows",
        lambda m: _gate_is_first(m) is None,
    ),
    caveat("the gate is not the first half: reorder the weight's rows", lambda m: _gate_is_first(m) is False),
)
_SWIGLU_CALL = ReadyMade(
    "SwiGlu",
    _SWIGLU,
    _GATED_NEEDS,
    "torch_npu.npu_swiglu",
    chips("950 A3 A2 310P"),
    backward=True,
    snippet=_PACKING + "y = torch_npu.npu_swiglu(gate_up, dim=-1)  # silu(first half) * second half",
)

# A clipped SwiGLU holds what looks like a quick GELU, so it is looked for first.
CLIPPED_SWIGLU = ReadyMade(
    "ClippedSwiglu",
    _CLIPPED,
    (
        floating("result"),
        caveat("pass your alpha, limit and bias, and say whether the halves are interleaved"),
    ),
    "torch_npu.npu_clipped_swiglu",
    chips("950 A3 A2"),
    backward=False,
    snippet="y = torch_npu.npu_clipped_swiglu(gate_up, alpha=1.702, limit=7.0, bias=1.0, interleaved=True)",
)
ENTRIES = (
    _SWIGLU_CALL,
    replace(_SWIGLU_CALL, motif=_SWIGLU_BACKWARD, needs=(floating("result"),)),
    ReadyMade(
        "GeluMul",
        _GEGLU,
        (*_GATED_NEEDS, *gelu_forms('approximate="none"', 'approximate="tanh"', ('"none"', '"tanh"'))),
        "torch_npu.npu_gelu_mul",
        chips("950 A3 A2"),
        backward=False,
        snippet='y = torch_npu.npu_gelu_mul(gate_up, approximate="none")  # gelu(first half) * second half',
        variant=lambda m: (
            not m.trains and m.has("packed") and _packed_width(m) <= 1024 and not _splits_another_axis(m)
        ),
    ),
    ReadyMade(
        "GeGluV2",
        _GEGLU,
        (
            *_GATED_NEEDS,
            caveat("pass activate_left=True, which is not the default"),
            *gelu_forms("approximate=0", "approximate=1", ("approximate=0", "approximate=1")),
        ),
        "torch_npu.npu_geglu",
        chips("950 A3 A2 310P"),
        backward=True,
        snippet="# approximate: 0 is the erf form, 1 the tanh form\n"
        "y = torch_npu.npu_geglu(gate_up, dim=-1, approximate=0, activate_left=True)[0]",
    ),
)
