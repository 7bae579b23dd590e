"""RoPE of queries and keys together, with the look-up of its tables, or with the reordering of a head."""

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch

TOKENS, POSITIONS = 12, 40


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def rotary_mul(x, cos, sin, mode="half"):
    return npu().npu_rotary_mul(x, cos, sin, mode)


def evens_first(x):
    """As in DeepSeek's modeling_deepseek.py."""
    return x.view(*x.shape[:-1], x.shape[-1] // 2, 2).transpose(-1, -2).reshape(x.shape)


def in_pairs(x, cos, sin, reads="halves", writes=None):
    """As in vLLM's apply_rotary_emb_torch."""
    first, second = x.chunk(2, dim=-1) if reads == "halves" else (x[..., ::2], x[..., 1::2])
    parts = first * cos - second * sin, second * cos + first * sin
    return torch.cat(parts, dim=-1) if (writes or reads) == "halves" else torch.stack(parts, -1).flatten(-2)


def angles(*shape):
    return constant(*shape, size=3)


@case(
    "npu_apply_rotary_pos_emb",
    "RoPE of q and k",
    each={
        "": {},
        "heads of 64": {"size": 64},
        "in fp32": {"dtype": WIDE},
        "tables in fp32": {"table_dtype": WIDE},
        "tables for each sample": {"table": (2, TOKENS, 1)},
        "tokens first": {"tokens": (TOKENS, 2), "table": (TOKENS, 1, 1)},
        "no batch": {"tokens": (TOKENS,), "table": (TOKENS, 1)},
        "heads before tokens": {"table": (1, 1, TOKENS), "transposed": True, "says": "transpose(1, 2)"},
        "a decode step": {"tokens": (2, 1), "table": (2, 1, 1), "transposed": True},
        "k first": {"heads": (2, 4)},
        "k is read again": {"keeps_k": True, "says": "k.clone()"},
        "on a 310P": {"dtype": torch.float16, "chip": "310P"},
        "on a 950": {"chip": "950"},
    },
)
def rope_of_q_and_k(
    tokens=(2, TOKENS),
    table=(1, TOKENS, 1),
    heads=(4, 2),
    size=128,
    dtype=HALF,
    table_dtype=None,
    mode="half",
    transposed=False,
    keeps_k=False,
):
    qkv = tensor(*tokens, sum(heads) + 2, size, dtype=dtype)
    cos, sin = (constant(*table, size, dtype=table_dtype or dtype) for _ in range(2))

    def step():
        q, k, v = qkv.tanh().split([*heads, 2], dim=-2)
        if transposed:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        return rotary_mul(q, cos, sin, mode), rotary_mul(k, cos, sin, mode), (k if keeps_k else v).exp()

    return step


@near_miss(
    "npu_apply_rotary_pos_emb",
    each={
        "heads of 96": {"size": 96, "pattern": "not 64 or 128"},
        "neighbours": {"mode": "interleave", "pattern": "pairs neighbours"},
        "training": {"trains": True, "pattern": "the capture trains"},
        "bf16 on a 310P": {"chip": "310P", "pattern": "no bf16"},
        "on a 910A": {"chip": "910A", "pattern": "the chip is 910A"},
        "angles for each head": {"heads": (4, 4), "table": (2, TOKENS, 4), "pattern": "shared by the heads"},
    },
)
def rope_of_q_and_k_beyond_its_limits(**options):
    return rope_of_q_and_k(**options)


@case(
    "npu_interleave_rope",
    "de-interleave+RoPE",
    each={
        "": {},
        "written out": {"rope": rotate_half},
        "cut from each head": {"rope": rotate_half, "nope": 128},
        "tables for each sample": {"table": (2, 1, TOKENS)},
        "tokens before heads": {"shape": (2, TOKENS, 4), "table": (1, TOKENS, 1)},
        "no batch": {"shape": (TOKENS, 4), "table": (TOKENS, 1)},
        "heads and no batch": {"shape": (4, TOKENS), "table": (TOKENS,), "rope": rotate_half},
    },
)
def deepseek_rope(shape=(2, 4, TOKENS), table=(1, 1, TOKENS), size=64, nope=0, dtype=HALF, rope=rotary_mul):
    q = tensor(*shape, nope + size, dtype=dtype)
    cos, sin = constant(*table, size, dtype=dtype), constant(*table, size, dtype=dtype)
    return lambda: rope(evens_first(q.tanh()[..., nope:]), cos, sin)


@near_miss(
    "npu_interleave_rope",
    each={
        "heads of 128": {"size": 128, "pattern": "not 64"},
        "in fp32": {"dtype": WIDE, "pattern": "not fp16 or bf16"},
        "neighbours again": {"rope": lambda *all: rotary_mul(*all, "interleave"), "pattern": "in place"},
        "backwards": {
            "rope": lambda x, cos, sin: x * cos + torch.cat((x[..., 32:], -x[..., :32]), dim=-1) * sin,
            "pattern": "the other way",
        },
    },
)
def deepseek_rope_beyond_its_limits(**options):
    return deepseek_rope(**options)


def whole_tables(mode):
    def rope(x, cos, sin):
        return rotary_mul(x[None], cos[None], sin[None], mode)

    return rope


@case(
    "npu_mrope",
    "table+RoPE of q and k",
    needs_recording=True,
    each={
        "": {},
        "in fp32": {"dtype": WIDE},
        "neighbours": {"rope": lambda *all: in_pairs(*all, "neighbours"), "says": '"interleave"'},
        "by indexing": {"look_up": lambda table, positions: table[positions]},
        "whole tables": {
            "rope": whole_tables("half"),
            "widened": lambda half: half.tile(2),
            "needs_recording": False,
        },
        "whole tables of neighbours": {
            "rope": whole_tables("interleave"),
            "widened": lambda half: half.repeat_interleave(2, dim=-1),
            "needs_recording": False,
        },
    },
)
def rope_from_a_cache(
    rope=in_pairs,
    look_up=lambda table, positions: table.index_select(0, positions),
    widened=lambda half: half,
    size=64,
    dtype=HALF,
    order=1,
    keeps_rows=False,
):
    """As in vLLM's RotaryEmbedding.forward_native."""
    turns = angles(POSITIONS, size // 2)
    table = torch.cat((widened(turns.cos()), widened(turns.sin())), dim=-1).to(dtype)
    q, k = tensor(TOKENS, 4 * size, dtype=dtype), tensor(TOKENS, 2 * size, dtype=dtype)
    positions = torch.randperm(POSITIONS)[:TOKENS]

    def step():
        query, key = q.tanh().view(TOKENS, -1, size), k.tanh().view(TOKENS, -1, size)
        rows = look_up(table, positions)
        cos, sin = rows.unsqueeze(-2).chunk(2, dim=-1)[::order]
        return rope(query, cos, sin), rope(key, cos, sin), *([rows.exp()] if keeps_rows else [])

    return step


@near_miss(
    "npu_mrope",
    each={
        "sin first": {"order": -1, "pattern": "cos and then sin"},
        "heads of 48": {"size": 48, "pattern": "no multiple of 32"},
        "another layer reads the rows": {"keeps_rows": True, "pattern": "does not return"},
        "evens first": {
            "rope": lambda *all: in_pairs(*all, "neighbours", "halves"),
            "pattern": "even columns",
        },
    },
)
def rope_from_another_cache(**options):
    return rope_from_a_cache(**options)
