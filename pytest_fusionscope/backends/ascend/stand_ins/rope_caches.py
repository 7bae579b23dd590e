"""RoPE fused with the look-up of its tables, or with a norm and a write to the KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.cache_writes import write_strips
from pytest_fusionscope.backends.ascend.stand_ins.norm_quant import normalise
from pytest_fusionscope.backends.ascend.stand_ins.number_formats import plus, saturate
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    require,
    require_dtype,
    stand_in,
)

_MROPE_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return x.float() * cos.float() + torch.cat([-second, first], -1) * sin.float()


@stand_in(
    "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    "int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') -> (Tensor, Tensor)"
)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> tuple[Tensor, Tensor]:
    # The vendor's page spells the second mode "interleaved", which its code refuses.
    require(rotary_mode in (None, "half", "interleave"), "rotary_mode must be 'half' or 'interleave'")
    require(cache_mode in (None, "default", "interleave"), "cache_mode must be 'default' or 'interleave'")
    require_dtype((torch.int32, torch.int64), positions=positions)
    require_dtype(FLOATS, query=query)
    require_dtype((query.dtype,), key=key, cos_sin_cache=cos_sin_cache)
    require(
        query.dim() == key.dim() == cos_sin_cache.dim() == 2,
        "query, key and cos_sin_cache must have 2 dimensions",
    )
    require(len(query) == len(key) == positions.shape[-1], "there must be one position for each token")
    width, multiple = cos_sin_cache.shape[1], 64 // query.element_size()
    require(
        width <= head_size and width % multiple == 0 and head_size % multiple == 0,
        f"head_size and the cache's width must be multiples of {multiple}, the cache no wider",
    )
    require(
        query.shape[1] % head_size == 0 and key.shape[1] % head_size == 0,
        "query and key must hold whole heads",
    )

    # [tokens, cos or sin, pairs], after one more dimension if there are several kinds of position.
    tables = cos_sin_cache[positions].float().unflatten(-1, (2, width // 2))
    if mrope_section and any(mrope_section):
        require(mrope_section in _MROPE_SECTIONS, f"mrope_section must be one of {_MROPE_SECTIONS}")
        require(sum(mrope_section) == width // 2, "mrope_section must add up to half the cache's width")
        require(positions.shape[:-1] == (len(mrope_section),), "positions must have a row for each section")
        tables = _mix_sections(tables, mrope_section, interleave=cache_mode == "interleave")
    else:
        require(
            positions.dim() == 1 and cache_mode != "interleave",
            "several rows of positions, and cache_mode='interleave', need mrope_section",
        )
    cos, sin = tables[:, None].unbind(2)

    def rotate(x: Tensor) -> Tensor:
        heads = x.float().unflatten(1, (-1, head_size))
        rotary, rest = heads[..., :width], heads[..., width:]
        neighbours = rotary_mode == "interleave"
        first, second = (rotary[..., 0::2], rotary[..., 1::2]) if neighbours else rotary.chunk(2, -1)
        turned = torch.stack(
            [first * cos - second * sin, second * cos + first * sin], -1 if neighbours else -2
        )
        return torch.cat([turned.flatten(-2), rest], -1).flatten(1).to(x.dtype)

    return rotate(query), rotate(key)


def _mix_sections(tables: Tensor, sections: list[int], interleave: bool) -> Tensor:
    """Each pair of columns takes its angle from one kind of position: time, height or width."""
    if not interleave:
        return torch.cat([part[kind] for kind, part in enumerate(tables.split(sections, -1))], -1)
    require(len(sections) == 3, "cache_mode='interleave' needs three sections")
    mixed = tables[0].clone()
    for kind in (1, 2):
        columns = slice(kind, 3 * sections[kind], 3)
        mixed[..., columns] = tables[kind][..., columns]
    return mixed


@stand_in(
    "npu_qkv_rms_norm_rope_cache(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, Tensor sin, "
    "Tensor index, Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache, int[4] qkv_size, "
    "int[3] head_nums, *, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? k_offset=None, "
    "Tensor? v_offset=None, float epsilon=1e-6, str cache_mode='PA_NZ', bool is_output_qkv=False) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_qkv_rms_norm_rope_cache(
    qkv: Tensor,
    q_gamma: Tensor,
    k_gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qkv_size: list[int],
    head_nums: list[int],
    *,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_offset: Tensor | None,
    v_offset: Tensor | None,
    epsilon: float,
    cache_mode: str,
    is_output_qkv: bool,
) -> tuple[Tensor | None, ...]:
    require(cache_mode == "PA_NZ", "cache_mode must be 'PA_NZ'")
    require_dtype(HALVES, qkv=qkv)
    require_dtype((qkv.dtype,), q_gamma=q_gamma, k_gamma=k_gamma, cos=cos, sin=sin, q_out=q_out)
    require_dtype((torch.float32,), k_scale=k_scale, v_scale=v_scale, k_offset=k_offset, v_offset=v_offset)
    require_dtype((torch.int64,), index=index)
    require(
        len(qkv_size) == 4 and len(head_nums) == 3,
        "qkv_size must be [B, S, N, D], and head_nums [Nq, Nk, Nv]",
    )
    batch, length, heads, width = qkv_size
    tokens = batch * length
    require(width == 128, "the head size must be 128")
    require(
        sum(head_nums) == heads and head_nums[1] == head_nums[2], "head_nums must add up to N, with Nk = Nv"
    )
    require(qkv.shape == (tokens, heads * width), "qkv must have shape [B x S, N x D]")
    require(cos.shape == sin.shape == (tokens, width), "cos and sin must have shape [B x S, D]")
    require(q_out.shape == (tokens, head_nums[0] * width), "q_out must have shape [B x S, Nq x D]")

    q, k, v = qkv.float().unflatten(1, (heads, width)).split(head_nums, 1)
    q = rotate_halves(normalise(q, q_gamma, epsilon)[0], cos[:, None], sin[:, None])
    k = rotate_halves(normalise(k, k_gamma, epsilon)[0], cos[:, None], sin[:, None])
    for cache, rows, scale, offset in ((k_cache, k, k_scale, k_offset), (v_cache, v, v_scale, v_offset)):
        require_dtype((qkv.dtype if scale is None else torch.int8,), cache=cache)
        require(
            cache.dim() == 4 and cache.shape[2] * cache.element_size() % 32 == 0,
            "a cache must be [blocks, strips, block size, strip width], "
            "its block size a multiple of the strip width",
        )
        require(scale is not None or offset is None, "an offset needs its scale")
        if scale is not None:
            require(scale.shape == rows.shape[1:], "a scale must have shape [heads, D]")
            rows = saturate(plus(rows / scale, offset), torch.int8)
        write_strips(cache, index, rows)
    q_out.copy_(q.flatten(1))
    if not is_output_qkv:
        return None, None, None
    return tuple(part.flatten(1).to(qkv.dtype) for part in (q, k, v))
