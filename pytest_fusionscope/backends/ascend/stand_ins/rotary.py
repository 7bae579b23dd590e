"""Rotary position embeddings. In a layout's name B is the batch, N the heads and S or T the positions."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    Call,
    Gradients,
    derivative,
    pull_back,
    require,
    require_dtype,
    stand_in,
)

# For each mode and each layout of the input, the shapes that npu_rotary_mul's tables may have.
_TABLES: dict[str, dict[str, tuple[str, ...]]] = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",), "TND": ("T1D",)},
}


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    else:
        partners = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return x * cos.float() + partners * sin.float()


def _batches_and_heads(x: Tensor, table: Tensor, mode: str) -> list[tuple[int, int]]:
    """The operator is not told the layout. This gives B and N for each layout that the shapes fit."""
    found = []
    for layout, shapes in _TABLES[mode].items():
        if len(layout) == x.dim():
            sizes = {"1": 1, "B": 1, **dict(zip(layout, x.shape, strict=True))}
            if any(table.shape == tuple(sizes[axis] for axis in shape) for shape in shapes):
                found.append((sizes["B"], sizes["N"]))
    return found


def _check_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    require_dtype(FLOATS, self=x, r1=cos, r2=sin)
    require(mode in _TABLES, f"rotary_mode must be 'half' or 'interleave', not {mode!r}")
    require(x.dim() in (3, 4), f"the input must have 3 or 4 axes, not {x.dim()}")
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "the head size must be even and under 896")
    require(cos.shape == sin.shape, "r1 and r2 must have one shape")
    readings = _batches_and_heads(x, cos, mode)
    require(readings, f"in {mode} mode, tables of {list(cos.shape)} do not fit an input of {list(x.shape)}")
    if mode == "half":
        require(any(max(sizes) < 1000 for sizes in readings), "B and N must each be under 1000")
    else:
        require(any(batch * heads < 1000 for batch, heads in readings), "B x N must be under 1000")


@stand_in(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor"
)
def npu_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    _check_rotary_mul(x, cos, sin, mode)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)  # torch_npu rounds the tables to the input's dtype
    if rotate is None:
        return _rotated(x, cos, sin, mode).to(x.dtype)
    require_dtype(FLOATS, rotate=rotate)
    require(rotate.shape == (x.shape[-1], x.shape[-1]), "rotate must be a square of the head size")
    return (x.float() * cos.float() + x.float() @ rotate.float() * sin.float()).to(x.dtype)


@stand_in(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, ...]:
    _check_rotary_mul(x, cos, sin, mode)
    if cos.requires_grad or sin.requires_grad:
        fits = any(batch * heads <= 1024 for batch, heads in _batches_and_heads(x, cos, mode))
        require(fits, "tables that need a gradient need B x N of at most 1024")
    inputs = [x, cos.to(x.dtype), sin.to(x.dtype)]
    return tuple(pull_back(lambda x, cos, sin: _rotated(x, cos, sin, mode), inputs, grad))


@derivative("npu_rotary_mul", keeps=())
def _rotary_mul_gradients(call: Call, grad: Tensor) -> Gradients:
    require(call["rotate"] is None, "a call with `rotate` has no derivative")
    grads = torch.ops.npu.npu_rotary_mul_backward(
        grad, call["self"], call["r1"], call["r2"], call["rotary_mode"]
    )
    return dict(zip(("self", "r1", "r2"), grads, strict=True))


@stand_in(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND', "
    "str rotary_mode='half') -> (Tensor, Tensor)"
)
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, mode: str
) -> tuple[Tensor, Tensor]:
    """It overwrites query and key, though its schema does not say so."""
    require_dtype(FLOATS, query=query)
    require_dtype((query.dtype,), key=key, cos=cos, sin=sin)
    # BSH is what older releases call BSND.
    require(layout in ("BSND", "BSH", "TND"), f"A2 and A3 take the layouts BSND and TND, not {layout!r}")
    require(mode == "half", f"A2 and A3 take only rotary_mode 'half', not {mode!r}")
    rank = 3 if layout == "TND" else 4
    require(query.dim() == key.dim() == rank, f"query and key must have {rank} axes")
    require(query.numel() > 0 and key.numel() > 0, "query and key must not be empty")
    *tokens, _, size = query.shape
    require(size in (64, 128), f"the head size must be 64 or 128, not {size}")
    require(key.shape == (*tokens, key.shape[-2], size), "query and key may differ only in their heads")
    require(cos.shape == sin.shape == (*tokens, 1, size), f"cos and sin must be {[*tokens, 1, size]}")
    rotated_query, rotated_key = _rotated(query, cos, sin, mode), _rotated(key, cos, sin, mode)
    return query.copy_(rotated_query), key.copy_(rotated_key)


@stand_in("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """It reads interleaved pairs, and gives its result in halves."""
    require_dtype(HALVES, x=x)
    require_dtype((x.dtype,), cos=cos, sin=sin)
    require(x.dim() == 4 and x.shape[-1] == 64, f"x must be [B, N, S, 64], not {list(x.shape)}")
    batch, _, length, size = x.shape
    require(
        cos.shape == sin.shape and cos.shape in ((batch, 1, length, size), (batch, 1, 1, size)),
        f"cos and sin must be {[batch, 1, length, size]} or {[batch, 1, 1, size]}",
    )
    return _rotated(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin, "half").to(x.dtype)
