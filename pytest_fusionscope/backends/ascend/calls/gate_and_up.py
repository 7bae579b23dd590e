"""The one tensor in which the gated operators want the gate and up, as code."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.indices import is_read_outside
from pytest_fusionscope.catalogue.motifs.linear import (
    Packing,
    Projection,
    packed_linear,
    projection_of,
    why_not_repacked,
)
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import Halves, RecordedTensor, halves_of
from pytest_fusionscope.catalogue.snippets import Draft, called, converted

# What may stand at the end of a projection.
_PROJECTED = frozenset({"@matmul", "@slice", "@layout", "cast", "biasadd"})
# MatMuls whose weights `linear` cannot take.
_NOT_LINEAR = frozenset({"groupedmatmul", "quantbatchmatmul", "weightquantbatchmatmul"})
_COSTS_A_COPY = "joining gate and up costs a copy, which may take the gain"


class GateUp(NamedTuple):
    # The statements that make it, each with its line break, and the tensor itself.
    lines: str
    code: str
    dtype: str | None
    # The axis of the halves, and whether the gate is the first, as code.
    dim: str = "-1"
    left: str = "True"


def gate_and_up(m: Operands, s: Draft, *, gate_first: bool) -> GateUp:
    """`m` is a match of a gated unit. With `gate_first`, the operator cannot activate the second half."""
    if m.has("packed"):
        gate, up, held = m["gate_half"], m["up_half"], m["packed"].dtype
    else:
        gate, up, held = m["x"], m["up"], m["x"].dtype
    gate_seen, up_seen = (each.seen and each.seen.before_copies() for each in (gate, up))
    if gate_seen and up_seen:
        held = gate_seen.view.dtype
        packed = _as_recorded(m, s, gate_seen, up_seen, gate_first)
    else:
        packed = _by_shapes(m, s, gate, up, gate_first)
    dtype = "FLOAT" if m["result"].dtype == "FLOAT" else held
    return packed._replace(code=converted(packed.code, held, dtype), dtype=dtype)


def _joined(s: Draft, gate: Bound | RecordedTensor, up: Bound | RecordedTensor, dtype: str | None) -> GateUp:
    s.condition(_COSTS_A_COPY)
    return GateUp(
        f"gate_up = torch.cat([{s.take('gate', gate)}, {s.take('up', up, dtype)}], dim=-1)\n", "gate_up", None
    )


def _as_recorded(m: Operands, s: Draft, gate: RecordedTensor, up: RecordedTensor, gate_first: bool) -> GateUp:
    s.take("gate", gate)
    s.take("up", up)
    halves = halves_of(gate, up)
    if halves and not halves.interleaved:
        s.take("gate_up", halves.whole)
        dim, left = s.number("dim", halves.axis, ""), s.number("gate_is_first", halves.in_order, "")
        if halves.in_order or not gate_first:
            return GateUp(_shape_of(halves), "gate_up", None, dim, left)
        if (found := _sole_projection(halves.whole, m)) and not why_not_repacked([found], trains=m.trains):
            return _swapped(s, found)
    projections = [found for each in (gate, up) if (found := _sole_projection(each, m))]
    share_an_input = len(projections) == 2 and projections[0].x.is_same(projections[1].x)
    if share_an_input and not why_not_repacked(projections, trains=m.trains):
        parts = [
            Packing(name, found, bool(found.bias))
            for name, found in zip(("gate", "up"), projections, strict=True)
        ]
        return _projected_together(parts, s, trains=m.trains)
    if gate.shape != up.shape:
        s.refuse("gate and up differ in shape")
    return _joined(s, gate, up, gate.view.dtype)


def _projected_together(parts: list[Packing], s: Draft, *, trains: bool) -> GateUp:
    linear = packed_linear(parts, s, trains=trains, x="hidden")
    comment = "# This also packs the two MatMuls, which the plan prices apart, as it can be done alone.\n"
    return GateUp(f"{comment}gate_up = {linear}\n", "gate_up", None)


def _shape_of(halves: Halves) -> str:
    """A projection's row may hold a gate and an up for each head."""
    made = halves.whole.maker and halves.whole.maker.result()
    if halves.axis == -1 and made and made.shape[-1:] > halves.whole.shape[-1:]:
        return (
            f"# gate_up is a view whose last axis, {halves.whole.shape[-1]} wide, holds a gate and its up.\n"
        )
    return ""


def _sole_projection(tensor: RecordedTensor, m: Operands) -> Projection | None:
    """The projection whose whole result it is, if nothing but the match reads that."""
    found = projection_of(tensor.maker) if tensor.is_as_written else None
    if not found or found.weight.shape[1] != tensor.shape[-1] or is_read_outside(m, found.operator, 0):
        return None
    return found


def _swapped(s: Draft, found: Projection) -> GateUp:
    s.take("hidden", found.x)
    s.also_replaces(found.operator)
    weight = s.take("weight", found.weight.swapped())
    names = [weight, s.take("bias", found.bias)] if found.bias else [weight]
    lines = (f"packed_{name} = torch.cat({name}.chunk(2)[::-1])" for name in names)
    s.once("\n".join(("# Put the gate's rows first. weight is [out, in], as in nn.Linear.", *lines)))
    linear = called("torch.nn.functional.linear", "hidden", *(f"packed_{name}" for name in names))
    return GateUp(f"gate_up = {linear}\n", "gate_up", None)


def _by_shapes(m: Operands, s: Draft, gate: Bound, up: Bound, gate_first: bool) -> GateUp:
    if not m.has("packed"):
        makers = [each.made_by for each in (gate, up) if each.made_by]
        if any(words.isdisjoint(_PROJECTED) or words & _NOT_LINEAR for words in makers):
            return _joined(s, gate, up, gate.dtype)
        s.condition("gate and up must be two projections of one input; if not, join them with torch.cat")
        parts = [Packing(name, None, None) for name in ("gate", "up")]
        return _projected_together(parts, s, trains=m.trains)
    packed, result = m["packed"], m["result"].shape or ()
    dim = "-1"
    if packed.shape and len(packed.shape) == len(result) > 1 and packed.shape[-1] == result[-1]:
        dim = s.number("dim", None, "the axis along which gate_up is split")
    made = packed.made_as.shape if packed.made_as and "@matmul" in packed.made_by else None
    if made and result and made[-1] > 2 * result[-1]:
        s.condition("gate and up alternate in groups: view gate_up so that its last axis holds one of each")
    if not gate_first:
        s.condition("gate and up must be the two halves of gate_up's last axis, and not every other element")
        left = s.number("gate_is_first", None, "True if the first half is activated, and False if the second")
        return GateUp("", "gate_up", None, dim, left)
    s.condition(
        "the gate must be the first half of gate_up's last axis. If it is the second half, or every other "
        "element, reorder the rows of the projection's weight and of its bias"
    )
    return GateUp("", "gate_up", None, dim)
