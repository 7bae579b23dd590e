"""Whether both sides of a replacement do the same work, with the arithmetic shown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.base.tensors import largest
from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import macs, possible_matmul_macs, touched_bytes
from pytest_fusionscope.dataflow.shape_links import infer_links

# Weights and statistics that only one side lists are small beside the data.
_SAME_AMOUNT = 0.02
_NO_SHAPES = (
    "shapes are not recorded on the {} side, so bytes are unknown; profile at Level1, through an operator API"
)


class WorkCheck(NamedTuple):
    status: WorkStatus
    arithmetic: str


def compare_work(before: Sequence[Kernel], after: Sequence[Kernel], calls: tuple[int, int]) -> WorkCheck:
    before, after = _computing(before), _computing(after)
    for side, kernels in (("before", before), ("after", after)):
        if not kernels or any(kernel.inputs is None or kernel.outputs is None for kernel in kernels):
            if calls[0] != calls[1]:
                return WorkCheck(WorkStatus.UNEQUAL, f"calls a step: {calls[0]} before, {calls[1]} after")
            return WorkCheck(
                WorkStatus.UNVERIFIED, f"calls a step are equal ({calls[0]}), but {_NO_SHAPES.format(side)}"
            )
    if any(kernel.is_cube for kernel in before):
        return _cube_work(before, after, calls)
    return _vector_work(before, after, calls)


def _computing(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Communication and layout conversions take time, but are not the work."""
    on_device = [kernel for kernel in kernels if kernel.family != OpFamily.COMMUNICATION]
    return [kernel for kernel in on_device if kernel.family != OpFamily.LAYOUT] or on_device


def _sum_of(calls: tuple[int, int], amounts: tuple[int, int], unit: str) -> WorkCheck:
    totals = [count * amount for count, amount in zip(calls, amounts, strict=True)]
    sides = [
        f"{count} call{'s' * (count != 1)} x {amount:,} {unit} = {count * amount:,}"
        for count, amount in zip(calls, amounts, strict=True)
    ]
    equal = abs(totals[0] - totals[1]) <= _SAME_AMOUNT * totals[0]
    return WorkCheck(
        WorkStatus.EQUAL if equal else WorkStatus.UNEQUAL, f"before {sides[0]}; after {sides[1]}"
    )


def _cube_work(before: Sequence[Kernel], after: Sequence[Kernel], calls: tuple[int, int]) -> WorkCheck:
    counts = [macs(kernel) for kernel in before if kernel.is_cube]
    if None in counts:
        return WorkCheck(WorkStatus.UNVERIFIED, "the MACs of the replaced Cube do not follow from its shapes")
    expected = sum(count or 0 for count in counts)
    cubes = [k for k in after if k.is_cube or k.family == OpFamily.FUSED_COMMUNICATION] or list(after)
    exact = [macs(kernel) for kernel in cubes]
    readings = {sum(count or 0 for count in exact)} if any(exact) else set()
    if len(cubes) == 1:
        # A fused kernel's output may not be the product, and it may hold several.
        readings |= possible_matmul_macs(cubes[0].inputs)
        operands = {tensor.elements for tensor in cubes[0].inputs or ()}
        weights = {k.inputs[1].elements for k in before if k.is_cube and k.inputs}
        if operands >= {next(k.inputs[0].elements for k in before if k.is_cube and k.inputs), *weights}:
            readings.add(expected)
    if not readings:
        return WorkCheck(
            WorkStatus.UNVERIFIED,
            f"before {calls[0]} x {expected:,} MACs; the fused kernel's shapes do not give its MACs",
        )
    return _sum_of(calls, (expected, min(readings, key=lambda reading: abs(reading - expected))), "MACs")


def _external_inputs(kernels: Sequence[Kernel]) -> int:
    total = 0
    for kernel, links in zip(kernels, infer_links(kernels, cyclic=False), strict=True):
        fed = {link.input_slot for link in links}
        sizes = [tensor.elements or 0 for slot, tensor in enumerate(kernel.inputs or ()) if slot not in fed]
        total += 0 if kernel.family == OpFamily.FILL else sum(sizes)
    return total


def _vector_work(before: Sequence[Kernel], after: Sequence[Kernel], calls: tuple[int, int]) -> WorkCheck:
    results = [tensor.elements or 0 for kernel in after for tensor in kernel.outputs or ()]
    last = largest(before[-1].outputs)
    if not last or not last.elements or not any(results):
        return WorkCheck(WorkStatus.UNVERIFIED, "the results' sizes are not known")
    expected = last.elements
    by_input = _sum_of(calls, (_external_inputs(before), _external_inputs(after)), "input elements")
    # Outputs may be the pieces of one result, but two half-size ones are not: the inputs must agree too.
    readings = [*results, sum(results)] if by_input.status == WorkStatus.EQUAL else results
    produced = min(readings, key=lambda size: abs(size * calls[1] - expected * calls[0]))
    by_output = _sum_of(calls, (expected, produced), "output elements")
    if by_output.status == WorkStatus.UNEQUAL:
        # A chain with several results may end on a small one; its inputs then show the work.
        every = {tensor.elements for kernel in before for tensor in kernel.outputs or ()}
        if by_input.status == WorkStatus.EQUAL and max(results) in every and expected < max(results):
            return by_input
        return _sum_of(calls, (expected, max(results)), "output elements")
    # A reduction gives the same output from any length, so the largest operand must agree too.
    biggest = [
        max(t.elements or 0 for k in side for t in k.inputs or ()) * n
        for side, n in zip((before, after), calls, strict=True)
    ]
    if (
        by_input.status == WorkStatus.UNEQUAL
        and biggest[0] != biggest[1]
        and any(k.family == OpFamily.REDUCTION for k in before)
    ):
        return by_input
    return by_output


def traffic_bytes(kernels: Sequence[Kernel]) -> float | None:
    """What one site reads and writes, intermediates included."""
    touched = [touched_bytes(kernel) for kernel in kernels if kernel.family != OpFamily.COMMUNICATION]
    return sum(sum(each[0]) + sum(each[1]) for each in touched if each) if touched and all(touched) else None
