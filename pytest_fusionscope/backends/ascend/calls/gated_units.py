"""The calls for SwiGLU, GeGLU and their kin."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.gate_and_up import gate_and_up
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.gated_units import (
    CLIPPED_GLU,
    GEGLU,
    IS_SILU,
    SWIGLU,
    SWIGLU_BACKWARD,
)
from pytest_fusionscope.catalogue.motifs.gelu import gelu_form
from pytest_fusionscope.catalogue.operands import (
    FLOATS,
    Need,
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import halves_of
from pytest_fusionscope.catalogue.snippets import Draft, called


def _packed_width(m: Operands) -> int:
    return 2 * m.width("result")


def _input(m: Operands) -> str:
    return m.dtype("packed" if m.has("packed") else "x")


def _swiglu_call(m: Operands, s: Draft) -> str:
    packed = gate_and_up(m, s, gate_first=True)
    s.give("y", m["result"], packed.dtype)
    return f"{packed.lines}y = torch_npu.npu_swiglu({packed.code}, dim={packed.dim})"


def _gelu_mul(m: Operands, s: Draft) -> str:
    packed = gate_and_up(m, s, gate_first=True)
    if packed.dim != "-1":
        s.refuse("the halves are not of the last axis")
    s.give("y", m["result"], packed.dtype)
    form = gelu_form(m, s, "approximate", "none", "tanh")
    return f"{packed.lines}y = torch_npu.npu_gelu_mul({packed.code}, approximate={form})"


def _geglu(m: Operands, s: Draft) -> str:
    packed = gate_and_up(m, s, gate_first=False)
    s.give("y", m["result"], packed.dtype)
    form = gelu_form(m, s, "approximate_by_tanh", 0, 1)
    call = called(
        "torch_npu.npu_geglu", packed.code, dim=packed.dim, approximate=form, activate_left=packed.left
    )
    return f"{packed.lines}y = {call}[0]"


def _limit(m: Operands, s: Draft) -> float | None:
    """The gate is clipped from above, and up from both sides, all at one limit."""
    gate, clips = m["clipped"], [step for step in m.steps if "clip" in step.words and step.name != "clipped"]
    if not all(step.recorded for step in (gate, *clips)):
        s.condition("the gate must be clipped at limit from above alone, and up at -limit and limit")
        return None
    limit: float | None = gate.argument("max")
    ends = [[each for step in clips if (each := step.argument(end)) is not None] for end in ("min", "max")]
    if limit is None or gate.argument("min") is not None or ends != [[-limit], [limit]]:
        s.refuse(
            "it clips the gate from above and up from both sides, all at one limit, and the code does not"
        )
    return limit


def _clipped_swiglu(m: Operands, s: Draft) -> str:
    gate, up = (m[name].read(0).seen for name in ("clipped", "clipped_up"))
    halves = halves_of(gate and gate.before_copies(), up and up.before_copies())
    lines, interleaved, dtype = "", None, m["x"].dtype
    if halves and halves.in_order and halves.axis == -1:
        s.take("gate_up", halves.whole)
        interleaved = halves.interleaved
    elif gate or not any("@slice" in step.words for step in m.steps):
        s.condition("joining gate and up costs a copy, which may take the gain")
        lines, interleaved = (
            f"gate_up = torch.cat([{s.take('gate', gate)}, {s.take('up', up)}], dim=-1)\n",
            False,
        )
    call = called(
        "torch_npu.npu_clipped_swiglu",
        "gate_up",
        alpha=s.number("alpha", m["alpha"].factor, "the factor inside the Sigmoid"),
        limit=s.number("limit", _limit(m, s), "the value at which gate and up are clipped"),
        bias=s.number("bias", m["bias"].argument("other"), "the number that is added to up"),
        interleaved=s.number(
            "interleaved",
            interleaved,
            "True if the gate is gate_up[..., ::2], and False if it is the first half",
        ),
    )
    s.give("y", m["result"], dtype)
    return f"{lines}y = {call}"


def _suits_gelu_mul(m: Operands) -> bool:
    """It is quicker than GeGluV2 on narrow rows, and activates only the first half."""
    halves = halves_of(m["gate_half"].seen, m["up_half"].seen)
    return (
        not m.trains
        and m.has("packed")
        and _packed_width(m) <= 1024
        and m.width("packed") != m.width("result")
        and m.size("result") // m.width("result") <= 200_000
        and (halves is None or halves.in_order)
    )


_GATED_NEEDS = (
    Need(lambda m: _input(m) in FLOATS, "the input must be fp16, bf16 or fp32", "the input is not a float"),
    Need(
        lambda m: Chip.ASCEND_310P not in m.chips or _input(m) != "BF16",
        "a 310P takes no bf16",
        "a 310P takes no bf16",
    ),
)
_SWIGLU_CALL = ReadyMade(
    "SwiGlu",
    SWIGLU,
    (*_GATED_NEEDS, IS_SILU),
    "torch_npu.npu_swiglu",
    chips("950 A3 A2 310P"),
    backward=True,
    write=_swiglu_call,
    since=release("6.0.0"),
)

# A clipped SwiGLU holds what looks like a quick GELU, so it is looked for first.
CLIPPED_SWIGLU = ReadyMade(
    "ClippedSwiglu",
    CLIPPED_GLU,
    (floating("result"),),
    "torch_npu.npu_clipped_swiglu",
    chips("950 A3 A2"),
    backward=False,
    write=_clipped_swiglu,
    since=release("7.3.0"),
)
ENTRIES = (
    _SWIGLU_CALL,
    replace(_SWIGLU_CALL, motif=SWIGLU_BACKWARD, needs=(floating("result"),)),
    ReadyMade(
        "GeluMul",
        GEGLU,
        _GATED_NEEDS,
        "torch_npu.npu_gelu_mul",
        chips("950 A3 A2 310P 910A"),
        backward=False,
        write=_gelu_mul,
        variant=_suits_gelu_mul,
        since=release("7.3.0"),
    ),
    ReadyMade(
        "GeGluV2",
        GEGLU,
        _GATED_NEEDS,
        "torch_npu.npu_geglu",
        chips("950 A3 A2 310P"),
        backward=True,
        write=_geglu,
        since=release("6.0.0"),
    ),
)
