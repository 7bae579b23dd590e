"""A BatchMatMul between two Transposes, and feed-forward blocks."""

import math
from functools import partial

from torch.nn import functional as F

from calling import HALF, WIDE, case, near_miss, npu, tensor, torch, weight

FP16 = torch.float16
tanh_gelu = partial(F.gelu, approximate="tanh")


@case(
    "npu_transpose_batchmatmul",
    "Transpose+MatMul+Transpose",
    each={
        "": {},
        "in fp32": {"dtype": WIDE},
        "equal sizes": {"sizes": (16, 16, 16, 16), "needs_recording": True},
    },
)
def latent_to_values(sizes=(12, 4, 64, 32), dtype=HALF, last=(0, 1)):
    """As in _v_up_proj of vLLM's MLA."""
    tokens, heads, rank, size = sizes
    x, w_uv = tensor(tokens, heads, rank, dtype=dtype), weight(heads, rank, size, dtype=dtype)
    return lambda: torch.bmm(x.tanh().transpose(0, 1), w_uv).transpose(*last).reshape(tokens, -1)


@near_miss(
    "npu_transpose_batchmatmul",
    each={
        "K of 24": {"sizes": (12, 4, 24, 32), "pattern": "multiples of 16"},
        "N of 24": {"sizes": (12, 4, 64, 24), "pattern": "multiples of 16"},
        "K x B of 65,536": {"sizes": (2, 128, 512, 16), "pattern": "65,536"},
        "other axes of one size": {"sizes": (16, 16, 16, 16), "last": (1, 2), "pattern": "first two axes"},
        "training": {"trains": True, "pattern": "no derivative"},
    },
)
def batch_matmul_beyond_its_limits(**options):
    return latent_to_values(**options)


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def gated(activation, order=1):
    def unit(x):
        gate, up = x.chunk(2, dim=-1)[::order]
        return activation(gate) * up

    return unit


_GATED = {"gates": 2, "dtype": FP16, "says": "inner_precise=1"}


@case(
    "npu_ffn",
    "feed-forward",
    each={
        "relu": {"activation": F.relu},
        "silu": {"activation": F.silu},
        "gelu": {},
        "gelu in fp16": {"dtype": FP16},
        "gelu written out": {"activation": new_gelu, "dtype": FP16},
        "npu_gelu": {"activation": lambda x: npu().npu_gelu(x, approximate="tanh")},
        "quick gelu": {"activation": lambda x: x * torch.sigmoid(1.702 * x), "says": '"fastgelu"'},
        "npu_fast_gelu": {"activation": lambda x: npu().npu_fast_gelu(x), "says": '"fastgelu"'},
        "no biases": {"has_biases": False},
        "npu_swiglu": {"activation": lambda x: npu().npu_swiglu(x), **_GATED},
        "swiglu": {"activation": gated(F.silu), **_GATED},
        "swiglu with the gate last": {"activation": gated(F.silu, -1), **_GATED},
        "geglu": {"activation": gated(tanh_gelu), **_GATED},
        "npu_geglu": {"activation": lambda x: npu().npu_geglu(x)[0], **_GATED},
        "npu_geglu of the left": {"activation": lambda x: npu().npu_geglu(x, -1, 1, True)[0], **_GATED},
    },
)
def feed_forward(activation=tanh_gelu, dtype=HALF, gates=1, has_biases=True):
    x = tensor(2, 12, 64, dtype=dtype)
    up, down = weight(96 * gates, 64, dtype=dtype, size=0.2), weight(64, 96, dtype=dtype, size=0.2)
    biases = [weight(len(each), dtype=dtype) if has_biases else None for each in (up, down)]
    return lambda: F.linear(activation(F.linear(x, up, biases[0])), down, biases[1])


@case(
    "npu_ffn",
    "feed-forward",
    variables=lambda names: {name: names[name].t() for name in ("up_weight", "down_weight")},
)
def feed_forward_as_in_gpt2():
    x, up, down = (weight(*shape, dtype=HALF, size=0.3) for shape in ((24, 64), (64, 96), (96, 64)))
    up_bias, down_bias = weight(96, dtype=HALF), weight(64, dtype=HALF)
    return lambda: torch.addmm(down_bias, tanh_gelu(torch.addmm(up_bias, x, up)), down)


@near_miss(
    "npu_ffn",
    each={
        "the erf form": {"activation": F.gelu, "pattern": "only the tanh form"},
        "the erf form, gated": {
            "activation": gated(F.gelu),
            "gates": 2,
            "dtype": FP16,
            "pattern": "tanh form",
        },
        "npu_gelu": {"activation": lambda x: npu().npu_gelu(x), "pattern": "only the tanh form"},
        "gated in bf16": {"activation": gated(F.silu), "gates": 2, "pattern": "must be fp16"},
        "every other column": {
            "activation": lambda x: F.silu(x[..., ::2]) * x[..., 1::2],
            "gates": 2,
            "dtype": FP16,
            "pattern": "the halves are not",
        },
        "in fp32": {"dtype": WIDE, "pattern": "not fp16 or bf16"},
    },
)
def another_feed_forward(**options):
    return feed_forward(**options)
