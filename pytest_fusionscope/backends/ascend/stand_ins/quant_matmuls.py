"""MatMuls of int8 operands, and of floating-point rows with an int8 weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    dtype_of,
    leave_out,
    plus,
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

_LONGEST_ROW = 65535


def require_inner_match(x: Tensor, weight: Tensor) -> None:
    require(x.shape[-1] == weight.shape[-2], f"cannot multiply {list(x.shape)} by {list(weight.shape)}")


def require_int8(**operands: Tensor) -> None:
    for name, operand in operands.items():
        require(operand.dtype not in FLOATS, f"{name} must be quantised, not {operand.dtype}")
        if operand.dtype != torch.int8:
            not_imitated("int4, FP8 or FP4 operands")


def require_unpacked(scale: Tensor | None) -> None:
    if scale is not None and scale.dtype == torch.int64:
        not_imitated("scales packed into int64")


def integer_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The device's int32 sums, in float64. fp32 would round them, and integer MatMuls are slow on a CPU."""
    product = x.double() @ weight.double()
    return product if bias is None else product + bias


def scaled_product(
    x: Tensor, weight: Tensor, scale: Tensor | None, row_scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """An int32 bias is added before the scales, and a floating-point one after them."""
    early, late = (bias, None) if bias is not None and bias.dtype == torch.int32 else (None, bias)
    scaled = times(integer_product(x, weight, early).float(), scale)
    return plus(times(scaled, None if row_scale is None else row_scale[..., None]), late)


def widen_weight(weight: Tensor, scale: Tensor, offset: Tensor | None, group_size: int = 0) -> Tensor:
    """An int8 weight in fp32. With `group_size`, that many rows share each row of `scale` and `offset`."""
    k, n = weight.shape
    require(
        offset is None or offset.shape == scale.shape, "the weight's scale and offset must have one shape"
    )
    if group_size == 0:
        require(
            scale.shape in ((1,), (1, 1), (n,), (1, n)),
            "the weight's scale must hold one value, or one for each column",
        )
        return times(plus(weight.float(), offset), scale)
    require(
        32 <= group_size < k and group_size % 32 == 0,
        "antiquant_group_size must be a multiple of 32, and under K",
    )
    require(scale.shape == (-(-k // group_size), n), "the weight's scale must have a row for each group")
    group = torch.arange(k, device=weight.device) // group_size
    return times(plus(weight.float(), None if offset is None else offset[group]), scale[group])


def _check_operands(
    x1: Tensor, x2: Tensor, scale: Tensor, row_scale: Tensor | None, bias: Tensor | None
) -> None:
    require_int8(x1=x1, x2=x2)
    require_unpacked(scale)
    require(2 <= x1.dim() <= 6 and 2 <= x2.dim() <= 6, "x1 and x2 must have 2 to 6 dimensions")
    require_inner_match(x1, x2)
    m, n = x1.shape[-2], x2.shape[-1]
    require(max(x1.shape[-1], n) <= _LONGEST_ROW, f"the last dimensions must be at most {_LONGEST_ROW}")
    require(scale.shape in ((1,), (n,)), f"the weight's scale must have shape [1] or [{n}]")
    require(row_scale is None or row_scale.shape == (m,), f"the tokens' scale must have shape [{m}]")
    if bias is not None:
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        batched = len(batch) == 1 and bias.shape == (*batch, 1, n)
        require(
            bias.shape == (n,) or batched, f"bias must have shape [{n}], or [batch, 1, {n}] for a 3-D result"
        )


@stand_in(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, "
    "Tensor? y_scale=None) -> Tensor"
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
    **other_formats: Any,
) -> Tensor:
    leave_out(**other_formats)
    _check_operands(x1, x2, scale, pertoken_scale, bias)
    dtype = dtype_of(output_dtype, (torch.int8, torch.int32, *FLOATS))
    if dtype == torch.float32:
        not_imitated("float32 results, which A2 and A3 lack")
    require_dtype((torch.float32,), pertoken_scale=pertoken_scale, offset=offset)
    require(offset is None or dtype == torch.int8, "offset needs an int8 result")
    require(
        pertoken_scale is None or dtype in HALVES, "pertoken_scale needs output_dtype float16 or bfloat16"
    )
    scale_fits = scale.dtype == torch.float32 or (
        scale.dtype == torch.bfloat16 and dtype in (torch.bfloat16, torch.int32)
    )
    require(scale_fits, f"a {scale.dtype} scale cannot give a {dtype} result")
    if bias is not None and bias.dtype != torch.int32:
        scaled_in_float = dtype == torch.bfloat16 or pertoken_scale is not None
        require(
            scaled_in_float and bias.dtype in (dtype, torch.float32),
            f"a {bias.dtype} bias cannot give a {dtype} result here",
        )

    if dtype == torch.int32:
        # These are the raw sums: the scale is required, and is not applied.
        return integer_product(x1, x2, bias).to(dtype)
    y = scaled_product(x1, x2, scale, pertoken_scale, bias)
    return saturate(plus(y, offset), dtype) if dtype == torch.int8 else y.to(dtype)


@stand_in(
    "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, Tensor? bias=None, "
    "str? approximate='gelu_erf') -> Tensor"
)
def npu_quant_matmul_gelu(
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor,
    x2_scale: Tensor,
    *,
    bias: Tensor | None,
    approximate: str | None,
) -> Tensor:
    _check_operands(x1, x2, x2_scale, x1_scale, bias)
    require_dtype((torch.float32,), x1_scale=x1_scale)
    require_dtype((torch.float32, torch.bfloat16), x2_scale=x2_scale)
    require_dtype((torch.int32, *FLOATS), bias=bias)
    require(approximate in (None, "gelu_erf", "gelu_tanh"), "approximate must be 'gelu_erf' or 'gelu_tanh'")
    y = scaled_product(x1, x2, x2_scale, x1_scale, bias)
    y = gelu(y, approximate="tanh" if approximate == "gelu_tanh" else "none")
    any_bfloat = x2_scale.dtype == torch.bfloat16 or (bias is not None and bias.dtype == torch.bfloat16)
    return y.to(torch.bfloat16 if any_bfloat else torch.float16)


@stand_in(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
    "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, "
    "int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) -> Tensor"
)
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    leave_out(weight_dtype=weight_dtype)
    require_int8(weight=weight)
    require_unpacked(antiquant_scale)
    require_unpacked(quant_scale)
    require_dtype(HALVES, x=x)
    require_dtype((x.dtype,), antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    require_dtype((torch.float32,), quant_scale=quant_scale, quant_offset=quant_offset)
    require_dtype((torch.float16 if x.dtype == torch.float16 else torch.float32,), bias=bias)
    require(x.dim() == weight.dim() == 2, "x and weight must have 2 dimensions")
    require_inner_match(x, weight)
    require(max(weight.shape) <= _LONGEST_ROW, f"K and N must be at most {_LONGEST_ROW}")
    require(bias is None or bias.shape in (weight.shape[1:], (1, weight.shape[1])), "bias must be one row")
    require(quant_scale is not None or quant_offset is None, "quant_offset needs quant_scale")
    # It trades accuracy for speed, and leaves the formula alone.
    require(inner_precise in (0, 1), "inner_precise must be 0 or 1")
    y = plus(x.float() @ widen_weight(weight, antiquant_scale, antiquant_offset, antiquant_group_size), bias)
    if quant_scale is None:
        return y.to(x.dtype)
    return saturate(plus(times(y, quant_scale), quant_offset), torch.int8)
