"""The work of one side of a change: its boundary, its matrix products and its collectives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.cube_work import cube_macs, uses_cube
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import touched_bytes
from pytest_fusionscope.catalogue.name_parts import mentions
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.dataflow.boundary import Boundary, Size, boundary, chain_of, has_operands
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.review.functions import COMMUNICATING, is_own, says_causal


@dataclass
class Work:
    tensors: Boundary = field(default_factory=Boundary)
    ops: set[str] = field(default_factory=set)
    # The inputs that may be an attention's mask: those that are applied to the scores before a softmax.
    masks: set[Size] = field(default_factory=set)
    # Those of them that may be causal: they differ from query to query, and not from head to head.
    square_masks: set[Size] = field(default_factory=set)
    # The sizes of the products' second operands.
    weights: set[int] = field(default_factory=set)
    # For each element-wise operator, operand and dtype: the elements that it is applied to.
    applied: dict[tuple[str, int, str], float] = field(default_factory=dict)
    macs: float = 0.0
    # Those of the products with one matrix of weights, which attention does not take over.
    dense_macs: float = 0.0
    # What it reads and writes, intermediates included. NaN is unknown.
    bytes: float = 0.0
    # The rest are counts of kernels. First, the products: certain, possible, and with MACs in doubt.
    cubes: float = 0.0
    possible_cubes: float = 0.0
    unread_cubes: float = 0.0
    unconfirmed_cubes: float = 0.0
    attention: float = 0.0
    without_inputs: float = 0.0
    without_outputs: float = 0.0
    # Those that gather or scatter change a tensor's size.
    collectives: float = 0.0
    resizing_collectives: float = 0.0
    # Someone's own, which may do anything.
    custom: float = 0.0
    # Attention that makes its own mask, and attention that can have no causal mask of any kind.
    causal: float = 0.0
    never_causal: float = 0.0
    not_elementwise: float = 0.0

    def add(self, other: Work, times: float = 1.0) -> None:
        self.tensors.add(other.tensors, times)
        self.ops |= other.ops
        self.masks |= other.masks
        self.square_masks |= other.square_masks
        self.weights |= other.weights
        for use, elements in other.applied.items():
            self.applied[use] = self.applied.get(use, 0.0) + times * elements
        for name in (each.name for each in fields(self) if each.type == "float"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))


def work_of(
    kernels: Sequence[Kernel],
    other_side: Sequence[Kernel] = (),
    *,
    trains: bool = False,
    recorded: tuple[Graph, Members] | None = None,
) -> Work:
    """`recorded` is their step's graph and their places in it, if a recording explains them."""
    graph, members = recorded or ((chain := chain_of(kernels)), tuple(range(len(chain))))
    computes = " ".join(kernel.op for kernel in other_side)
    work = Work(boundary(graph, members, computes=computes, trains=trains), {kernel.op for kernel in kernels})
    for kernel in kernels:
        communicates = kernel.family in COMMUNICATING
        work.collectives += communicates
        work.resizing_collectives += communicates and not mentions(kernel.op, "allreduce")
        work.custom += not communicates and is_own(kernel)
        work.causal += kernel.family is OpFamily.ATTENTION and says_causal(kernel.name)
        work.not_elementwise += kernel.family is not OpFamily.ELEMENTWISE or not kernel.inputs
        for slot, tensor in enumerate((*(kernel.outputs or ()), *(kernel.inputs or ()))):
            if tensor.elements != 1:
                use = kernel.op, slot, tensor.dtype
                work.applied[use] = work.applied.get(use, 0.0) + (tensor.elements or math.nan)
        if has_operands(kernel):
            _count(work, kernel)
    masks = _masks(kernels)
    square = list(filter(_may_be_causal, masks))
    work.masks, work.square_masks = (
        {size for size in work.tensors.inputs if any(size.elements == each.elements for each in own)}
        for own in (masks, square)
    )
    # A backward pass needs no mask, as the probabilities that it reads hold that already.
    forward = {kernel.family for kernel in kernels if not is_backward(kernel.op)}
    attends = OpFamily.ATTENTION in forward or OpFamily.SOFTMAX in forward
    work.never_causal = attends and not (square or work.causal or work.custom or work.without_inputs)
    return work


def _count(work: Work, kernel: Kernel) -> None:
    on_cube, touched = uses_cube(kernel), touched_bytes(kernel)
    work.bytes += sum(touched[0]) + sum(touched[1]) if touched else math.nan
    has_inputs, has_outputs = (
        bool(side) and all(tensor.shape is not None for tensor in side or ())
        for side in (kernel.inputs, kernel.outputs)
    )
    work.without_inputs += not has_inputs and not (has_outputs and kernel.family is OpFamily.FILL)
    work.without_outputs += not has_outputs
    read = cube_macs(kernel) if on_cube is not False else None
    work.cubes += bool(on_cube)
    work.attention += kernel.family is OpFamily.ATTENTION and not is_own(kernel)
    work.possible_cubes += on_cube is None
    work.unread_cubes += bool(on_cube) and read is None
    work.weights.update(tensor.elements or 0 for tensor in (kernel.inputs or ())[1:2] if kernel.is_cube)
    if read:
        work.macs += read.total
        work.dense_macs += read.total * any(len(each.shape or ()) == 2 for each in (kernel.inputs or ())[1:2])
        work.unconfirmed_cubes += not (read.confirmed and on_cube)


def _may_be_causal(mask: Tensor) -> bool:
    shape = mask.shape or ()
    return mask.elements != 1 and shape[-2:-1] != (1,) and (len(shape) != 4 or shape[1] == 1)


def _masks(kernels: Sequence[Kernel]) -> set[Tensor]:
    softmaxes = [kernel for kernel in kernels if kernel.family is OpFamily.SOFTMAX and kernel.outputs]
    scores = {(kernel.outputs or ())[0].elements for kernel in softmaxes}
    applied = {
        tensor
        for kernel in kernels
        if not kernel.is_cube and kernel.outputs and kernel.outputs[0].elements in scores
        for tensor in kernel.inputs or ()
    }
    for kernel in kernels:
        if kernel.family is OpFamily.ATTENTION:
            applied.update((kernel.inputs or ())[3:])
    return applied
