"""GELUs and gated units."""

import math

from torch.nn import functional as F

from calling import HALF, WIDE, case, near_miss, tensor, torch, weight

X = (2, 24, 64)
GELUS = {
    "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "tanh": lambda x: (
        0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    ),
    "factored": lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "doubled": lambda x: x * (1.0 + torch.erf(x / math.sqrt(2.0))),
}


@case(
    "npu_gelu",
    "GELU",
    each={name: {"code": code} for name, code in GELUS.items()}
    | {
        "training": {"code": GELUS["tanh"], "trains": True},
        "on an A3": {"code": GELUS["erf"], "offered": "gelu", "chip": "A3"},
        "training on an A3": {"code": GELUS["tanh"], "offered": "gelu", "chip": "A3", "trains": True},
        "quick": {"code": lambda x: x * torch.sigmoid(1.702 * x), "offered": "npu_fast_gelu", "trains": True},
    },
)
def gelu(code):
    x = tensor(*X)
    return lambda: code(x)


def by_exp(x):
    return x / (1 + torch.exp(-x))


def halves(y, dim=-1):
    return y.chunk(2, dim)


SPLITS = {
    "gate first": halves,
    "gate second": lambda y: halves(y)[::-1],
    "of the sequence": lambda y: halves(y, 1),
    "for each head": lambda y: halves(y.unflatten(-1, (2, -1))),
    "every other": lambda y: (y[..., 0::2], y[..., 1::2]),
}


@case(
    "npu_swiglu",
    "SwiGLU",
    each={
        "": {},
        "training": {"trains": True},
        "gate second": {"split": "gate second", "says": "bias.chunk(2)", "unless": "and of its bias"},
        "gate second, training": {"split": "gate second", "trains": True, "unless": "and of its bias"},
        "of the sequence": {"split": "of the sequence", "says": "dim=-2", "unless": "last axis"},
        "for each head": {"split": "for each head"},
        "every other": {"split": "every other", "unless": "first half"},
    },
)
def packed_unit(split="gate first", activation=F.silu, width=128, dtype=WIDE):
    x, w, b = tensor(*X, dtype=dtype), weight(width, 64, size=0.2, dtype=dtype), weight(width, dtype=dtype)

    def step():
        gate, up = SPLITS[split](F.linear(x, w, b))
        return activation(gate) * up

    return step


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@case(
    "npu_geglu",
    "GeGLU",
    each={
        "": {"width": 2048},
        "gate second": {"split": "gate second", "width": 2048, "says": "activate_left=False"},
        "tanh": {"activation": tanh_gelu, "trains": True},
        "narrow": {"offered": "npu_gelu_mul"},
        "narrow, tanh": {"offered": "npu_gelu_mul", "activation": tanh_gelu},
    },
)
def packed_geglu(activation=F.gelu, **options):
    return packed_unit(activation=activation, **options)


@case(
    "npu_swiglu",
    "SwiGLU",
    each={
        "": {"says": "packed_weight"},
        "in bf16": {"dtype": HALF},
        "training": {"trains": True},
        "with biases": {"biases": (True, True), "unless": "biases"},
        "with one bias": {"biases": (False, True), "unless": "biases"},
        "by exp": {"activation": by_exp},
        "GeGLU written out": {"activation": GELUS["erf"], "offered": "npu_geglu", "pattern": "GeGLU"},
        "GeGLU": {"activation": tanh_gelu, "offered": "npu_geglu", "pattern": "GeGLU"},
    },
)
def two_projections(biases=(False, False), activation=F.silu, dtype=WIDE):
    x = tensor(*X, dtype=dtype)
    gate, up = ((weight(96, 64, size=0.2, dtype=dtype), weight(96) if each else None) for each in biases)
    return lambda: activation(F.linear(x, *gate)) * F.linear(x, *up)


@case("npu_swiglu", "SwiGLU", says="torch.cat([gate, up]", unless="two projections of one input")
def projections_of_two_inputs():
    x, other, w = tensor(*X), tensor(*X), weight(96, 64, size=0.2)
    return lambda: F.silu(F.linear(x, w)) * F.linear(other, w)


@near_miss("npu_swiglu", "is not 1")
def another_constant_under_the_exp():
    gate, up = tensor(*X), tensor(*X)
    return lambda: gate / (2 + torch.exp(-gate)) * up


def clipped(gate, up, low=-1.5):
    gate, up = gate.clamp(max=1.5), up.clamp(min=low, max=1.5)
    return (up + 0.5) * (gate * torch.sigmoid(gate * 1.3))


@case(
    "npu_clipped_swiglu",
    "clipped SwiGLU",
    each={name: {"split": name} for name in ("gate first", "every other")}
    | {"gate second": {"split": "gate second", "unless": "first half"}},
)
def clipped_swiglu(split):
    gate_up = tensor(48, 128)
    return lambda: clipped(*SPLITS[split](gate_up))


@near_miss("npu_clipped_swiglu", "one limit")
def clipped_at_two_limits():
    gate_up = tensor(48, 128)
    return lambda: clipped(*halves(gate_up), low=-1.0)


@case("npu_swiglu", "SwiGLU", says="torch.cat([gate, up]", unless="first half")
def a_projection_that_is_read_again():
    x, w = tensor(*X), weight(128, 64, size=0.2)

    def step():
        up, gate = halves(both := F.linear(x, w))
        return F.silu(gate) * up, both

    return step


@case("npu_swiglu", "SwiGLU", says="torch.cat([gate, up]", unless="two projections")
def products_with_inputs_of_the_step():
    x, image, text = tensor(*X), tensor(96, 64, size=0.2), tensor(96, 64, size=0.2)
    return lambda: F.silu(x @ image.T) * (x @ text.T)
