"""Sorting tokens by expert, and bringing the experts' results back.

A choice is one token's use of one expert, numbered token by token. Its place is its row after the sort.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    leave_out,
    plus,
    quantise_rows,
    saturate,
    times,
    unwritten,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    Call,
    Gradients,
    derivative,
    has_values,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)

_MOST_CHOICES = 512
# The values of `quant_mode`.
_UNQUANTISED, _STATIC, _DYNAMIC = -1, 0, 1


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Rows in fp32. A place outside `rows` is that of a dropped choice, and gives zeros."""
    dropped = (places < 0) | (places >= len(rows))
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1], dtype=torch.float32)])
    return padded[places.long().masked_fill(dropped, len(rows))]


@stand_in(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)"
)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    """Returns the sorted rows, and each choice's place: the inverse of the order that sorts them."""
    require_dtype((*FLOATS, torch.int8), tokens=tokens)
    require_dtype((torch.int32, torch.int64), indices=indices)
    require(not padded_mode, "padded_mode is not supported")
    require(
        tokens.dim() == 2 and indices.dim() in (1, 2), "tokens must have 2 dimensions, and indices 1 or 2"
    )
    require(len(indices) == len(tokens), "indices must have a row for each token")
    k = indices.shape[1] if indices.dim() == 2 else 1
    require(k <= _MOST_CHOICES, f"a token may have at most {_MOST_CHOICES} experts")
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // k], order.argsort().int()


@stand_in(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, "
    "SymInt tokens_size_0, ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) -> Tensor"
)
def npu_moe_token_permute_grad_v2(
    grad: Tensor, places: Tensor, tokens: int, dtype: torch.dtype, k: int, padded_mode: bool
) -> Tensor:
    require(not padded_mode, "padded_mode is not supported")
    return _rows_at(grad, places.reshape(tokens, k)).sum(1).to(dtype)


@derivative("npu_moe_token_permute", keeps=(1,))
def _permute_gradient(call: Call, grad: Tensor) -> Gradients:
    tokens, indices = call["tokens"], call["indices"]
    k = indices.shape[1] if indices.dim() == 2 else 1
    return {
        "tokens": torch.ops.npu.npu_moe_token_permute_grad_v2(
            grad, call.results[1], len(tokens), tokens.dtype, k
        )
    }


@stand_in(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor"
)
def npu_moe_token_unpermute(
    rows: Tensor, places: Tensor, probs: Tensor | None, padded_mode: bool, restore_shape: list[int] | None
) -> Tensor:
    """`restore_shape` has a meaning only in the padded mode."""
    require_dtype(FLOATS, permuted_tokens=rows, probs=probs)
    require_dtype((torch.int32,), sorted_indices=places)
    require(not padded_mode, "padded_mode is not supported")
    require(
        rows.dim() == 2 and places.dim() == 1, "permuted_tokens must have 2 dimensions, and sorted_indices 1"
    )
    if probs is None:
        return _rows_at(rows, places).to(rows.dtype)
    require(probs.dim() == 2 and probs.numel() == len(places), "probs must have shape [tokens, k]")
    require(probs.shape[1] <= _MOST_CHOICES, f"a token may have at most {_MOST_CHOICES} experts")
    return times(_rows_at(rows, places.reshape(probs.shape)), probs[..., None]).sum(1).to(rows.dtype)


@stand_in(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
    "SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None) -> (Tensor, Tensor)"
)
def npu_moe_token_unpermute_grad_v2(
    grad: Tensor,
    places: Tensor,
    row_count: int,
    dtype: torch.dtype,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: list[int] | None,
    rows: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    require(not padded_mode, "padded_mode is not supported")
    by_choice, grad_probs = grad.float(), None
    if probs is not None:
        require(rows is not None, "the gradient of probs needs permuted_tokens")
        by_token = by_choice[:, None]
        grad_probs = (by_token * _rows_at(rows, places.reshape(probs.shape))).sum(-1).to(probs.dtype)
        by_choice = times(by_token, probs[..., None]).flatten(0, 1)
    # The extra row takes the dropped choices.
    grad_rows = by_choice.new_zeros(row_count + 1, grad.shape[1])
    grad_rows.index_add_(0, places.masked_fill((places < 0) | (places > row_count), row_count), by_choice)
    return grad_rows[:row_count].to(dtype), grad_probs


@derivative("npu_moe_token_unpermute", keeps=())
def _unpermute_gradient(call: Call, grad: Tensor) -> Gradients:
    rows = call["permuted_tokens"]
    grad_rows, grad_probs = torch.ops.npu.npu_moe_token_unpermute_grad_v2(
        grad, call["sorted_indices"], len(rows), rows.dtype, call["probs"], permuted_tokens=rows
    )
    return {"permuted_tokens": grad_rows, "probs": grad_probs}


@stand_in(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
    "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
    "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1, "
    "int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) -> (Tensor, Tensor, Tensor, "
    "Tensor)"
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
    x_dtype: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`expert_capacity` has a meaning only with `drop_pad_mode=1`."""
    leave_out(x_dtype=x_dtype)
    require(
        drop_pad_mode in (0, 1) and row_idx_type in (0, 1), "drop_pad_mode and row_idx_type must be 0 or 1"
    )
    require(expert_tokens_num_type in (0, 1, 2), "expert_tokens_num_type must be 0, 1 or 2")
    if drop_pad_mode or expert_tokens_num_type == 2:
        not_imitated("drop_pad_mode=1 or expert_tokens_num_type=2")
    require_dtype((*FLOATS, torch.int8), x=x)
    require_dtype((torch.int32,), expert_idx=expert_idx)
    require_dtype((torch.float32,), scale=scale, offset=offset)
    require(
        x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx),
        "x and expert_idx must be matrices with a row for each token",
    )
    require(0 < expert_num <= 10240, "expert_num must be given, and be at most 10240")
    first, stop = active_expert_range or (0, expert_num)
    require(0 <= first < stop <= expert_num, "active_expert_range must lie within expert_num")

    # Choices of experts that this rank does not hold sort last, as one more expert.
    held = stop - first
    choices = expert_idx.flatten().long() - first
    active = (choices >= 0) & (choices < held)
    experts, order = choices.masked_fill(~active, held).sort(stable=True)
    row_idx = order if row_idx_type == 1 else order.argsort().masked_fill(~active, -1)
    counts = experts.new_zeros(held + 1).scatter_add(0, experts, torch.ones_like(experts))[:held]
    if expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    if not expert_tokens_num_flag:
        counts = unwritten(x, counts.shape, torch.int64)

    if active_num > 0:
        experts, order = experts[:active_num], order[:active_num]
    tokens = order // expert_idx.shape[1]
    rows = torch.where((experts < held)[:, None], x[tokens], unwritten(x, (), x.dtype))
    row_scales = unwritten(x, tokens.shape, torch.float32)
    if quant_mode == _UNQUANTISED:
        if scale is not None:
            require(
                scale.shape == x.shape[:1], "without quantising, scale must hold one value for each token"
            )
            row_scales = scale[tokens]
    elif quant_mode == _STATIC:
        require(
            scale is not None and offset is not None and scale.shape == offset.shape == (1,),
            "quant_mode=0 needs scale and offset of shape [1]",
        )
        rows = saturate(plus(times(rows.float(), scale), offset), torch.int8)
    elif quant_mode == _DYNAMIC:
        if scale is not None:
            require(
                scale.shape in ((1, x.shape[1]), (held, x.shape[1])),
                "scale must have one row, or one for each active expert",
            )
            scale = scale[experts.clamp(max=len(scale) - 1)]
        rows, row_scales = quantise_rows(times(rows.float(), scale))
    else:
        not_imitated(f"quant_mode={quant_mode}")
    require(offset is None or quant_mode == _STATIC, "offset needs quant_mode=0")
    return rows, row_idx.int(), counts, row_scales


@stand_in(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias, "
    "Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0, "
    "int? k=1) -> Tensor"
)
def npu_moe_finalize_routing(
    rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    places: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int | None,
    k: int | None,
) -> Tensor:
    """Modes 0 and 1 list every token's first place before any second. Modes 2 and 3 go token by token."""
    mode = drop_pad_mode or 0
    require(mode in (0, 1, 2, 3), "drop_pad_mode must be 0 to 3")
    padded = mode in (1, 3)
    require(
        rows.dim() == (3 if padded else 2),
        "the rows must have 3 dimensions in modes 1 and 3, and otherwise 2",
    )
    require_dtype(FLOATS, expanded_permuted_rows=rows)
    require_dtype((rows.dtype,), skip1=skip1, skip2=skip2, bias=bias, scales=scales)
    require_dtype((torch.int32,), expanded_src_to_dst_row=places, export_for_source_row=experts)
    require(skip1 is not None or skip2 is None, "skip2 needs skip1")
    k = (k or 1) if scales is None else scales.shape[-1]
    tokens = len(places) // k
    require(places.shape == (tokens * k,), "expanded_src_to_dst_row must be a vector of tokens x k places")
    require(scales is None or scales.shape == (tokens, k), "scales must have shape [tokens, k]")
    for skip in (skip1, skip2):
        require(
            skip is None or skip.shape == (tokens, rows.shape[-1]),
            "skip1 and skip2 must have the result's shape",
        )
    rows = rows.flatten(0, -2)
    if has_values(places):
        # -1 is also how npu_moe_init_routing_v2 marks the choice of another rank's expert.
        require(((places >= -1) & (places < len(rows))).all(), "expanded_src_to_dst_row is out of range")

    chosen = _rows_at(rows, places.reshape(k, tokens).T if mode < 2 else places.reshape(tokens, k))
    if bias is not None:
        require(
            experts is not None and experts.shape == (tokens, k),
            "bias needs each choice's expert, as [tokens, k]",
        )
        chosen = plus(chosen, bias[experts])
    mixed = times(chosen, None if scales is None else scales[..., None]).sum(1)
    return plus(plus(mixed, skip1), skip2).to(rows.dtype)
