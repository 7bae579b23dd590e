"""The quantisers, and norms whose results are quantised."""

from calling import HALF, WIDE, case, near_miss, npu, tensor, torch, weight

FP16, FP8 = torch.float16, torch.float8_e4m3fn
WIDTH = 128
# The norms' inputs are so small that epsilon changes their results.
EPS, SMALL = 1e-4, 0.01


def positive(*shape, dtype=WIDE, size=1.0):
    return ((torch.rand(*shape) + 0.5) * size).to(dtype)


def integers(*shape, dtype=torch.int8, limit=127):
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def multiplying(dtype, size=WIDTH, zero_point=True, to=torch.qint8, axis=-1):
    """As vllm-ascend quantises, with the reciprocal of the checkpoint's scale."""
    scale = positive(size, dtype=dtype, size=20)
    offset = integers(size, dtype=dtype, limit=30) if zero_point else None
    return lambda y: npu().npu_quantize(y, scale, offset, to, axis, False)


def dividing(dtype, size=WIDTH, zero_point=True, to=torch.qint8, axis=-1):
    scale = positive(size, size=0.05)
    offset = integers(size, dtype=torch.int32, limit=30) if zero_point else None
    return lambda y: npu().npu_quantize(y, scale, offset, to, axis)


def dynamic(dtype, smooth=False, **options):
    scales = positive(WIDTH, dtype=dtype) if smooth else None
    return lambda y: npu().npu_dynamic_quant(y, smooth_scales=scales, **options)


def for_each_expert(dtype):
    scales, ends = positive(3, WIDTH, dtype=dtype), torch.tensor([10, 30, 48], dtype=torch.int32)
    return lambda y: npu().npu_dynamic_quant(y, smooth_scales=scales, group_index=ends)


def mx(dtype, **options):
    return lambda y: npu().npu_dynamic_mx_quant(y, **options)


def using(quantiser, /, **options):
    """The keywords of a case whose quantiser has these options."""
    return {"quantiser": lambda dtype: quantiser(dtype, **options)}


def results(quantised, *others):
    return (*quantised, *others) if isinstance(quantised, tuple) else (quantised, *others)


def as_llama(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


NORMS = {
    "kernel": lambda x, gain: npu().npu_rms_norm(x, gain, EPS)[0],
    "gemma": lambda x, gain: npu().npu_gemma_rms_norm(x, gain, EPS)[0],
    "written out": as_llama,
}
STATIC = {
    "multiplying": using(multiplying),
    "dividing": using(dividing),
    "multiplying in fp16": using(multiplying) | {"dtype": FP16},
    "dividing in fp16": using(dividing) | {"dtype": FP16},
    "no zero point": using(multiplying, zero_point=False),
    "one scale": using(multiplying, size=1),
    "one scale that divides": using(dividing, size=1, zero_point=False),
}
DYNAMIC = {"": using(dynamic), "smoothed": using(dynamic, smooth=True)}
TO_FP8 = {"chip": "950", "says": "=torch.float8_e4m3fn"}
MX = {
    "FP8": using(mx, dst_type=FP8) | TO_FP8,
    "E5M2, rounding up": using(mx, dst_type=torch.float8_e5m2, scale_alg=1) | {"says": "scale_alg=1"},
    "FP4": using(mx) | {"says": "float4_e2m1fn_x2", "variables": lambda names: {"dst_type": 296}},
}


def add_norm(quantiser, norm="fused", dtype=HALF, then=lambda y: y, also_returns=False):
    x, residual = (tensor(2, 24, WIDTH, dtype=dtype, size=SMALL) for _ in range(2))
    gain, quantise = weight(WIDTH, dtype=dtype), quantiser(dtype)

    def step():
        if norm == "fused":
            y, _, total = npu().npu_add_rms_norm(x, residual, gain, EPS)
        else:
            total = x + residual
            y = NORMS[norm](total, gain)
        if also_returns:
            return results(quantise(y), total, y)
        return results(quantise(total if then is None else then(y)), total)

    return step


@case(
    "npu_add_rms_norm_quant",
    "Add+norm+quantise",
    each=STATIC
    | {name: using(multiplying) | {"norm": name} for name in NORMS}
    | {"to FP8": using(dividing, to=FP8) | TO_FP8},
)
def add_norm_static(**options):
    return add_norm(**options)


@case(
    "npu_add_rms_norm_dynamic_quant",
    "Add+norm+quantise",
    each=DYNAMIC
    | {name: using(dynamic) | {"norm": name} for name in NORMS}
    | {"to FP8": using(dynamic, dst_type=FP8) | TO_FP8},
)
def add_norm_dynamic(**options):
    return add_norm(**options)


@case("npu_add_rms_norm_dynamic_mx_quant", "Add+norm+quantise", chip="950", each=MX)
def add_norm_mx(**options):
    return add_norm(**options)


@near_miss(
    "npu_add_rms_norm_quant",
    each={
        "scales for each token": using(dividing, size=24, axis=1) | {"pattern": "not along the last axis"},
        "to uint8": using(dividing, to=torch.quint8) | {"pattern": "not int8"},
        "in fp32": using(dividing) | {"dtype": WIDE, "pattern": "not fp16 or bf16"},
        "of the sum": using(dividing) | {"then": None, "pattern": "does not read the norm"},
        "read twice": using(dividing) | {"also_returns": True, "pattern": "does not return"},
        "per tensor": using(dynamic, quant_mode="pertensor")
        | {"offered": "npu_add_rms_norm_dynamic_quant", "pattern": "each row"},
        "joined rows": using(dynamic)
        | {"offered": "npu_add_rms_norm_dynamic_quant", "then": lambda y: y.flatten(1), "pattern": "width"},
        "smoothed for each expert": using(for_each_expert)
        | {"offered": "npu_add_rms_norm_dynamic_quant", "pattern": "each group"},
        "longer blocks": using(mx, dst_type=FP8, block_size=64)
        | {"offered": "npu_add_rms_norm_dynamic_mx_quant", "chip": "950", "pattern": "blocks of 32"},
    },
)
def add_norm_otherwise(**options):
    return add_norm(**options)


def lone_norm(quantiser, norm="kernel", dtype=HALF):
    x = tensor(2, 24, WIDTH, dtype=dtype, size=SMALL)
    gain, quantise = weight(WIDTH, dtype=dtype), quantiser(dtype)
    return lambda: quantise(NORMS[norm](x, gain))


@case(
    "npu_rms_norm_quant",
    "norm+quantise",
    each={name: using(multiplying, size=1) | {"norm": name} for name in NORMS}
    | {
        "dividing": using(dividing, size=1) | {"says": "reciprocal"},
        "no zero point": using(dividing, size=1, zero_point=False) | {"dtype": FP16},
        "to FP8": using(multiplying, size=1, to=FP8) | TO_FP8,
    },
)
def norm_static(**options):
    return lone_norm(**options)


@case("npu_rms_norm_dynamic_mx_quant", "norm+quantise", chip="950", each=MX)
def norm_mx(**options):
    return lone_norm(**options)


@near_miss(
    "npu_rms_norm_quant",
    each={
        "scales for each column": using(multiplying) | {"pattern": "not one scalar"},
        "blocks of tokens": using(mx, dst_type=FP8, axis=1)
        | {"offered": "npu_rms_norm_dynamic_mx_quant", "chip": "950", "pattern": "last axis"},
    },
)
def norm_otherwise(**options):
    return lone_norm(**options)
