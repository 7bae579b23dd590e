"""Activations whose results are quantised."""

from cases_quantised import (
    DYNAMIC,
    FP8,
    MX,
    STATIC,
    TO_FP8,
    WIDTH,
    dynamic,
    for_each_expert,
    mx,
    using,
)
from torch.nn import functional as F

from calling import HALF, case, constant, near_miss, npu, tensor, torch


def by_halves(y, gate=0):
    halves = y.chunk(2, -1)
    return F.silu(halves[gate]) * halves[1 - gate]


UNITS = {
    "kernel": lambda y: npu().npu_swiglu(y),
    "of the sequence": lambda y: npu().npu_swiglu(y, 1),
    "written out": by_halves,
    "gate second": lambda y: by_halves(y, gate=1),
    "every other": lambda y: F.silu(y[..., ::2]) * y[..., 1::2],
}


def swiglu(quantiser, unit="kernel", dtype=HALF, width=WIDTH):
    x, quantise = tensor(2, 24, 2 * width, dtype=dtype), quantiser(dtype)
    return lambda: quantise(UNITS[unit](x.sin()))


@case(
    "npu_swiglu_quant",
    "activation+quantise",
    each=STATIC
    | DYNAMIC
    | {unit: using(dynamic) | {"unit": unit} for unit in ("written out", "gate second")}
    | {"smoothed for each expert": using(for_each_expert)},
)
def swiglu_quant(**options):
    return swiglu(**options)


@case(
    "npu_swiglu_mx_quant",
    "activation+quantise",
    chip="950",
    each=MX | {"gate second": using(mx, dst_type=FP8) | {"unit": "gate second"}},
)
def swiglu_mx(**options):
    return swiglu(**options)


@near_miss(
    "npu_swiglu_quant",
    each={
        "too wide": using(dynamic) | {"width": 4160, "pattern": "8,192"},
        "of the sequence": using(dynamic) | {"unit": "of the sequence", "pattern": "last axis"},
        "to FP8": using(dynamic, dst_type=FP8) | {"chip": "950", "pattern": "not int8"},
        "MX of the sequence": using(mx, dst_type=FP8)
        | {
            "offered": "npu_swiglu_mx_quant",
            "chip": "950",
            "unit": "of the sequence",
            "pattern": "last axis",
        },
    },
)
def swiglu_otherwise(**options):
    return swiglu(**options)


GELUS = {
    "erf": F.gelu,
    "tanh": lambda x: F.gelu(x, approximate="tanh"),
    "npu_gelu": lambda x: npu().npu_gelu(x, approximate="tanh"),
    "written out": lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41421356)),
    "quick": lambda x: x * torch.sigmoid(1.702 * x),
}


@near_miss("npu_gelu_quant", "sigmoid form", each={"quick": using(dynamic) | {"form": "quick"}})
@case(
    "npu_gelu_quant",
    "activation+quantise",
    each=STATIC
    | DYNAMIC
    | {form: using(dynamic) | {"form": form, "says": '"tanh"'} for form in ("tanh", "npu_gelu")}
    | {"written out": using(dynamic) | {"form": "written out", "says": '"none"'}}
    | {"to FP8": using(dynamic, dst_type=FP8) | TO_FP8},
)
def gelu_quant(quantiser, form="erf", dtype=HALF):
    x, quantise = constant(2, 24, WIDTH, dtype=dtype), quantiser(dtype)
    return lambda: quantise(GELUS[form](x))
