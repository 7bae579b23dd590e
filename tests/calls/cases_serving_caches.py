"""Writes into paged KV caches, alone and with the norms and RoPEs before them."""

from functools import partial

from cases_serving_rope import POSITIONS, TOKENS, angles, rotary_mul
from torch.nn import functional as F

from calling import HALF, case, constant, near_miss, npu, tensor, torch, weight

BLOCKS, BLOCK_SIZE = 3, 16


def cache_of(*row, dtype=HALF, block_size=BLOCK_SIZE):
    """What it holds is small, so that an error in the few new rows shows."""
    return constant(BLOCKS, block_size, *row, dtype=dtype, size=0.05)


def some_slots(block_size=BLOCK_SIZE):
    return torch.randperm(BLOCKS * block_size)[:TOKENS]


def by_index_copy(cache, slots, rows):
    cache.flatten(0, 1).index_copy_(0, slots, rows.view(TOKENS, *cache.shape[2:]))


def by_indexing(cache, slots, rows):
    cache.flatten(0, 1)[slots] = rows.view(TOKENS, *cache.shape[2:])


def by_scatter_nd(cache, slots, rows):
    npu().npu_scatter_nd_update_(cache.flatten(0, 1), slots[:, None], rows.view(TOKENS, *cache.shape[2:]))


def slots_from_blocks(names):
    return {"slots": names["blocks"] * BLOCK_SIZE + names["offsets"]}


def rms_norm(x, gamma, eps):
    return npu().npu_rms_norm(x, gamma, eps)[0]


def llama_norm(x, gamma, eps):
    wide = x.float()
    return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@case(
    "npu_scatter_pa_kv_cache",
    "writes of keys and values",
    says='cache_mode="Norm"',
    each={
        "": {},
        "by indexing": {"write": by_indexing},
        "by npu_scatter_nd_update_": {"write": by_scatter_nd},
        "int32 slots": {"write": by_indexing, "slot_dtype": torch.int32},
        "narrower values": {"value_row": (2, 32)},
        "in one tensor": {"is_stacked": True},
        "flat rows": {"key_row": (128,), "value_row": (128,)},
    },
)
def keys_and_values(
    write=by_index_copy, key_row=(2, 64), value_row=(2, 64), slot_dtype=torch.int64, is_stacked=False
):
    caches = cache_of(*key_row), cache_of(*value_row)
    key_cache, value_cache = torch.stack(caches) if is_stacked else caches
    widths = [each[0, 0].numel() for each in caches]
    kv, slots = tensor(TOKENS, sum(widths), dtype=HALF), some_slots().to(slot_dtype)

    def step():
        key, value = kv.tanh().split(widths, dim=-1)
        write(key_cache, slots, key)
        write(value_cache, slots, value)
        return key_cache, value_cache

    return step


@case(
    "npu_scatter_pa_kv_cache",
    "writes of keys and values",
    variables=slots_from_blocks,
    each={"": {}, "in one index": {"is_joined": True}},
)
def by_block_and_offset(is_joined=False):
    caches, rows = [cache_of(2, 64) for _ in range(2)], [tensor(TOKENS, 2, 64, dtype=HALF) for _ in range(2)]
    slots = some_slots()

    def step():
        blocks, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        both = torch.stack((blocks, offsets), dim=-1)
        for cache, each in zip(caches, rows, strict=True):
            if is_joined:
                npu().npu_scatter_nd_update_(cache, both, each)
            else:
                cache[blocks, offsets] = each
        return tuple(caches)

    return step


@near_miss(
    "npu_scatter_pa_kv_cache",
    each={
        "added": {
            "write": lambda cache, slots, rows: cache.flatten(0, 1).index_put_(
                (slots,), rows.view(TOKENS, 2, 64), accumulate=True
            ),
            "pattern": "adds into",
        },
        "into a copy": {
            "write": lambda cache, slots, rows: cache.flatten(0, 1).index_copy(
                0, slots, rows.view(-1, 2, 64)
            ),
            "pattern": "a copy of the cache",
        },
        "other heads": {"value_row": (4, 32), "pattern": "differ in their heads"},
    },
)
def other_writes(**options):
    return keys_and_values(**options)


@near_miss("npu_scatter_pa_kv_cache", "not paged")
def static_cache():
    """As in transformers' StaticCache."""
    caches, rows = ([tensor(2, 4, length, 64, dtype=HALF) for _ in range(2)] for length in (32, TOKENS))
    positions = torch.arange(TOKENS)
    return lambda: tuple(
        cache.index_copy_(2, positions, each) for cache, each in zip(caches, rows, strict=True)
    )


@near_miss("npu_scatter_pa_kv_cache")
def at_different_slots():
    caches, rows = [cache_of(2, 64) for _ in range(2)], tensor(TOKENS, 2, 64, dtype=HALF)
    slots = some_slots(), some_slots()
    return lambda: tuple(map(by_index_copy, caches, slots, (rows, rows))) and tuple(caches)


def by_mrope(q, k, positions, table, mode="half"):
    return npu().npu_mrope(positions, q.flatten(1), k.flatten(1), table, q.shape[-1], rotary_mode=mode)


def one_by_one(rope):
    return lambda q, k, cos, sin: (rope(q, cos, sin), rope(k, cos, sin))


def in_place(q, k, cos, sin):
    return npu().npu_apply_rotary_pos_emb(q, k, cos, sin, "TND")


@case(
    "npu_qkv_rms_norm_rope_cache",
    "norms+RoPE+cache",
    each={
        "": {},
        "k is read again": {"keeps_k": True, "says": "is_output_qkv=True"},
        "two RoPEs": {"rope": one_by_one(rotary_mul)},
        "one RoPE in place": {"rope": in_place},
        "two scatters": {"write": by_index_copy},
        "two of each": {"rope": one_by_one(rotary_mul), "write": by_indexing},
        "as many heads for k": {"heads": (2, 2, 2)},
        "caches in NZ already": {"is_nz": True},
    },
)
def qwen3_attention(
    rope=by_mrope,
    write=None,
    heads=(4, 2, 2),
    size=128,
    eps=(0.1, 0.1),
    order=(0, 1, 2),
    block_size=BLOCK_SIZE,
    is_nz=False,
    keeps_k=False,
):
    """As in vLLM's Qwen3Attention."""
    x, packed = tensor(TOKENS, 32, dtype=HALF), weight(sum(heads) * size, 32, dtype=HALF, size=0.05)
    q_gamma, k_gamma = weight(size, dtype=HALF), weight(size, dtype=HALF)
    caches = [cache_of(heads[1], size, block_size=block_size) for _ in range(2)]
    caches = [each.view(BLOCKS, -1, block_size, 16) for each in caches] if is_nz else caches
    turns, slots = angles(POSITIONS, size // 2), some_slots(block_size)
    tables = torch.randperm(POSITIONS)[:TOKENS], torch.cat((turns.cos(), turns.sin()), dim=-1).to(HALF)
    if getattr(rope, "func", rope) is not by_mrope:
        tables = [constant(TOKENS, 1, size, dtype=HALF) for _ in range(2)]

    def step():
        parts = F.linear(x, packed).view(TOKENS, -1, size).split(heads, dim=1)
        q, k, v = (parts[at] for at in order)
        q, k = rope(rms_norm(q, q_gamma, eps[0]), rms_norm(k, k_gamma, eps[1]), *tables)
        if write:
            write(caches[0], slots, k)
            write(caches[1], slots, v)
        else:
            mode = "PA_NZ" if is_nz else "Norm"
            npu().npu_scatter_pa_kv_cache(k.view(v.shape), v.contiguous(), *caches, slots, cache_mode=mode)
        return q, *caches, *([k.exp()] if keeps_k else [])

    return step


@near_miss(
    "npu_qkv_rms_norm_rope_cache",
    each={
        "heads of 64": {"size": 64, "pattern": "heads of 128"},
        "two epsilons": {"eps": (0.1, 0.2), "pattern": "one epsilon"},
        "v before k": {"order": (0, 2, 1), "pattern": "not q, then k, then v"},
        "neighbours": {"rope": partial(by_mrope, mode="interleave"), "pattern": "pairs neighbours"},
        "blocks of 8": {"block_size": 8, "pattern": "a multiple of 16"},
    },
)
def another_attention(**options):
    return qwen3_attention(**options)


@near_miss("npu_scatter_pa_kv_cache", "not paged")
def whole_blocks_copied():
    caches, blocks = [cache_of(2, 64) for _ in range(2)], torch.tensor([1, 0])
    sources = [constant(2, BLOCK_SIZE, 2, 64, dtype=HALF) for _ in caches]
    return lambda: tuple(
        cache.index_put_((blocks,), each) for cache, each in zip(caches, sources, strict=True)
    )
