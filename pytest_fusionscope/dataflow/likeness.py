"""How well an input's shape agrees with an output's, and what a pair of kernels looks like."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from operator import mul

from pytest_fusionscope.base.tensors import Tensor, Tensors
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_backward

Shape = tuple[int, ...]
Slots = tuple[tuple[int, Tensor], ...]
# Later inputs of these are offsets, axes or permutations.
_ONE_DATA_INPUT = frozenset({OpFamily.LAYOUT, OpFamily.SLICE, OpFamily.REDUCTION})


class Likeness(IntEnum):
    """Of two shapes with equally many elements."""

    # The same axes in another order, which takes a kernel and not a view.
    PERMUTED = 0
    REGROUPED = 1
    # One only splits or merges the other's axes, as most views do.
    VIEW = 2
    EQUAL = 3


@lru_cache(maxsize=2**14)
def likeness(one: Shape, other: Shape) -> Likeness:
    mine, theirs = ([size for size in shape if size != 1] for shape in (one, other))
    if mine == theirs:
        return Likeness.EQUAL
    cuts, other_cuts = set(accumulate(mine, mul)), set(accumulate(theirs, mul))
    if cuts <= other_cuts or other_cuts <= cuts:
        return Likeness.VIEW
    return Likeness.PERMUTED if sorted(mine) == sorted(theirs) else Likeness.REGROUPED


def width(shape: Shape) -> int:
    """The last axis, without those of size 1 that are added for broadcasting."""
    return next((size for size in reversed(shape) if size != 1), 1)


def data_inputs(kernel: Kernel) -> Slots:
    """The slots that another kernel may have written."""
    return _data_inputs(kernel.family, kernel.inputs)


@lru_cache(maxsize=2**14)
def _data_inputs(family: OpFamily, inputs: Tensors | None) -> Slots:
    if family is OpFamily.FILL:  # takes only its input's shape
        return ()
    slots = tuple(each for each in enumerate(inputs or ()) if each[1].shape and each[1].elements)
    return slots[:1] if family in _ONE_DATA_INPUT else slots


def are_twins(one: Kernel, other: Kernel) -> bool:
    return one.op == other.op and one.inputs == other.inputs and one.outputs == other.outputs


def runs_again(kernels: Sequence[Kernel], start: int, end: int) -> bool:
    """Whether the kernels from `start` up to `end` are Vec kernels, and their twins follow at once."""
    length = end - start
    # A whole block that wraps round may have been cut anywhere, so its first kernel starts nothing.
    if length >= len(kernels) or end + length > len(kernels):
        return False
    return all(
        kernels[at].is_vector and are_twins(kernels[at], kernels[at + length]) for at in range(start, end)
    )


def are_siblings(one: Kernel, other: Kernel) -> bool:
    """Of one kind, and with first operands that look alike."""
    return one.family is other.family and (one.inputs or ())[:1] == (other.inputs or ())[:1]


def are_two_gradients(one: Kernel, other: Kernel) -> bool:
    """Two products of tensors that have an operand in common."""
    if one.family is not other.family or not (_is_product(one) and _is_product(other)):
        return False
    return any(mine == theirs for _, mine in data_inputs(one) for _, theirs in data_inputs(other))


def _is_product(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.MATMUL or ("mul" in kernel.words and len(data_inputs(kernel)) == 2)


def backward_from(kernels: Sequence[Kernel], *, cyclic: bool) -> int:
    """Where the backward pass begins. A layer that repeats is forward or backward as a whole."""
    backward = {op for op in {kernel.op for kernel in kernels} if is_backward(op)}
    first = next((at for at, kernel in enumerate(kernels) if kernel.op in backward), len(kernels))
    return 0 if cyclic and backward else first


def undoes(later: Kernel, earlier: Kernel) -> bool:
    """A conversion back to the very tensor that the earlier one read."""
    return (
        later.op == earlier.op
        and (later.family is OpFamily.LAYOUT or "cast" in later.words)
        and (later.outputs or ())[:1] == (earlier.inputs or ())[:1]
    )


def is_loop_over_tensors(producer: Kernel, consumer: Kernel) -> bool:
    """The same scalar operation twice is an optimiser walking its parameters: nobody writes x * a * b so."""
    return (
        producer.op == consumer.op
        and producer.inputs == consumer.inputs
        and (producer.op == "Muls" or any(tensor.elements == 1 for tensor in consumer.inputs or ()))
    )
