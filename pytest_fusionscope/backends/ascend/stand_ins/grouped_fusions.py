"""Grouped MatMuls fused with what follows them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.activation_quant import swiglu
from pytest_fusionscope.backends.ascend.stand_ins.grouped_matmul import inner_products
from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    dtype_of,
    leave_out,
    quantise_rows,
    times,
    unwritten,
)
from pytest_fusionscope.backends.ascend.stand_ins.quant_matmuls import (
    require_inner_match,
    require_int8,
    scaled_product,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    has_values,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)
from pytest_fusionscope.backends.ascend.stand_ins.row_groups import COUNTS, group_ends, group_slices


@stand_in(
    "npu_grouped_matmul_add_(Tensor(a!) self, Tensor x, Tensor weight, Tensor group_list, *, "
    "bool transpose_x=True, bool transpose_weight=False, int group_type=2, int? group_list_type=0) "
    "-> Tensor(a!)"
)
def npu_grouped_matmul_add_(
    total: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
    group_list_type: int | None,
) -> Tensor:
    require_dtype((torch.float32,), self=total)
    require_dtype(HALVES, x=x)
    require_dtype((x.dtype,), weight=weight)
    require_dtype((torch.int64,), group_list=group_list)
    require(x.dim() == weight.dim() == 2, "x and weight must have 2 dimensions")
    require(
        transpose_x and not transpose_weight and group_type == 2,
        "only transpose_x=True, transpose_weight=False and group_type=2 are supported",
    )
    if group_list_type:
        not_imitated("group_list_type=1, which the 950 follows and A2 and A3 drop without a word")
    products = inner_products(x.T, weight, group_list, 0)
    require(
        total.shape in (products.shape, products.flatten(0, 1).shape),
        f"self must have shape {list(products.shape)}, or that with its first two dimensions joined",
    )
    return total.add_(products.reshape(total.shape))


@stand_in(
    "npu_grouped_matmul_add(Tensor self, Tensor x, Tensor weight, Tensor group_list, *, "
    "bool transpose_x=True, bool transpose_weight=False, int group_type=2, int? group_list_type=0) -> Tensor"
)
def npu_grouped_matmul_add(
    total: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, **options: Any
) -> Tensor:
    """Despite its name and schema this too adds in place, and then returns a copy."""
    return npu_grouped_matmul_add_(total, x, weight, group_list, **options).clone()


def _dequantised_products(
    x: Tensor, weight: Tensor, scale: Tensor, row_scale: Tensor, group_list: Tensor, list_type: int
) -> tuple[Tensor, Tensor]:
    """Each row times its expert's weight, in fp32, and where each expert's rows end."""
    require_int8(x=x, weight=weight)
    require_dtype((torch.int64,), group_list=group_list)
    if weight.dim() == 5:
        not_imitated("a weight reshaped into NZ blocks; give it as [E, K, N], through npu_format_cast")
    require(x.dim() == 2 and weight.dim() == 3, "x must have 2 dimensions, and the weight 3")
    require_inner_match(x, weight)
    experts, _, n = weight.shape
    require(scale.shape == (experts, n), f"the weight's scale must have shape [{experts}, {n}]")
    require(
        row_scale.shape == x.shape[:1] and row_scale.dtype == torch.float32,
        "the tokens' scale must hold one float32 for each row",
    )
    ends = group_ends(group_list, list_type, len(x))
    require(len(ends) == experts, f"group_list must have an entry for each of {experts} experts")
    y = unwritten(x, (len(x), n), torch.float32)
    if has_values(ends):
        for expert, group in enumerate(group_slices(ends)):
            y[group] = scaled_product(x[group], weight[expert], scale[expert], row_scale[group], None)
    return y, ends


@stand_in(
    "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, "
    "Tensor group_list, *, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, "
    "Tensor? bias=None, int? dequant_mode=0, int? dequant_dtype=6, int? quant_mode=0, int? quant_dtype=1, "
    "int? group_list_type=0, int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)"
)
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    bias: Tensor | None,
    dequant_mode: int | None,
    dequant_dtype: int | None,
    quant_mode: int | None,
    quant_dtype: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
    **other_formats: Any,
) -> tuple[Tensor, Tensor]:
    leave_out(**other_formats)
    if dequant_mode or quant_mode:
        not_imitated("per-group or MX scales")
    if dtype_of(dequant_dtype, (torch.float32, *HALVES)) != torch.float32:
        not_imitated("dequantising to 16 bits")
    require(len(weight) == len(weight_scale) == 1, "weight and weight_scale must each list one tensor")
    require(bias is None, "bias is not supported")
    require_dtype(FLOATS, weight_scale=weight_scale[0])
    require(
        len(weight[0]) <= 1024 and x.shape[-1] < 65536 and weight[0].shape[-1] <= 10240,
        "there may be 1024 experts, with K under 65536 and N up to 10240",
    )
    y, _ = _dequantised_products(x, weight[0], weight_scale[0], x_scale, group_list, group_list_type or 0)
    return quantise_rows(swiglu(y, activate_left=True), dtype_of(quant_dtype, (torch.int8,)))


@stand_in(
    "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None, "
    "Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? shared_input=None, "
    "Tensor? logit=None, Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0, "
    "int? shared_input_offset=0, int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None, "
    "int? x_dtype=None, int? w_dtype=None, int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor"
)
def npu_grouped_matmul_finalize_routing(
    x: Tensor,
    w: Tensor,
    group_list: Tensor,
    *,
    scale: Tensor,
    pertoken_scale: Tensor,
    shared_input: Tensor | None,
    logit: Tensor,
    row_index: Tensor,
    dtype: torch.dtype | None,
    shared_input_weight: float | None,
    shared_input_offset: int | None,
    output_bs: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
    **other_formats: Any,
) -> Tensor:
    require_int8(x=x, w=w)
    leave_out(**other_formats)
    # The schema makes these optional, but every combination that the vendor lists has them.
    needed = (scale, pertoken_scale, logit, row_index)
    require(
        all(tensor is not None for tensor in needed), "scale, pertoken_scale, logit and row_index are needed"
    )
    require(dtype in (None, torch.float32), "dtype must be float32")
    require_dtype((torch.float32,), scale=scale, logit=logit)
    require_dtype((torch.int64, torch.int32), row_index=row_index)
    require_dtype((torch.bfloat16,), shared_input=shared_input)
    require(
        logit.shape == row_index.shape == x.shape[:1], "logit and row_index must hold one value for each row"
    )
    list_type = COUNTS if group_list_type is None else group_list_type
    products, ends = _dequantised_products(x, w, scale, pertoken_scale, group_list, list_type)
    experts, k, n = w.shape
    require(
        k % 16 == 0 and n % 32 == 0 and n >= 256,
        "K must be a multiple of 16, and N a multiple of 32 from 256 up",
    )
    require(experts <= 256 and len(x) <= 131072, "there may be 256 experts and 131072 rows")

    y = products.new_zeros(output_bs or len(x), n)
    if has_values(ends):
        routed = slice(int(ends[-1]))
        y.index_add_(0, row_index[routed], times(products, logit[:, None])[routed])
    if shared_input is not None:
        start, factor = shared_input_offset or 0, 1.0 if shared_input_weight is None else shared_input_weight
        require(start + len(shared_input) <= len(y), "shared_input runs past the result's last row")
        y[start : start + len(shared_input)] += factor * shared_input.float()
    return y
