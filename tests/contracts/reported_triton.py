"""Made-up Triton kernels, each right or with a fault that a public bug report describes.

Run with TRITON_INTERPRET=1, this prints what the check says of each, as JSON.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from pytest_fusionscope.contracts import assert_close

from reported_kernels import Pair, normal


@triton.jit
def _layer_norm(x, weight, bias, out, width, BLOCK: tl.constexpr, MASKS: tl.constexpr):
    start, columns = tl.program_id(0) * width, tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(x + start + columns, mask=inside, other=0.0).to(tl.float32)
    centred = row - tl.sum(row, axis=0) / width
    if MASKS:
        centred = tl.where(inside, centred, 0.0)
    unit = centred / tl.sqrt(tl.sum(centred * centred, axis=0) / width + 1e-5)
    result = unit * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(out + start + columns, result, mask=inside)


def layer_norm(x, weight, bias, masks=True):
    x, weight, bias = (each.contiguous() for each in (x, weight, bias))
    out, width = torch.empty_like(x), x.shape[-1]
    _layer_norm[(len(x),)](x, weight, bias, out, width, triton.next_power_of_2(width), masks)
    return out


@triton.jit
def _rms_norm(x, weight, out, row_step, step, second_step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    x += tl.program_id(0) * row_step
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        part = tl.load(x + columns * step, mask=columns < WIDTH, other=0.0).to(tl.float32)
        squares += part * part
    factor = 1 / tl.sqrt(tl.sum(squares, axis=0) / WIDTH + 1e-6)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        part = tl.load(x + columns * second_step, mask=columns < WIDTH).to(tl.float32)
        result = part * factor * tl.load(weight + columns, mask=columns < WIDTH)
        tl.store(out + tl.program_id(0) * WIDTH + columns, result, mask=columns < WIDTH)


def rms_norm(x, weight, strides_twice=True):
    out = torch.empty(x.shape, dtype=x.dtype)
    second_step = x.stride(1) if strides_twice else 1
    _rms_norm[(len(x),)](x, weight.contiguous(), out, *x.stride(), second_step, x.shape[1], 4096)
    return out


@triton.jit
def _logsumexp(x, out, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.load(x + tl.program_id(0) * width + columns, mask=columns < width, other=-float("inf"))
    part = part.to(tl.float32)
    peak = tl.max(part, axis=0)
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + place, peak + tl.log(tl.sum(tl.exp(part - peak), axis=0)))


def logsumexp(x, every_block=True):
    x, width = x.contiguous(), x.shape[1]
    block = min(triton.next_power_of_2(width), 32768)
    parts = torch.empty(len(x), triton.cdiv(width, block) if every_block else 1)
    _logsumexp[tuple(parts.shape)](x, parts, width, block)
    return parts.logsumexp(-1)


@triton.jit
def _rope(x, cos, sin, out, token_step, head_step, half, BLOCK: tl.constexpr):
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    inside = columns < half
    x += token * token_step + head * head_step + columns
    first, second = tl.load(x, mask=inside).to(tl.float32), tl.load(x + half, mask=inside).to(tl.float32)
    # The tables' two halves are the same, so only the first is read.
    c = tl.load(cos + token * 2 * half + columns, mask=inside)
    s = tl.load(sin + token * 2 * half + columns, mask=inside)
    out += (token * tl.num_programs(1) + head) * 2 * half + columns
    tl.store(out, first * c - second * s, mask=inside)
    tl.store(out + half, second * c + first * s, mask=inside)


def rope(x, cos, sin, dense_heads=False):
    if x.stride(2) != 1:
        raise ValueError("a head must be contiguous")
    out, half = torch.empty(x.shape, dtype=x.dtype), x.shape[2] // 2
    steps = x.stride(0), 2 * half if dense_heads else x.stride(1)
    _rope[x.shape[:2]](x, cos.contiguous(), sin.contiguous(), out, *steps, half, triton.next_power_of_2(half))
    return out


def plain_rope(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]


half = partial(normal, dtype=torch.float16)
ANGLES = (torch.arange(4.0)[:, None] * 1e4 ** -(torch.arange(32) / 32)).repeat(1, 2)
PAIRS = {
    # triton-lang/triton#9838
    "padding in the variance": Pair(
        layer_norm,
        partial(layer_norm, masks=False),
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        half((8, 1024), (1024,), (1024,)),
        "suggests the tail",
    ),
    # ModelTC/LightLLM#1467
    "stride in one pass": Pair(
        rms_norm,
        partial(rms_norm, strides_twice=False),
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        normal((4, 512), (512,), dtype=torch.float32),
        "input 0 is transposed",
    ),
    # The limit of one block that triton-lang/triton#3124 asks about, without its guard.
    "one block": Pair(
        logsumexp,
        partial(logsumexp, every_block=False),
        lambda x: x.float().logsumexp(-1),
        half((4, 2048)),
        "longer than a block",
    ),
    # vllm-project/vllm#17091
    "sliced heads": Pair(
        rope,
        partial(rope, dense_heads=True),
        plain_rope,
        [*half((4, 2, 64)), ANGLES.cos().half(), ANGLES.sin().half()],
        "input 0 is a slice of wider rows",
    ),
}


def said_of(kernel, pair):
    try:
        report = assert_close(kernel, pair.reference, inputs=pair.inputs)
    except AssertionError as error:
        return str(error)
    # A kernel that the interpreter cannot run would refuse everything, and pass.
    return "\n".join(each for each in report.refused.values() if "must be contiguous" not in each)


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = {
        name: [said_of(each.right, each), said_of(each.wrong, each), each.says]
        for name, each in PAIRS.items()
    }
    print(json.dumps(found))
