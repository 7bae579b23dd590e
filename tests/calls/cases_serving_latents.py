"""The steps before multi-head latent attention, as DeepSeek is served."""

from functools import partial

from cases_serving_caches import (
    by_index_copy,
    by_indexing,
    by_scatter_nd,
    cache_of,
    llama_norm,
    rms_norm,
    some_slots,
)
from cases_serving_rope import TOKENS, evens_first, in_pairs, rotary_mul, rotate_half
from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch, weight


def swapped_then(rope):
    return lambda x, cos, sin: rope(evens_first(x), cos, sin)


def interleave_rope(x, cos, sin):
    return npu().npu_interleave_rope(x[:, :, None], cos[:, None], sin[:, None])[:, :, 0]


class LatentBranches:
    """What follows the projection to the latent, as in vLLM's MLA layers."""

    def __init__(
        self, rope, norm=rms_norm, write=by_index_copy, widths=(512, 64), table=64, dtype=HALF, eps=1e-3
    ):
        self.rope, self.norm, self.write, self.widths, self.eps = rope, norm, write, widths, eps
        self.gamma, self.slots = weight(widths[0], dtype=dtype), some_slots()
        self.tables = [constant(TOKENS, 1, table, dtype=dtype) for _ in range(2)]
        self.caches = [cache_of(1, width, dtype=dtype) for width in widths]

    def __call__(self, latent, turning):
        latent, turning = self.norm(latent, self.gamma, self.eps), self.rope(turning[:, None], *self.tables)
        for cache, rows in zip(self.caches, (latent, turning), strict=True):
            self.write(cache, self.slots, rows)
        return latent


@case(
    "npu_kv_rmsnorm_rope_cache",
    "norm+RoPE+cache",
    says='cache_mode="PA"',
    each={
        "": {},
        "npu_interleave_rope": {"rope": interleave_rope, "write": by_scatter_nd},
        "written out": {"rope": swapped_then(rotate_half), "norm": llama_norm, "write": by_indexing},
        "in pairs": {
            "rope": partial(in_pairs, reads="neighbours", writes="halves"),
            "table": 32,
            "needs_recording": True,
        },
        "after the query's columns": {"before": 96},
        "the latent is read again": {"keeps_latent": True, "says": "is_output_kv=True"},
        "in fp16": {"dtype": torch.float16},
    },
)
def latent_caches(rope=None, before=0, keeps_latent=False, order=1, **options):
    branches = LatentBranches(rope or swapped_then(rotary_mul), **options)
    dtype = branches.gamma.dtype
    x, packed = (
        tensor(TOKENS, 32, dtype=dtype),
        weight(before + sum(branches.widths), 32, dtype=dtype, size=0.005),
    )

    def step():
        parts = F.linear(x, packed)[:, before:].split(branches.widths[::order], dim=-1)
        latent = branches(*parts[::order])
        return *branches.caches, *([latent.exp()] if keeps_latent else [])

    return step


@near_miss(
    "npu_kv_rmsnorm_rope_cache",
    each={
        "halves": {"rope": rotary_mul, "pattern": "pairs the two halves"},
        "neighbours in place": {
            "rope": partial(rotary_mul, mode="interleave"),
            "pattern": "leaves them in place",
        },
        "a narrower latent": {"widths": (256, 64), "pattern": "not 512 wide"},
        "the latent last": {"order": -1, "pattern": "do not follow"},
        "in fp32": {"dtype": WIDE, "pattern": "not fp16 or bf16"},
    },
)
def other_latent_caches(**options):
    return latent_caches(**options)


@case(
    "npu_mla_prolog_v3",
    "MLA prologue",
    says="cache_index=slots",
    each={
        "": {},
        "one packed projection": {"is_packed": True},
        "npu_interleave_rope": {"rope": interleave_rope},
    },
)
def latent_decode(rope=None, is_packed=False, hidden=1024, heads=2, dtype=HALF, has_bias=False, keeps=False):
    """As in the decode step of vLLM's MLA, which multiplies each query into the latent space."""
    branches, rank = LatentBranches(rope or swapped_then(rotary_mul), dtype=dtype, eps=0.1), 1536
    x, q_gamma = tensor(TOKENS, hidden, dtype=dtype), weight(rank, dtype=dtype)
    q_down, kv_down = (weight(rows, hidden, dtype=dtype, size=0.02) for rows in (rank, 576))
    q_up, w_uk = (
        weight(heads * 192, rank, dtype=dtype, size=0.03),
        weight(heads, 128, 512, dtype=dtype, size=0.1),
    )
    packed, bias = torch.cat((q_down, kv_down)), weight(heads * 192, dtype=dtype) if has_bias else None

    def step():
        hidden = x.tanh()
        if is_packed:
            q, kv = F.linear(hidden, packed).split([rank, 576], dim=-1)
        else:
            q, kv = F.linear(hidden, q_down), F.linear(hidden, kv_down)
        normed = rms_norm(q, q_gamma, 0.3)
        q_nope, q_pe = F.linear(normed, q_up, bias).view(TOKENS, heads, 192).split([128, 64], dim=-1)
        q_latent = torch.bmm(q_nope.transpose(0, 1), w_uk)
        q_pe = branches.rope(q_pe, *branches.tables)
        branches(*kv.split([512, 64], dim=-1))
        return q_latent, q_pe, *branches.caches, *([normed.exp()] if keeps else [])

    return step


@near_miss(
    "npu_mla_prolog_v3",
    each={
        "another hidden size": {"hidden": 768, "pattern": "the hidden size must be"},
        "three heads": {"heads": 3, "pattern": "a power of two"},
        "in fp16": {"dtype": torch.float16, "pattern": "not bf16"},
        "a bias": {"has_bias": True, "pattern": "has a bias"},
        "halves": {"rope": rotary_mul, "pattern": "pairs the two halves"},
        "an indexer reads the normed query": {"keeps": True, "pattern": "does not return"},
    },
)
def another_latent_decode(**options):
    return latent_decode(**options)
