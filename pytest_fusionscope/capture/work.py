"""The bytes that a kernel touches and the multiply-accumulates that it does. None means unknown."""

from __future__ import annotations

import math

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import stem

_TILE = 32  # no tiled dimension is padded by this much or more


def touched_bytes(kernel: Kernel) -> tuple[list[float], list[float]] | None:
    """Bytes read and written, by slot. Shapes list whole operands, even where little of one is touched."""
    if kernel.inputs is None or kernel.outputs is None:
        return None
    read = [size for tensor in kernel.inputs if (size := tensor.bytes) is not None]
    written = [size for tensor in kernel.outputs if (size := tensor.bytes) is not None]
    if len(read) < len(kernel.inputs) or len(written) < len(kernel.outputs):
        return None
    if kernel.family == OpFamily.FILL:
        read = [0.0] * len(read)
    elif kernel.family == OpFamily.SLICE:
        source = read.index(max(read)) if stem(kernel.op).startswith("split") else 0
        read[source] = min(read[source], sum(written))
    elif kernel.family == OpFamily.GATHER:
        read[0] = min(read[0], sum(written))
    elif kernel.family == OpFamily.SCATTER:
        # Each output is an input updated in place, so only the update moves.
        for slot, output in enumerate(kernel.outputs):
            targets = [
                i for i, tensor in enumerate(kernel.inputs) if tensor.shape == output.shape and read[i]
            ]
            if targets:
                read[targets[0]], written[slot] = 0.0, -1.0
        written = [max(read) if size < 0 else size for size in written]
    return read, written


def macs(kernel: Kernel) -> int | None:
    operands = [tensor for tensor in kernel.inputs or () if tensor.shape is None or len(tensor.shape) > 1]
    if (
        len(operands) < 2
        or not kernel.outputs
        or not all(t.elements for t in (*operands[:2], kernel.outputs[0]))
    ):
        return None
    if kernel.family == OpFamily.CONV:
        return _conv_macs(stem(kernel.op), operands[0], operands[1], kernel.outputs[0])
    return _matmul_macs(stem(kernel.op), operands[0], operands[1], kernel.outputs[0])


def is_tiled(tensor: Tensor) -> bool:
    return "_NZ" in tensor.layout and len(tensor.shape or ()) >= 4


def logical_shape(tensor: Tensor) -> tuple[int, ...]:
    """FRACTAL_NZ stores [..., M, N] as [..., N/n0, M/16, 16, n0], padded."""
    shape = tensor.shape or ()
    return (*shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1]) if is_tiled(tensor) else shape


def _matmul_macs(op: str, left: Tensor, right: Tensor, product: Tensor) -> int | None:
    """Transposition is not recorded. The product gives N, so K is the right operand's other dimension."""
    a, b, c = logical_shape(left), logical_shape(right), logical_shape(product)
    padded = any(map(is_tiled, (left, right, product)))

    def same(one: int, other: int) -> bool:
        return abs(one - other) < _TILE if padded else one == other

    if not c:
        return None
    # Int4 weights may be shown packed, eight to an INT32.
    widths = (1, 8) if right.dtype == "INT32" and left.dtype != "INT32" else (1,)
    readings = [(k, n) for w in widths for k, n in ((b[-2], b[-1] * w), (b[-1] * w, b[-2]))]
    for k, n in sorted(readings, key=lambda reading: abs(reading[1] - c[-1])):
        inner = a[-1] if abs(a[-1] - k) <= abs(a[-2] - k) else a[-2]
        if not (same(n, c[-1]) and same(inner, k)):
            continue
        rows, left_rows = math.prod(c[:-1]), math.prod(a) // inner
        # Grouping along K gives one product per group from one pass over the operands.
        if (op.startswith("grouped") and len(c) > len(a)) or (padded and len(a) == len(c) == 2):
            rows = min(rows, left_rows)
        elif rows % left_rows and not padded:
            continue
        return rows * min(inner, k) * min(n, c[-1])
    return None


def _conv_macs(op: str, first: Tensor, second: Tensor, output: Tensor) -> int | None:
    """Every element on the filter's output side costs one filter. Tiled channels count as stored, padded."""
    if "backpropfilter" in op:
        weight, activation = output, second
    elif "backpropinput" in op:
        weight, activation = first, second
    elif "transpose" in op:
        weight, activation = second, first
    else:
        weight, activation = second, output
    shape = weight.shape or ()
    if len(shape) < 3 or weight.elements is None or activation.elements is None:
        return None
    if weight.layout.startswith("FRACTAL_Z"):
        return activation.elements * shape[0] * shape[-1]
    filters = shape[-1] if weight.layout in ("HWCN", "DHWCN") else shape[0]
    return activation.elements * weight.elements // filters
