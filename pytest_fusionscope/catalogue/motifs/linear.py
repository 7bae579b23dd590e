"""A plain MatMul's operands as code, and MatMuls that read one input, packed into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import MAKE_PARAMETERS, Draft, called
from pytest_fusionscope.catalogue.structure import Op, Value, op

_AS_IN_LINEAR = "each weight is [out, in], as in nn.Linear: transpose one that is [in, out]"


class Projection(NamedTuple):
    """A recorded x @ weight + bias, with the weight as [in, out]."""

    operator: Recorded
    x: RecordedTensor
    weight: RecordedTensor
    bias: RecordedTensor | None

    @property
    def is_as_in_linear(self) -> bool:
        """The model holds its weight as [out, in]."""
        return not self.weight.view.is_contiguous or 1 in self.weight.shape


def projection_of(matmul: Recorded | None) -> Projection | None:
    if matmul is None or not matmul.names_its_tensors:
        return None
    x = weight = bias = None
    if matmul.name in ("mm", "matmul"):
        x, weight = matmul.tensor("self"), matmul.tensor("mat2", "other")
    elif matmul.name == "linear" and (weight := matmul.tensor("weight")):
        x, weight, bias = matmul.tensor("input"), weight.swapped(), matmul.tensor("bias")
    elif matmul.name == "addmm" and all(matmul.argument(name, default=1) == 1 for name in ("alpha", "beta")):
        x, weight, bias = matmul.tensor("mat1"), matmul.tensor("mat2"), matmul.tensor("self")
    if not (x and weight and len(weight.shape) == 2) or (bias and bias.shape != weight.shape[1:]):
        return None
    return Projection(matmul, x, weight, bias)


class LinearOperands(NamedTuple):
    # A line that says what `x` and `weight` are.
    comment: str
    # As [in, out].
    weight: str


def linear_operands(matmul: Bound, s: Draft) -> LinearOperands:
    """Binds `x`, as rows, and `weight`."""
    found = projection_of(matmul.recorded)
    if found:
        s.take("x", found.x.reshaped(-1, found.x.shape[-1]))
    if not found:
        s.condition(_AS_IN_LINEAR)
    if found and not found.is_as_in_linear:
        s.take("weight", found.weight)
        return LinearOperands("# x is [rows, in], and weight is [in, out].\n", "weight")
    s.take("weight", found and found.weight.swapped())
    return LinearOperands("# x is [rows, in], and weight is [out, in], as in nn.Linear.\n", "weight.t()")


def why_not_repacked(projections: Sequence[Projection], *, trains: bool) -> str | None:
    """Why their weights cannot be rearranged once, beforehand."""
    tensors = [tensor for each in projections for tensor in (each.weight, each.bias) if tensor]
    if not all(tensor.is_stored for tensor in tensors):
        return "a weight is an input or is computed in the step, so it cannot be packed beforehand"
    if trains and len({tensor.view.needs_gradient for tensor in tensors}) > 1:
        return "some of the weights are frozen, and others are learnt"
    if trains and any(tensor.view.needs_gradient and tensor.is_shared for tensor in tensors):
        return "a weight is tied to another place"
    if len({each.x.view.needs_gradient for each in projections}) > 1:
        return "one of the MatMuls reads a detached input"
    return None


class Packing(NamedTuple):
    name: str
    found: Projection | None
    # None if the capture does not show it.
    has_bias: bool | None


def packed_linear(parts: Sequence[Packing], s: Draft, *, trains: bool, x: str = "x") -> str:
    """One call that gives the parts' results side by side. The weights are packed once, beforehand."""
    weights, biases = [], []
    for name, found, has_bias in parts:
        if found:
            s.take(x, found.x)
            s.also_replaces(found.operator)
        if found and not found.is_as_in_linear:
            weights.append(s.take(f"{name}_weight", found.weight) + ".t()")
        else:
            weights.append(s.take(f"{name}_weight", found and found.weight.swapped()))
        zeros = f"{name}_weight.new_zeros(len({weights[-1]}))"
        biases.append(s.take(f"{name}_bias", found and found.bias) if has_bias else zeros)
    if any(part.has_bias is None for part in parts):
        s.condition("if the projections have biases, pack them in the same order and pass them too")
    if not all(part.found for part in parts):
        s.condition(_AS_IN_LINEAR)
    if trains:
        s.condition(MAKE_PARAMETERS)
    packed = {"packed_weight": weights}
    if any(part.has_bias for part in parts):
        packed["packed_bias"] = biases
    lines = (f"{name} = torch.cat([{', '.join(each)}])" for name, each in packed.items())
    s.once("\n".join(lines))
    return called("torch.nn.functional.linear", x, *packed)


def _projection(name: str) -> Op:
    return op("projection", Value("x")).named(name)


def _projects(m: Operands, name: str) -> bool:
    """It keeps x's rows. A weight's gradient sums over them."""
    return not m.has(name) or (len(m.shape(name)) == 2 and m.shape(name)[0] == m.shape("x")[0])


def _can_be_packed(m: Operands) -> bool:
    names = [name for name in ("last", "other") if m.has(name)]
    return (
        all(_projects(m, name) for name in names)
        and len({m.dtype(name) for name in names}) == 1
        # A third operand that is no bias is a residual, which the graph compiler took in.
        and all(len(t.shape or ()) == 1 for name in names for t in m.inputs(name)[2:])
    )


def write_packed(m: Operands, s: Draft) -> str:
    parts = []
    for number, matmul in enumerate(m.steps, start=1):
        found = projection_of(matmul.recorded)
        if matmul.recorded and matmul.recorded.names_its_tensors and not found:
            s.refuse("one of the MatMuls scales its result, or adds more than a bias")
        has_bias = bool(found.bias) if found else matmul.inputs and len(matmul.inputs) > 2
        parts.append(Packing(f"p{number}", found, None if has_bias is None else bool(has_bias)))
        s.give(f"y{number}", matmul)
    inputs = [part.found.x for part in parts if part.found]
    if len(inputs) < len(parts):
        s.condition("the MatMuls must read one input")
    elif not all(each.is_same(inputs[0]) for each in inputs):
        s.refuse("the MatMuls read different views of their input")
    projections = [part.found for part in parts if part.found]
    if reason := why_not_repacked(projections, trains=m.trains):
        s.refuse(reason)
    if m.trains and any(each.operator.is_overwritten_later for each in projections):
        s.refuse("a result is changed in place, which autograd does not allow for the parts of a split")
    s.condition("the results are views of one tensor: use reshape on them, not view, and expect a copy there")
    # Code that is the same for every size makes one snippet of all the sites.
    axes = [1 if part.found and not part.found.is_as_in_linear else 0 for part in parts]
    sizes = (f"{part.name}_weight.shape[{axis}]" for part, axis in zip(parts, axes, strict=True))
    packed = packed_linear(parts, s, trains=m.trains)
    s.once(f"sizes = [{', '.join(sizes)}]")
    return f"{', '.join(f'y{n}' for n in range(1, len(parts) + 1))} = {packed}.split(sizes, dim=-1)"


PACKED_MATMULS = Motif(
    "packed MatMuls",
    (_projection("last"),),
    _can_be_packed,
    beside=(_projection("other"),),
    repeats=True,
    through=frozenset(),
)
