"""How often the tolerance rule fails a right kernel, and the smallest scaling error that it catches.

python benchmarks/tolerance.py [--seeds 20] [--hazard-seeds 2]
"""

import argparse
import math

import numpy as np
import torch
import torch.nn.functional as F

from pytest_fusionscope.contracts import assert_close

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class _InOrder(torch.autograd.Function):
    """torch's own running sum is made in float64 on a CPU."""

    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return torch.from_numpy(np.add.accumulate(x.detach().contiguous().numpy(), -1)[..., -1:].copy())

    @staticmethod
    def backward(ctx, incoming):
        return incoming.expand(ctx.shape)


def in_lanes(x):
    """32 running sums, as a warp keeps."""
    lanes = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return _InOrder.apply(lanes.mT)[..., 0].sum(-1, keepdim=True)


ORDERS = {"in order": _InOrder.apply, "in lanes": in_lanes}


def in_fp32(function):
    return lambda *inputs: function(*(each.float() for each in inputs)).to(inputs[0].dtype)


def rms_norm(x, weight):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6).to(x.dtype)


def norm_with(total, rounds=False):
    def kernel(x, weight):
        unit = x.float() / (total(x.float() ** 2) / x.shape[-1] + 1e-6).sqrt()
        return ((unit.to(x.dtype) if rounds else unit) * weight).to(x.dtype)

    return kernel


def layer_norm_with(total):
    def kernel(x, weight, bias):
        centred = x - total(x) / x.shape[-1]
        return centred * (total(centred**2) / x.shape[-1] + 1e-5).rsqrt() * weight + bias

    return in_fp32(kernel)


def softmax_with(total):
    def kernel(x):
        powers = torch.exp2((x - x.amax(-1, keepdim=True).detach()) * math.log2(math.e))
        return powers * (1 / total(powers))

    return in_fp32(kernel)


def split_k(a, b, bias):
    return sum(x @ y for x, y in zip(a.chunk(4, 1), b.chunk(4, 0), strict=True)) + bias


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def swiglu(gate, up):
    return F.silu(gate) * up


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def rope(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def dot(a, b):
    return (a * b).sum()


def orders(make):
    return {name: make(total) for name, total in ORDERS.items()}


# Each has its reference, its inputs' shapes, and right kernels.
OPERATORS = {
    "RMSNorm": (
        rms_norm,
        [(8, 1024), (1024,)],
        orders(norm_with) | {"rounds twice": norm_with(in_lanes, True)},
    ),
    "LayerNorm": (
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        [(8, 1024), (1024,), (1024,)],
        orders(layer_norm_with),
    ),
    "softmax": (lambda x: x.softmax(-1), [(8, 1024)], orders(softmax_with)),
    "row sum": (lambda x: x.sum(-1, keepdim=True), [(4, 4096)], orders(in_fp32)),
    "dot": (
        dot,
        [(2048,), (2048,)],
        {"in fp32": in_fp32(dot), "in order": in_fp32(lambda a, b: ORDERS["in order"](a * b)[0])},
    ),
    "MatMul+Add": (
        lambda a, b, bias: torch.addmm(bias, a, b),
        [(16, 256), (256, 24), (24,)],
        {"split K": in_fp32(split_k), "rounds twice": lambda a, b, bias: a @ b + bias},
    ),
    "attention": (
        attention,
        [(1, 2, 32, 16)] * 3,
        {"torch's": F.scaled_dot_product_attention, "in fp32": in_fp32(attention)},
    ),
    "attention, fixed scale": (
        lambda q, k, v: (q @ k.mT * 0.125).softmax(-1) @ v,
        [(1, 2, 32, 64)] * 3,
        {"torch's": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.125)},
    ),
    "SwiGLU": (in_fp32(swiglu), [(8, 512)] * 2, {"rounds twice": swiglu}),
    "GELU": (lambda x: F.gelu(x, approximate="tanh"), [(8, 512)], {"spelled out": in_fp32(tanh_gelu)}),
    "RoPE": (
        in_fp32(rope),
        [(2, 16, 64), (16, 64), (16, 64)],
        {"rounds thrice": lambda x, *tables: rope(x, *tables).to(x.dtype)},
    ),
}


def draw(shapes, dtype, seed, grad=True):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes]


def failure(kernel, reference, inputs, hazards=False):
    try:
        assert_close(kernel, reference, inputs=inputs, hazards=hazards)
    except AssertionError as error:
        return str(error).splitlines()[0]
    return ""


def scaled(function, factor):
    return lambda *inputs: (function(*inputs).double() * factor).to(inputs[0].dtype)


def smallest_caught(reference, inputs):
    low, high = 1e-7, 0.1
    for _ in range(10):
        middle = math.sqrt(low * high)
        caught = failure(scaled(reference, 1 + middle), reference, inputs)
        low, high = (low, middle) if caught else (middle, high)
    return high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="seeds on the given inputs alone")
    parser.add_argument("--hazard-seeds", type=int, default=2, help="further seeds with every hazard")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for dtype in DTYPES:
        runs, alarms, scalings, missed, least = [0, 0], [0, 0], 0, 0, {}
        for name, (reference, shapes, kernels) in OPERATORS.items():
            for seed in range(options.seeds + options.hazard_seeds):
                hazards, inputs = seed >= options.seeds, draw(shapes, dtype, seed)
                for label, kernel in kernels.items():
                    runs[hazards] += 1
                    if said := failure(kernel, reference, inputs, hazards):
                        alarms[hazards] += 1
                        print(f"  false alarm: {name}, {label}, seed {seed}: {said}")
                for kernel in (reference, *kernels.values()):
                    scalings += 1
                    trial = scaled(kernel, 1.1), reference, draw(shapes, dtype, seed, grad=False)
                    if not failure(*trial):
                        missed += not failure(*trial, hazards=True)
                        print(f"  1.1 passed on the given inputs alone: {name}, seed {seed}")
            least[name] = smallest_caught(reference, draw(shapes, dtype, 0, grad=False))
        print(
            f"{dtype}: false alarms {alarms[0]} of {runs[0]} on the given inputs, {alarms[1]} of {runs[1]} "
            f"with hazards; 1.1 passed {missed} of {scalings}\n  smallest scaling caught: "
            + ", ".join(f"{name} {100 * value:.2g}%" for name, value in least.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
