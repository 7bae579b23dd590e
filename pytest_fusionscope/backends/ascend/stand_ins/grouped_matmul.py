"""One launch for the MatMuls of many experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.matmuls import ACTIVATIONS
from pytest_fusionscope.backends.ascend.stand_ins.number_formats import dtype_of, leave_out, plus, unwritten
from pytest_fusionscope.backends.ascend.stand_ins.quant_matmuls import (
    integer_product,
    require_inner_match,
    require_int8,
    require_unpacked,
    scaled_product,
    widen_weight,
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
from pytest_fusionscope.backends.ascend.stand_ins.row_groups import group_ends, group_slices

# The values of `group_type`, which name the axis that the groups divide.
_NO_AXIS, _ROWS, _INNER_AXIS = -1, 0, 2
_ACT_TYPES = {1: "relu", 2: "gelu", 4: "fastgelu", 5: "silu"}

Tensors = list[Tensor] | None


@dataclass
class _Expert:
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None

    def check(self, x: Tensor, dtype: torch.dtype) -> None:
        require(self.weight.dim() == 2, "each expert's weight must have 2 dimensions")
        require(max(x.shape[-1], self.weight.shape[-1]) < 65536, "the last dimensions must be under 65536")
        for table in (self.bias, self.scale):
            require(
                table is None or table.shape == self.weight.shape[1:],
                "bias and scale must hold one row for each expert",
            )
        require(
            (self.antiquant_scale is not None) == (x.dtype in HALVES and self.weight.dtype not in FLOATS),
            "antiquant_scale goes with a 16-bit x and a quantised weight",
        )
        if x.dtype in FLOATS:
            require(
                dtype == x.dtype and self.scale is None,
                "a floating-point x keeps its dtype, and takes no scale",
            )
            require_dtype((torch.float16 if x.dtype == torch.float16 else torch.float32,), bias=self.bias)
            require_dtype(
                (x.dtype,), antiquant_scale=self.antiquant_scale, antiquant_offset=self.antiquant_offset
            )
            if self.antiquant_scale is None:
                require_dtype((x.dtype,), weight=self.weight)
            else:
                require_int8(weight=self.weight)
            return
        require_int8(x=x, weight=self.weight)
        require_unpacked(self.scale)
        require(dtype in (*HALVES, torch.int32), "an int8 x needs output_dtype float16, bfloat16 or int32")
        if dtype == torch.int32:
            require_dtype((torch.int32,), bias=self.bias)
        else:
            require(self.scale is not None, "an int8 x needs scale")
            require_dtype((torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,), scale=self.scale)

    def multiply(
        self, x: Tensor, row_scale: Tensor | None, act_type: int | None, dtype: torch.dtype
    ) -> Tensor:
        self.check(x, dtype)
        require_inner_match(x, self.weight)
        if dtype == torch.int32:
            y = integer_product(x, self.weight, self.bias)
        elif x.dtype == torch.int8:
            y = scaled_product(x, self.weight, self.scale, row_scale, self.bias)
        elif self.antiquant_scale is not None:
            y = plus(
                x.float() @ widen_weight(self.weight, self.antiquant_scale, self.antiquant_offset), self.bias
            )
        else:
            y = plus(x.float() @ self.weight.float(), self.bias)
        return (ACTIVATIONS[_ACT_TYPES[act_type]](y) if act_type else y).to(dtype)


def _experts(weight: list[Tensor], *tables: Tensors) -> list[_Expert]:
    """The experts come as lists with a tensor for each, or stacked in lists of one tensor."""
    stacked = len(weight) == 1 and weight[0].dim() == 3
    count = len(weight[0]) if stacked else len(weight)
    require(count <= (1024 if stacked else 128), "there may be 1024 stacked weights, or a list of 128")
    columns: list[Sequence[Any]] = []
    for table in (weight, *tables):
        if table:
            columns.append(table[0].unbind() if stacked else table)
            require(
                len(columns[-1]) == count, f"a bias or scale must have an entry for each of {count} experts"
            )
        else:
            columns.append([None] * count)
    return [_Expert(*entries) for entries in zip(*columns, strict=True)]


@stand_in(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, "
    "int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, "
    "int? per_token_scale_dtype=None) -> Tensor[]"
)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: Tensors,
    scale: Tensors,
    antiquant_scale: Tensors,
    antiquant_offset: Tensors,
    per_token_scale: Tensors,
    group_list: Tensor | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    act_type: int | None,
    tuning_config: list[int] | None,
    output_dtype: int | None,
    **others: Any,
) -> list[Tensor]:
    """`tuning_config` is a hint for tiling, and changes no value."""
    leave_out(**{name: value or None for name, value in others.items()})
    require(x and weight, "x and weight must not be empty")
    require(group_type in (_NO_AXIS, _ROWS, _INNER_AXIS), "group_type must be -1, 0 or 2")
    require(split_item in (None, 0, 1, 2, 3), "split_item must be 0 to 3")
    require(
        not act_type or (act_type in _ACT_TYPES and per_token_scale),
        "act_type must be 1, 2, 4 or 5, and needs per_token_scale",
    )
    require_dtype((torch.int64,), group_list=group_list)
    if group_list_type == 2:
        not_imitated("group_list_type=2")
    dtype = dtype_of(output_dtype, (x[0].dtype, *FLOATS, torch.int32))
    joined = split_item in (2, 3)
    experts = _experts(weight, bias, scale, antiquant_scale, antiquant_offset)
    row_scales: Sequence[Tensor | None] = per_token_scale or [None] * len(x)
    require(len(row_scales) == len(x), "per_token_scale must be as long as x")
    for rows, row_scale in zip(x, row_scales, strict=True):
        require(
            rows.dim() == 2 or (group_type == _NO_AXIS and 2 < rows.dim() <= 6),
            "x must have 2 dimensions, or up to 6 with group_type=-1",
        )
        if row_scale is not None:
            require_dtype((torch.float32,), per_token_scale=row_scale)
            require(
                rows.dtype not in FLOATS and dtype in HALVES,
                "per_token_scale needs a quantised x and a 16-bit result",
            )
            require(row_scale.shape == rows.shape[:1], "per_token_scale must hold one value for each row")

    if group_type == _NO_AXIS or (group_type == _ROWS and len(x) > 1):
        require(len(x) == len(experts), "x and weight must be equally long")
        require(joined == (group_type == _ROWS), "group_type=0 needs split_item 2 or 3, and -1 needs 0 or 1")
        require(group_type == _ROWS or group_list is None, "group_type=-1 takes no group_list")
        results = [
            expert.multiply(rows, row_scale, act_type, dtype)
            for expert, rows, row_scale in zip(experts, x, row_scales, strict=True)
        ]
        return [torch.cat(results)] if joined else results

    require(group_list is not None, "dividing one x needs group_list")
    if group_type == _INNER_AXIS:
        if not (joined and len(x) == len(experts) == 1) or bias:
            not_imitated("group_type=2 with a bias, or with lists of several tensors")
        require_dtype(FLOATS, x=x[0], weight=weight[0])
        experts[0].check(x[0], dtype)
        return [inner_products(x[0], weight[0], group_list, group_list_type or 0).to(dtype)]

    require(joined, "group_type=0 needs split_item 2 or 3")
    ends = group_ends(group_list, group_list_type or 0, len(x[0]))
    require(len(ends) == len(experts), f"group_list must have an entry for each of {len(experts)} experts")
    y = unwritten(x[0], (len(x[0]), experts[0].weight.shape[-1]), dtype)
    for expert, group in zip(experts, group_slices(ends), strict=True):
        row_scale = per_token_scale[0][group] if per_token_scale else None
        y[group] = expert.multiply(x[0][group], row_scale, act_type, dtype)
        if not has_values(ends):
            break
    return [y]


def inner_products(x: Tensor, weight: Tensor, group_list: Tensor, list_type: int) -> Tensor:
    """One product for each stretch of the inner axis, stacked. These are the experts' weight gradients."""
    require_inner_match(x, weight)
    groups = group_slices(group_ends(group_list, list_type, len(weight)))
    return torch.stack([x[:, group].float() @ weight[group].float() for group in groups])


def _with_listed_groups(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    **options: Any,
) -> Any:
    """The older overload, whose `group_list` is a Python list of running sums. It infers the grouped axis."""
    if options.get("group_list_type") or options.get("act_type") or options.get("per_token_scale"):
        raise RuntimeError(
            "npu_grouped_matmul: group_list_type, act_type and per_token_scale need a tensor as group_list"
        )
    if not group_list:
        raise NotImplementedError(
            "npu_grouped_matmul: the stand-in needs group_type=-1 and no group_list for ungrouped lists"
        )
    ends = torch.tensor(group_list, device=x[0].device)
    results = torch.ops.npu.npu_grouped_matmul.default(
        x, weight, group_list=ends, split_item=2, group_type=_ROWS, **options
    )
    if split_item in (2, 3):
        return results
    return [part.clone() for part in results[0].tensor_split(group_list[:-1])]


_OVERLOADS = torch.library.Library("npu", "FRAGMENT")
_OVERLOADS.define(
    "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, int[]? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) "
    "-> Tensor[]"
)
_OVERLOADS.impl("npu_grouped_matmul.List", _with_listed_groups, "CompositeImplicitAutograd")
