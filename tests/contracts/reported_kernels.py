"""Made-up torch kernels, each right or with a fault that a public bug report describes.

The inputs are what a user would first write: round sizes and normal values.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Pair(NamedTuple):
    right: Callable
    wrong: Callable
    reference: Callable
    inputs: list
    # What the wrong kernel's failure says.
    says: str


def normal(*shapes, dtype=torch.bfloat16, grad=False):
    generator = torch.Generator().manual_seed(7)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes]


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault):
        rstd = torch.rsqrt(x.float().square().sum(-1, keepdim=True) / x.shape[-1] + 1e-6)
        ctx.save_for_backward(x, weight, rstd)
        ctx.fault = fault
        return (x.float() * rstd * weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        if ctx.fault == "dense dy":
            dy = dy.as_strided(dy.shape, torch.empty(dy.shape).stride())
        unit, scaled = x.float() * rstd, dy.float() * weight.float()
        dx = (rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))).to(x.dtype)
        dw = (dy.float() * unit).flatten(0, -2).sum(0).to(weight.dtype)
        return dy.copy_(dx) if ctx.fault == "reuses dy" else dx, dw, None


def norm(x, weight, fault=None):
    return Norm.apply(x, weight, fault)


def norm_by_autograd(x, weight):
    length = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    return (x / (length**2 / x.shape[-1] + 1e-6).sqrt()).to(x.dtype) * weight


class TokenLosses(torch.autograd.Function):
    """Makes the gradient in the forward pass, as fused losses do."""

    @staticmethod
    def forward(ctx, logits, labels, per_row):
        kept, safe = labels != -100, labels.clamp(min=0)[:, None]
        total = logits.float().logsumexp(-1, keepdim=True)
        gradient = (logits.float() - total).exp().scatter_add(1, safe, -torch.ones_like(total))
        ctx.gradient, ctx.per_row = (gradient * kept[:, None]).to(logits.dtype), per_row
        return (total - logits.gather(1, safe))[:, 0] * kept

    @staticmethod
    def backward(ctx, incoming):
        factor = incoming[:, None] if ctx.per_row else incoming[0]
        return (ctx.gradient * factor).to(ctx.gradient.dtype), None, None


def attention(q, k, v):
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + k.shape[-2] - q.shape[-2])
    return scores.masked_fill(future, -torch.inf).float().softmax(-1).to(q.dtype) @ v


def blocked_attention(q, k, v, drops_partial_block=False):
    rows, keys = q.shape[-2], k.shape[-2]
    peak = torch.full((*q.shape[:-1], 1), -1e30)
    total, mixed = torch.zeros_like(peak), torch.zeros(*q.shape[:-1], v.shape[-1])
    for start in range(0, keys - keys % 16 if drops_partial_block else keys, 16):
        block = slice(start, start + 16)
        scores = q.float() @ k[..., block, :].float().mT * q.shape[-1] ** -0.5
        future = torch.arange(keys)[block] > torch.arange(rows)[:, None] + keys - rows
        scores = scores.masked_fill(future, -torch.inf)
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        powers, decay = (scores - higher).exp(), (peak - higher).exp()
        total = total * decay + powers.sum(-1, keepdim=True)
        mixed, peak = mixed * decay + powers.to(q.dtype).float() @ v[..., block, :].float(), higher
    return (mixed / total).to(q.dtype)


def quantise(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def quantise_by_reciprocal(x, rounding=torch.round):
    peak = x.abs().amax(-1, keepdim=True).float()
    return rounding(x.float() * (127 / peak)).to(torch.int8), peak * (1 / 127)


def write_cache(key, cache, slots):
    kept = slots >= 0
    cache[slots[kept]] = key[kept]


def write_cache_by_rows(key, cache, slots, dense_pages=False):
    pages = cache.as_strided(cache.shape, torch.empty(cache.shape).stride()) if dense_pages else cache
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            pages[slot].copy_(key[row])


LABELS = torch.tensor([3, 511, -100, 17, 256, 0, -100, 99])
PAIRS = {
    # unslothai/unsloth#10617
    "strided gradient": Pair(
        norm,
        partial(norm, fault="dense dy"),
        llama_norm,
        normal((2, 16, 256), (256,), grad=True),
        "incoming gradients are views",
    ),
    # linkedin/Liger-Kernel#376
    "gradient overwritten": Pair(
        norm_by_autograd,
        partial(norm, fault="reuses dy"),
        llama_norm,
        normal((32, 512), (512,), dtype=torch.float16, grad=True),
        "overwrote the incoming gradient",
    ),
    # linkedin/Liger-Kernel#678
    "loss for each token": Pair(
        lambda logits, labels: TokenLosses.apply(logits, labels, True),
        lambda logits, labels: TokenLosses.apply(logits, labels, False),
        lambda logits, labels: F.cross_entropy(logits.float(), labels, reduction="none"),
        [*normal((8, 512), grad=True), LABELS],
        "gradient of input 0",
    ),
    # 66RING/tiny-flash-attention#12
    "attention's last block": Pair(
        blocked_attention,
        partial(blocked_attention, drops_partial_block=True),
        attention,
        normal(*[(1, 2, 64, 32)] * 3, grad=True),
        "suggests the tail",
    ),
    # vllm-project/vllm#45361
    "int8 rounding": Pair(
        quantise_by_reciprocal,
        partial(quantise_by_reciprocal, rounding=torch.trunc),
        quantise,
        normal((16, 128)),
        "neither a tie nor rounding",
    ),
    # vllm-project/vllm#49716
    "padded cache pages": Pair(
        write_cache_by_rows,
        partial(write_cache_by_rows, dense_pages=True),
        write_cache,
        [*normal((6, 4, 32), (24, 4, 32)), torch.tensor([5, 23, -1, 0, 11, 12])],
        "input 1 is a slice of wider rows",
    ),
}
