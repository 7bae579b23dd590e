"""SwiGLU and GELU fused with the quantiser after them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    BYTE_WIDE,
    dtype_of,
    leave_out,
    plus,
    quantise_blocks,
    quantise_rows,
    saturate,
    times,
    unwritten,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)
from pytest_fusionscope.backends.ascend.stand_ins.row_groups import COUNTS, for_each_row, group_ends

# The values of `quant_mode`.
_STATIC, _DYNAMIC = 0, 1
# The values of `swiglu_mode`. The last two clamp, as GPT-OSS does.
_PLAIN, _CLAMPED_PAIRS, _CLAMPED_HALVES = 0, 1, 2


def _halves(x: Tensor, activate_left: bool, dim: int = -1) -> tuple[Tensor, Tensor]:
    """The half that is activated, then the other."""
    require(x.shape[dim] % 2 == 0, "the dimension that is halved must be even")
    left, right = x.float().chunk(2, dim)
    return (left, right) if activate_left else (right, left)


def swiglu(x: Tensor, activate_left: bool, dim: int = -1) -> Tensor:
    gate, linear = _halves(x, activate_left, dim)
    return silu(gate) * linear


def _clamped_swiglu(
    x: Tensor, mode: int, activate_left: bool, limit: float, alpha: float, bias: float
) -> Tensor:
    require(limit > 0, "clamp_limit must be positive")
    gate, linear = _halves(x, activate_left)
    if mode == _CLAMPED_PAIRS:
        gate, linear = x[..., 0::2].float(), x[..., 1::2].float()
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (linear.clamp(-limit, limit) + bias)


@stand_in(
    "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
    "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, int group_list_type=0, "
    "ScalarType? dst_type=None) -> (Tensor, Tensor)"
)
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None,
    offsets: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    group_list_type: int,
    dst_type: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """The dynamic scale is 127 over the row's peak: the reciprocal of what every other quantiser returns."""
    require_dtype(FLOATS, x=x)
    require_dtype((torch.float32,), smooth_scales=smooth_scales, offsets=offsets)
    require_dtype((torch.int32,), group_index=group_index)
    require(x.dim() >= 2, "x must have at least 2 dimensions")
    require(x.shape[-1] <= 8192, "the last dimension must be at most 8192")
    require(quant_mode in (_STATIC, _DYNAMIC), "quant_mode must be 0 or 1")
    if dst_type == torch.quint4x2:
        not_imitated("int4 results")
    require(dst_type in (None, torch.int8), "dst_type must be int8 or quint4x2")

    values = swiglu(x, activate_left).flatten(0, -2)
    rows, width = values.shape
    ends = None if group_index is None else group_ends(group_index, group_list_type, rows)
    if smooth_scales is not None:
        groups = 1 if ends is None else len(ends)
        require(
            smooth_scales.shape in ((groups, width), (groups,)),
            f"smooth_scales must have shape [{groups}, {width}] or [{groups}]",
        )
    values = times(values, for_each_row(smooth_scales, ends, rows)).reshape(*x.shape[:-1], width)
    if quant_mode == _DYNAMIC:
        y, scale = quantise_rows(values)
        return y, scale.reciprocal()
    paired = smooth_scales is not None and offsets is not None and smooth_scales.shape == offsets.shape
    require(paired, "quant_mode=0 needs smooth_scales and offsets of one shape")
    y = saturate(plus(values.flatten(0, -2), for_each_row(offsets, ends, rows)), torch.int8)
    return y.reshape(values.shape), unwritten(x, x.shape[:-1], torch.float32)


@stand_in(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, "
    "Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
    "bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None, "
    "int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, "
    "float glu_bias=1.0) -> (Tensor, Tensor)"
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    dst_type: int | None,
    round_mode: int | None,
    activate_dim: int | None,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Tensor, Tensor]:
    require_dtype((torch.int32, *HALVES), x=x)
    require_dtype((torch.int64,), group_index=group_index)
    require_dtype(FLOATS if quant_mode == _DYNAMIC else (torch.float32,), quant_scale=quant_scale)
    require(x.dim() >= 2, "x must have at least 2 dimensions")
    require(quant_mode in (_STATIC, _DYNAMIC), "quant_mode must be 0 or 1")
    require(swiglu_mode in (_PLAIN, _CLAMPED_PAIRS, _CLAMPED_HALVES), "swiglu_mode must be 0, 1 or 2")
    if round_mode or activate_dim not in (None, -1, x.dim() - 1):
        not_imitated("another round_mode or activate_dim")
    dtype = dtype_of(dst_type, BYTE_WIDE)

    rows, width = x.shape[:-1].numel(), x.shape[-1] // 2
    ends = None
    if group_index is not None:
        require(
            width <= 10496 and width % 64 == 0,
            "with group_index, half the last dimension must be a multiple of 64, up to 10496",
        )
        require(bias is None and quant_offset is None, "group_index allows no bias and no quant_offset")
        ends = group_ends(group_index, COUNTS, rows)
    values = _dequantise(x.flatten(0, -2), for_each_row(weight_scale, ends, rows), activation_scale, bias)
    require_dtype((torch.float32,), weight_scale=weight_scale)
    if swiglu_mode == _PLAIN:
        values = swiglu(values, activate_left)
    else:
        values = _clamped_swiglu(values, swiglu_mode, activate_left, clamp_limit, glu_alpha, glu_bias)

    factor = for_each_row(quant_scale, ends, rows)
    if quant_mode == _DYNAMIC:
        y, scale = quantise_rows(times(values, factor), dtype)
    else:
        # The vendor's page multiplies in both modes. Its test, which runs on a device, divides here.
        values = values if factor is None else values / factor
        y, scale = saturate(plus(values, quant_offset), dtype), unwritten(x, [rows], torch.float32)
    return y.reshape(*x.shape[:-1], width), scale.reshape(x.shape[:-1])


def _dequantise(
    x: Tensor, weight_scale: Tensor | None, activation_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    if x.dtype in HALVES:
        require(activation_scale is None and bias is None, "activation_scale and bias need an int32 x")
        if weight_scale is not None:
            not_imitated("weight_scale on a floating-point x, where the vendor's page and test differ")
        return x
    require(weight_scale is not None, "an int32 x needs weight_scale")
    require_dtype((torch.float32,), activation_scale=activation_scale)
    require_dtype((torch.int32, *FLOATS), bias=bias)
    if activation_scale is not None:
        require(activation_scale.numel() == len(x), "activation_scale must hold one value for each row")
        activation_scale = activation_scale.reshape(-1, 1)
    if bias is not None and bias.dtype == torch.int32:
        x, bias = x + bias, None
    return plus(times(times(x.float(), weight_scale), activation_scale), bias)


@stand_in(
    "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, "
    "bool activate_left=False, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, "
    'float glu_bias=1.0, int group_mode=0, int axis=-1, int dst_type=296, str round_mode="rint", '
    "int scale_alg=0, float max_dtype_value=0) -> (Tensor, Tensor)"
)
def npu_swiglu_mx_quant(
    x: Tensor,
    *,
    group_index: Tensor | None,
    activate_dim: int,
    activate_left: bool,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
    group_mode: int,
    axis: int,
    dst_type: int,
    round_mode: str,
    scale_alg: int,
    max_dtype_value: float,
) -> tuple[Tensor, Tensor]:
    require_dtype(HALVES, x=x)
    require(2 <= x.dim() <= 7, "x must have 2 to 7 dimensions")
    last_two = (-2, -1, x.dim() - 2, x.dim() - 1)
    require(activate_dim in last_two and axis in last_two, "activate_dim and axis must be -1 or -2")
    require(swiglu_mode in (_PLAIN, _CLAMPED_PAIRS), "swiglu_mode must be 0 or 1")
    # `group_mode` only says how to read `group_index`.
    leave_out(group_index=group_index)
    if scale_alg == 2 or max_dtype_value:
        not_imitated("scale_alg=2 or max_dtype_value")
    if swiglu_mode == _PLAIN:
        values = swiglu(x, activate_left, activate_dim)
    else:
        require(activate_dim in (-1, x.dim() - 1), "swiglu_mode=1 needs activate_dim=-1")
        values = _clamped_swiglu(x, swiglu_mode, activate_left, clamp_limit, glu_alpha, glu_bias)
    return quantise_blocks(values, dst_type, round_mode, scale_alg, axis)


@stand_in(
    "npu_gelu_quant(Tensor self, *, Tensor? input_scale=None, Tensor? input_offset=None, "
    "str approximate='none', str quant_mode='dynamic', int? dst_type=None, str round_mode='rint') "
    "-> (Tensor, Tensor)"
)
def npu_gelu_quant(
    x: Tensor,
    *,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    approximate: str,
    quant_mode: str,
    dst_type: int | None,
    round_mode: str,
) -> tuple[Tensor, Tensor | None]:
    require_dtype(FLOATS, x=x)
    require_dtype((x.dtype, torch.float32), input_scale=input_scale, input_offset=input_offset)
    require(approximate in ("none", "tanh"), "approximate must be 'none' or 'tanh'")
    require(quant_mode in ("dynamic", "static"), "quant_mode must be 'dynamic' or 'static'")
    for table in (input_scale, input_offset):
        require(
            table is None or table.shape in ((1,), x.shape[-1:]),
            "input_scale and input_offset must hold one value, or one for each column",
        )
    dtype = dtype_of(dst_type, BYTE_WIDE)
    require(round_mode == "rint", "int8 and FP8 need round_mode='rint'")
    values = times(gelu(x.float(), approximate=approximate), input_scale)
    if quant_mode == "dynamic":
        return quantise_rows(values, dtype)
    require(input_scale is not None, "quant_mode='static' needs input_scale")
    return saturate(plus(values, input_offset), dtype), None
