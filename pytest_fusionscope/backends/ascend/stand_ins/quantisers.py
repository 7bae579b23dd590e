"""Operators that only quantise, or only undo it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    BYTE_WIDE,
    MX_BLOCK,
    dtype_of,
    plus,
    quantise_blocks,
    quantise_rows,
    saturate,
    times,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)
from pytest_fusionscope.backends.ascend.stand_ins.row_groups import RUNNING_SUMS, for_each_row, group_ends


@stand_in(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
    "bool div_mode=True) -> Tensor"
)
def npu_quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    """Launches Quantize, which divides, or with `div_mode=False` AscendQuantV2, which multiplies."""
    require_dtype(FLOATS, x=x)
    if div_mode:
        require_dtype((x.dtype, torch.float32), scales=scales)
        require_dtype(
            (torch.int8, torch.uint8, torch.int32, torch.bfloat16, torch.float32), zero_points=zero_points
        )
        require(scales.dim() == 1, "scales must be a vector")
        result = dtype_of(dtype, (*BYTE_WIDE, torch.uint8, torch.int32))
    else:
        require_dtype((x.dtype,), scales=scales, zero_points=zero_points)
        require(axis >= -2, "with div_mode=False, axis must be at least -2")
        # This kernel takes every axis but -2 for the last.
        axis = min(axis, -1)
        result = dtype_of(dtype, (*BYTE_WIDE, torch.int32))
        if result == torch.int32:
            not_imitated("int4 results, which int32 stands for with div_mode=False")

    factor = _along(x, scales, axis)
    values = x.float() / factor if div_mode else x.float() * factor
    if zero_points is not None:
        require(zero_points.shape == scales.shape, "zero_points must have the shape of scales")
        values = values + _along(x, zero_points, axis)
    return saturate(values, result)


def _along(x: Tensor, scales: Tensor, axis: int) -> Tensor:
    if scales.numel() == 1 and scales.dim() in (1, x.dim()):
        return scales.float().reshape(())
    require(-x.dim() <= axis < x.dim(), f"axis {axis} is out of range")
    shape = [1] * x.dim()
    shape[axis] = x.shape[axis]
    require(
        list(scales.shape) in (shape, [x.shape[axis]]),
        f"scales must hold one value, or the {x.shape[axis]} of axis {axis}",
    )
    return scales.float().reshape(shape)


@stand_in(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
    'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)'
)
def npu_dynamic_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: int | None,
    quant_mode: str,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    require_dtype(HALVES, input=x)
    require_dtype((x.dtype,), smooth_scales=smooth_scales)
    require_dtype((torch.int32,), group_index=group_index)
    require(x.dim() >= 2, "input must have at least 2 dimensions")
    require(quant_mode in ("pertoken", "pertensor", "perchannel"), f"unknown quant_mode {quant_mode!r}")
    if quant_mode == "perchannel":
        not_imitated("quant_mode='perchannel'")
    if dst_type_max:
        not_imitated("dst_type_max")

    rows = x.float().flatten(0, -2)
    ends = None if group_index is None else group_ends(group_index, RUNNING_SUMS, len(rows))
    if smooth_scales is not None:
        shape = (x.shape[-1],) if ends is None else (len(ends), x.shape[-1])
        require(smooth_scales.shape == shape, f"smooth_scales must have shape {list(shape)}")
    values = times(rows, for_each_row(smooth_scales, ends, len(rows)))
    values = values.reshape(1, -1) if quant_mode == "pertensor" else values.reshape(x.shape)
    y, scale = quantise_rows(values, dtype_of(dst_type, BYTE_WIDE))
    return y.reshape(x.shape), scale


@stand_in(
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, '
    "int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, "
    "Tensor)"
)
def npu_dynamic_mx_quant(
    x: Tensor,
    *,
    axis: int,
    round_mode: str,
    dst_type: int,
    block_size: int,
    scale_alg: int | None,
    dst_type_max: float,
    max_low_bound: float,
) -> tuple[Tensor, Tensor]:
    require_dtype(HALVES, input=x)
    require(1 <= x.dim() <= 7, "input must have 1 to 7 dimensions")
    require(
        0 < block_size <= 1024 and block_size % MX_BLOCK == 0,
        "block_size must be a multiple of 32, up to 1024",
    )
    if scale_alg == 2 or dst_type_max or max_low_bound:
        not_imitated("scale_alg=2, dst_type_max or max_low_bound")
    return quantise_blocks(x.float(), dst_type, round_mode, scale_alg or 0, axis, block_size)


@stand_in(
    "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
    "int? src_dtype=None) -> Tensor"
)
def npu_anti_quant(
    x: Tensor, scale: Tensor, *, offset: Tensor | None, dst_dtype: int | None, src_dtype: int | None
) -> Tensor:
    if x.dtype in (torch.int32, torch.uint8):
        not_imitated("int4 or hifloat8 input")
    require_dtype(BYTE_WIDE, x=x)
    require(src_dtype is None or dtype_of(src_dtype, BYTE_WIDE) == x.dtype, "src_dtype must be x's dtype")
    require_dtype((torch.float32, torch.bfloat16) if x.dtype == torch.int8 else (torch.float32,), scale=scale)
    require_dtype((scale.dtype,), offset=offset)
    require(scale.shape in ((1,), x.shape[-1:]), "scale must hold one value, or one for each column")
    require(offset is None or offset.shape == scale.shape, "offset must have the shape of scale")
    # The offset is added, so it is minus the zero point that the quantiser added.
    return times(plus(x.float(), offset), scale).to(dtype_of(dst_dtype, HALVES))
