"""The multiply-accumulates of any kernel that may use the Cube, read from its own operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import logical_shape, macs
from pytest_fusionscope.catalogue.operators import is_backward, stem

_CUSTOM = (OpFamily.UNKNOWN, OpFamily.FUSED, OpFamily.FUSED_COMMUNICATION)
# An axis longer than this is a sequence, not the attention heads.
_MOST_HEADS = 256
# The axes of the heads and of the sequence.
_LAYOUTS = ((-3, -2), (-2, -3))


class Macs(NamedTuple):
    total: int
    # False where the output does not confirm it, as in a kernel that fuses something after the product.
    confirmed: bool


def uses_cube(kernel: Kernel) -> bool | None:
    """None for a custom kernel whose counters and task type do not say."""
    if kernel.is_cube or kernel.family is OpFamily.ATTENTION:
        return True
    if kernel.pipes:
        return kernel.pipes.mac > 0
    return None if kernel.family in _CUSTOM and not kernel.is_custom else False


def cube_macs(kernel: Kernel) -> Macs | None:
    matrices = [t for t in kernel.inputs or () if t.shape and len(t.shape) > 1 and t.elements]
    if kernel.family is OpFamily.ATTENTION:
        if is_backward(kernel.op):  # it has more products, and works some of them out again
            return None
        # This call of PyTorch's always has its heads first.
        return _attention(matrices, _LAYOUTS[:1] if "scaled_dot_product" in kernel.name else _LAYOUTS)
    product, chained = macs(kernel), _chained(kernel, matrices)
    # A further matrix beside a confirmed product is a second weight only if it follows on from the first.
    if product is not None and (chained is None or chained[1] == 1):
        return Macs(product, True)
    return Macs(chained[0], False) if chained else None


def _attention(matrices: list[Tensor], layouts: Sequence[tuple[int, int]]) -> Macs | None:
    """Two products, over every key. The layout is not recorded, so it must follow from the sizes.

    With three axes, sequences or heads are packed together, and the sizes do not say how.
    """
    if len(matrices) < 3:
        return None
    query, key, value = (tensor.shape or () for tensor in matrices[:3])
    if not len(query) == len(key) == len(value) == 4 or query[-1] != key[-1] or key[:-1] != value[:-1]:
        return None
    lengths = {
        key[keys] for heads, keys in layouts if query[heads] <= _MOST_HEADS and query[heads] % key[heads] == 0
    }
    if len(lengths) != 1:
        return None
    return Macs(math.prod(query[:-1]) * lengths.pop() * (query[-1] + value[-1]), True)


def _chained(kernel: Kernel, matrices: list[Tensor]) -> tuple[int, int] | None:
    """MACs and the number of weights, where the first matrix's rows pass through each weight in turn."""
    if len(matrices) < 2 or kernel.family is OpFamily.CONV:
        return None
    data, *others = map(logical_shape, matrices)
    rows, widths = math.prod(data[:-1]), {data[-1]}
    total = weights = 0
    for shape in others:
        is_per_row = math.prod(shape[:-1]) == rows and len(others) > 1 and shape[-1] in widths
        if is_per_row or min(shape[-2:]) == 1 or widths.isdisjoint(shape[-2:]):
            continue
        # Behind routing, one weight for each expert does not say how many rows each takes.
        if len(shape) > len(data) and not stem(kernel.op).startswith("grouped"):
            return None
        if weights and len(shape) < len(others[0]):  # a scale for each expert
            continue
        total, weights = total + rows * shape[-2] * shape[-1], weights + 1
        # A gated activation halves the width.
        widths |= {*shape[-2:], shape[-2] // 2, shape[-1] // 2}
    return (total, weights) if weights else None
