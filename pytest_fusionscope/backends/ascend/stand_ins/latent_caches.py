"""The steps before multi-head latent attention (MLA), which end in a write to its two caches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.cache_writes import as_strips, write_slots, write_strips
from pytest_fusionscope.backends.ascend.stand_ins.norm_quant import normalise
from pytest_fusionscope.backends.ascend.stand_ins.number_formats import leave_out, unwritten
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    HALVES,
    has_values,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)
from pytest_fusionscope.backends.ascend.stand_ins.rope_caches import rotate_halves

# These kernels take only DeepSeek's widths.
_LATENT, _ROTARY = 512, 64
_HIDDEN_WIDTHS = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)


def _rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Neighbours make a pair, but the result keeps the even columns first, and the tables are laid out so."""
    return rotate_halves(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


@stand_in(
    "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, "
    "Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, "
    "Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, "
    "str cache_mode='Norm', bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
    **other_modes: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Writes both caches in place and returns them, though its schema says neither."""
    leave_out(**other_modes)
    if cache_mode in ("PA_BLK_BNSD", "PA_BLK_NZ"):
        not_imitated(f"cache_mode={cache_mode!r}")
    require(cache_mode in ("Norm", "PA", "PA_BNSD", "PA_NZ"), f"unknown cache_mode {cache_mode!r}")
    require_dtype(HALVES, kv=kv)
    require_dtype((kv.dtype,), gamma=gamma, cos=cos, sin=sin, k_cache=k_cache, ckv_cache=ckv_cache)
    require_dtype((torch.int64,), index=index)
    require(
        kv.dim() == 4 and kv.shape[1] == 1 and kv.shape[3] == _LATENT + _ROTARY,
        "kv must have shape [B, 1, S, 576]",
    )
    batch, _, length, _ = kv.shape
    require(
        cos.shape == sin.shape == (batch, 1, length, _ROTARY), "cos and sin must have shape [B, 1, S, 64]"
    )
    require(k_cache.dim() == ckv_cache.dim() == 4, "the caches must have 4 dimensions")
    latent = normalise(kv[..., :_LATENT], gamma, epsilon)[0].to(kv.dtype)
    rotated = _rotate_neighbours(kv[..., _LATENT:], cos, sin).to(kv.dtype)

    for cache, values in ((k_cache, rotated), (ckv_cache, latent)):
        rows = values.flatten(0, 2)
        if cache_mode == "Norm":
            require(
                cache.shape[:2] == (batch, 1) and index.shape == (batch, length),
                "cache_mode='Norm' needs caches of [B, 1, length, width] and an index of [B, S]; "
                "a paged cache needs 'PA'",
            )
            if has_values(index):
                require((index < cache.shape[2]).all(), "an index lies outside the cache")
            # Each sequence is one block.
            starts = torch.arange(batch, device=index.device)[:, None] * cache.shape[2]
            write_slots(cache[:, 0], torch.where(index < 0, index, index + starts).flatten(), rows)
        elif cache_mode == "PA_NZ":
            write_strips(as_strips(cache), index, rows)
        else:
            write_slots(cache, index, rows)
    if is_output_kv and cache_mode != "Norm":
        return k_cache, ckv_cache, rotated, latent
    return k_cache, ckv_cache, unwritten(kv, rotated.shape, kv.dtype), unwritten(kv, latent.shape, kv.dtype)


@stand_in(
    "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
    "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, "
    "Tensor rope_cos, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None, "
    "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, "
    "Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, "
    "Tensor? smooth_scales_cq=None, Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, "
    'float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND", '
    "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, "
    "int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128, "
    "float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None, "
    "int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None) -> (Tensor, "
    "Tensor, Tensor, Tensor, Tensor)"
)
def npu_mla_prolog_v3(
    x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    gamma_cq: Tensor,
    gamma_ckv: Tensor,
    sin: Tensor,
    cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
    cache_mode: str,
    query_norm_flag: bool,
    tile_size: int,
    qc_qr_scale: float,
    kc_scale: float,
    **quantisation: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`tile_size` has a meaning only for a quantised cache."""
    leave_out(**{name: value for name, value in quantisation.items() if isinstance(value, Tensor) or value})
    if cache_mode in ("PA_BLK_BSND", "PA_BLK_NZ"):
        not_imitated(f"cache_mode={cache_mode!r}")
    require_dtype(
        (torch.bfloat16,), token_x=x, rope_sin=sin, rope_cos=cos, kv_cache=kv_cache, kr_cache=kr_cache
    )
    for weight in (weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, gamma_cq, gamma_ckv):
        require_dtype((torch.bfloat16,), weight=weight)
    _check_mla_shapes(x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr)
    require(
        cos.shape == sin.shape == (*x.shape[:-1], _ROTARY),
        "rope_sin and rope_cos must hold 64 values for each token",
    )

    heads, head_size, _ = weight_uk.shape
    compressed = normalise(x.float() @ weight_dq.float(), gamma_cq, rmsnorm_epsilon_cq)[0] * qc_qr_scale
    query = (compressed @ weight_uq_qr.float()).unflatten(-1, (heads, head_size + _ROTARY))
    absorbed = torch.einsum("...nd,ndc->...nc", query[..., :head_size], weight_uk.float())
    query_rope = _rotate_neighbours(query[..., head_size:], cos[..., None, :], sin[..., None, :])
    kv = x.float() @ weight_dkv_kr.float()
    latent = normalise(kv[..., :_LATENT], gamma_ckv, rmsnorm_epsilon_ckv)[0] * kc_scale
    _store_mla(kv_cache, latent, cache_index, cache_mode)
    _store_mla(kr_cache, _rotate_neighbours(kv[..., _LATENT:], cos, sin), cache_index, cache_mode)
    query_norm = compressed.to(x.dtype) if query_norm_flag else x.new_empty(0)
    return absorbed.to(x.dtype), query_rope.to(x.dtype), kv.new_empty(0), query_norm, kv.new_empty(0)


def _check_mla_shapes(x: Tensor, dq: Tensor, uq_qr: Tensor, uk: Tensor, dkv_kr: Tensor) -> None:
    require(x.dim() in (2, 3) and uk.dim() == 3, "token_x must have 2 or 3 dimensions, and weight_uk 3")
    hidden, rank = x.shape[-1], dq.shape[-1]
    heads, head_size, latent = uk.shape
    require(hidden in _HIDDEN_WIDTHS, f"the hidden size must be one of {_HIDDEN_WIDTHS}")
    require(dq.shape == (hidden, rank) and rank in (1536, 2048), "weight_dq must be [hidden, 1536 or 2048]")
    require(
        heads in (1, 2, 4, 8, 16, 32, 64, 128) and head_size in (128, 192) and latent == _LATENT,
        "weight_uk must be [a power of two up to 128, 128 or 192, 512]",
    )
    require(
        uq_qr.shape == (rank, heads * (head_size + _ROTARY)),
        "weight_uq_qr must be [rank, heads x (head size + 64)]",
    )
    require(dkv_kr.shape == (hidden, _LATENT + _ROTARY), "weight_dkv_kr must be [hidden, 576]")


def _store_mla(cache: Tensor, values: Tensor, index: Tensor | None, cache_mode: str) -> None:
    if cache_mode == ("TND" if values.dim() == 2 else "BSND"):
        require(
            cache.shape == values.unsqueeze(-2).shape, f"a {cache_mode} cache must have a row for each token"
        )
        cache.copy_(values.unsqueeze(-2))
        return
    require(cache_mode in ("PA_BSND", "PA_NZ"), f"cache_mode={cache_mode!r} does not fit this token_x")
    require(
        index is not None and index.shape == values.shape[:-1],
        f"cache_mode={cache_mode!r} needs a cache_index for each token",
    )
    require_dtype((torch.int64,), cache_index=index)
    require(
        cache.dim() == 4 and cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024,
        "a paged cache must be [blocks, block size, 1, width], its block size a multiple of 16 up to 1024",
    )
    slots, rows = torch.flatten(index), values.flatten(0, -2)
    if cache_mode == "PA_NZ":
        write_strips(as_strips(cache), slots, rows)
    else:
        write_slots(cache, slots, rows)
