"""Writes into a KV cache.

A paged cache is a pool of blocks, and a token's slot counts rows through all of them. In the NZ layout a
block is cut into strips 32 bytes wide, as [blocks, strips, block size, strip width].
"""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import leave_out
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    has_values,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)

_STRIP_BYTES = 32


def write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Write `rows` into a cache of [blocks, block size, ...]. A negative slot is padding, and is skipped."""
    require(
        cache.shape[2:].numel() == rows.shape[1:].numel(),
        f"a row of {list(rows.shape[1:])} does not fit a slot of {list(cache.shape[2:])}; check cache_mode",
    )
    require(slots.shape == rows.shape[:1], "there must be one slot for each token")
    if not has_values(slots) or not has_values(cache):
        return
    blocks, block_size = cache.shape[:2]
    used = slots >= 0
    slots = slots[used].long()
    require((slots < blocks * block_size).all(), "a slot lies outside the cache")
    cache[slots // block_size, slots % block_size] = rows[used].reshape(-1, *cache.shape[2:]).to(cache.dtype)


def write_strips(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """The same, for a cache in the NZ layout."""
    width = _STRIP_BYTES // cache.element_size()
    require(
        cache.dim() == 4 and cache.shape[-1] == width,
        f"a PA_NZ cache must have shape [blocks, row / {width}, block size, {width}]; check cache_mode",
    )
    write_slots(cache.transpose(1, 2), slots, rows)


def as_strips(cache: Tensor) -> Tensor:
    """The NZ view of a cache that is NZ in memory, but is declared as [blocks, block size, 1, row]."""
    return cache.view(len(cache), -1, cache.shape[1], _STRIP_BYTES // cache.element_size())


@stand_in("npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)")
def npu_scatter_nd_update_(target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    require_dtype((*FLOATS, torch.bool, torch.int64, torch.int8), self=target)
    require_dtype((target.dtype,), updates=updates)
    require_dtype((torch.int32, torch.int64), indices=indices)
    require(
        indices.dim() >= 2 and indices.shape[-1] <= target.dim() <= 8,
        "indices must have at least 2 dimensions, the last no longer than self's rank",
    )
    depth = indices.shape[-1]
    shape = indices.shape[:-1] + target.shape[depth:]
    require(updates.shape == shape, f"updates must have shape {list(shape)}")
    if has_values(indices) and has_values(target):
        inside = (indices >= 0) & (indices < indices.new_tensor(target.shape[:depth]))
        require(inside.all(), "an index is out of range")
        target[indices.long().unbind(-1)] = updates
    return target


@stand_in(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, "
    "Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()"
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None,
    **compression: Tensor | None,
) -> None:
    leave_out(**compression)
    if key.dim() == 4:
        not_imitated("compressing a 4-D key")
    require(cache_mode in (None, "Norm", "PA_NZ"), "cache_mode must be 'Norm' or 'PA_NZ'")
    require_dtype((key.dtype,), value=value, key_cache=key_cache, value_cache=value_cache)
    require_dtype((torch.int32, torch.int64), slot_mapping=slot_mapping)
    require(
        key.dim() == value.dim() == 3 and key.shape[:2] == value.shape[:2],
        "key and value must both be [tokens, heads, width]",
    )
    require(key_cache.dim() == value_cache.dim() == 4, "the caches must have 4 dimensions")
    require(
        all(tensor.is_contiguous() for tensor in (key, value, key_cache, value_cache, slot_mapping)),
        "every argument must be contiguous",
    )
    write = write_strips if cache_mode == "PA_NZ" else write_slots
    write(key_cache, slot_mapping, key)
    write(value_cache, slot_mapping, value)
