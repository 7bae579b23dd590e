"""Rotary embeddings that are written out."""

from calling import HALF, WIDE, case, constant, near_miss, tensor, torch

HEADS = (2, 4, 24, 64)
READS = {
    "halves": lambda x: x.chunk(2, dim=-1),
    "neighbours": lambda x: (x[..., 0::2], x[..., 1::2]),
}


def into_every_other(first, second):
    y = first.new_empty(*first.shape[:-1], 2 * first.shape[-1])
    y[..., 0::2], y[..., 1::2] = first, second
    return y


WRITES = {
    "halves": lambda *both: torch.cat(both, dim=-1),
    "neighbours": lambda *both: torch.stack(both, dim=-1).flatten(-2),
    "every other": into_every_other,
}


def rotated(x, cos, sin, pairs="halves", backwards=False):
    first, second = READS[pairs](x)
    return x * cos + WRITES[pairs](*((second, -first) if backwards else (-second, first))) * sin


@case(
    "npu_rotary_mul",
    "RoPE",
    each={
        "": {},
        "training": {"trains": True},
        "in bf16": {"dtype": HALF},
        "neighbours": {"pairs": "neighbours", "says": '"interleave"'},
        "backwards": {"backwards": True, "unless": "pass -sin"},
        "tables of two axes": {"table": (24, 64)},
        "tables for each sample": {"table": (2, 1, 24, 64)},
        "no batch": {"shape": (24, 4, 64), "table": (24, 1, 64)},
    },
)
def rotate_half(shape=HEADS, table=(1, 1, 24, 64), dtype=WIDE, **options):
    x, cos, sin = tensor(*shape, dtype=dtype), constant(*table, dtype=dtype), constant(*table, dtype=dtype)
    return lambda: rotated(x, cos, sin, **options)


@case("npu_rotary_mul", "RoPE")
def rope_in_fp32():
    x, cos, sin = tensor(*HEADS, dtype=HALF), constant(24, 64), constant(24, 64)
    return lambda: rotated(x.float(), cos, sin).to(HALF)


@case("npu_rotary_mul", "RoPE", each={"": {}, "training": {"trains": True}})
def part_of_each_head_of_a_packed_projection():
    qkv, cos, sin = tensor(2, 24, 4, 192), constant(1, 1, 24, 16), constant(1, 1, 24, 16)

    def step():
        q, k, _ = qkv.exp().transpose(1, 2).chunk(3, dim=-1)
        return tuple(torch.cat((rotated(x[..., :16], cos, sin), x[..., 16:]), dim=-1) for x in (q, k))

    return step


@case("npu_rotary_mul", "RoPE", says="groups")
def axial():
    x, cos, sin = tensor(*HEADS), constant(24, 64), constant(24, 64)

    def step():
        first, second = x.unflatten(-1, (2, 32)).chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1).flatten(-2) * sin

    return step


def pairwise(x, cos, sin, reads, writes, order=(0, 1), sign=1):
    first, second = READS[reads](x)[::sign]
    parts = first * cos - second * sin, first * sin + second * cos
    return WRITES[writes](*(parts[at] for at in order))


@case(
    "npu_rotary_mul",
    "RoPE",
    each={f"{reads} to {writes}": {"reads": reads, "writes": writes} for reads in READS for writes in WRITES}
    | {
        "training": {"reads": "neighbours", "writes": "halves", "trains": True, "says": "repeat_interleave"},
        "backwards": {
            "reads": "halves",
            "writes": "halves",
            "order": (1, 0),
            "sign": -1,
            "unless": "pass -sin",
        },
    },
)
def in_pairs(**options):
    x, cos, sin = tensor(*HEADS), constant(24, 32), constant(24, 32)
    return lambda: pairwise(x, cos, sin, **options)


@near_miss("npu_rotary_mul", "no rotation")
def a_reflection():
    x, cos, sin = tensor(*HEADS), constant(24, 32), constant(24, 32)
    return lambda: pairwise(x, cos, sin, "halves", "halves", order=(1, 0))


@near_miss(
    "npu_rotary_mul",
    each={
        "tables for each sample": {"table": (2, 1, 24, 64), "pattern": "tables of this shape"},
        "too many heads": {"shape": (40, 25, 2, 64), "table": (2, 64), "pattern": "under 1,000"},
        "on a 310P": {"chip": "310P", "pattern": "310P"},
    },
)
def interleaved_beyond_its_limits(**options):
    return rotate_half(pairs="neighbours", **options)
