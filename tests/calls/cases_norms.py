"""Norms. Their inputs are small, so that a wrong epsilon shows."""

from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch, weight

X, SMALL, EPS = (2, 24, 64), 0.01, 3e-5


def rms(x, eps=EPS):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


RMS_SPELLINGS = {
    "llama": lambda x, w: w * rms(x.float()).to(x.dtype),
    "gemma": lambda x, w: (rms(x.float()) * (1.0 + w.float())).to(x.dtype),
    "bare": lambda x, w: rms(x),
    "by division": lambda x, w: x / torch.sqrt((x * x).sum(-1, keepdim=True) / 64 + EPS) * w,
    "by length": lambda x, w: F.normalize(x, dim=-1) * 8.0 * w,
    "wide result": lambda x, w: w.float() * rms(x.float()),
    "weight with axes": lambda x, w: rms(x) * w[None, None],
    "kernel": lambda x, w: npu().npu_rms_norm(x, w, EPS)[0],
    "kernel's default": lambda x, w: npu().npu_rms_norm(x, w)[0],
    "gemma's kernel": lambda x, w: npu().npu_gemma_rms_norm(x, w, EPS)[0],
}


@case(
    "npu_rms_norm",
    "RMSNorm",
    each={
        **{name: {"spelling": name} for name in ("llama", "gemma", "bare", "by division", "by length")},
        "weight with axes": {"spelling": "weight with axes"},
        **{f"{name} in bf16": {"spelling": name, "dtype": HALF} for name in ("llama", "gemma")},
        "wide result": {
            "spelling": "wide result",
            "dtype": HALF,
            "variables": lambda names: {"x": names["x"].float()},
        },
        **{f"{name} training": {"spelling": name, "trains": True} for name in ("llama", "gemma", "bare")},
    },
)
def rms_norm(spelling, dtype=WIDE):
    x, w = tensor(*X, dtype=dtype, size=SMALL), weight(64, dtype=dtype)
    return lambda: RMS_SPELLINGS[spelling](x, w)


@case("npu_rms_norm", "RMSNorm", unless="epsilon after the root")
def rms_norm_with_a_late_epsilon():
    x = tensor(*X)
    return lambda: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6)


@near_miss(
    "npu_rms_norm",
    each={
        "2 + weight": {"code": lambda x, w: rms(x) * (2 + w), "pattern": "constants"},
        "another factor": {"code": lambda x, w: F.normalize(x, dim=-1) * 4.0 * w, "pattern": "constants"},
        "read again": {"code": lambda x, w: ((y := rms(x)) * w, y.exp()), "pattern": "does not return"},
    },
)
def not_rms_norm(code):
    x, w = tensor(*X), weight(64)
    return lambda: code(x, w)


@case(
    "npu_add_rms_norm",
    "Add+norm",
    each={
        **{name: {"spelling": name} for name in ("llama", "gemma", "bare", "kernel", "kernel's default")},
        "gemma's kernel": {"spelling": "gemma's kernel"},
        "in bf16": {"spelling": "gemma", "dtype": HALF},
        **{
            f"{name} training": {"spelling": name, "trains": True, "says": "torch.autograd.Function"}
            for name in ("llama", "gemma", "kernel")
        },
    },
)
def add_rms_norm(spelling, dtype=WIDE):
    x, residual = (tensor(*X, dtype=dtype, size=SMALL) for _ in range(2))
    w = weight(64, dtype=dtype)
    return lambda: (total := x + residual, RMS_SPELLINGS[spelling](total, w))


@case("npu_add_rms_norm", "Add+norm", says="x is float32, as the Cast before")
def add_rms_norm_after_a_cast():
    x, residual, w = tensor(*X, dtype=HALF), tensor(*X), weight(64)

    def step():
        wide = x.float()
        return wide.cumsum(0), (total := wide + residual), RMS_SPELLINGS["kernel"](total, w)

    return step


@case("npu_add_rms_norm", "Add+norm", asks="nothing may read the old one")
def add_in_place_and_norm():
    x, w = tensor(*X), weight(64)
    return lambda: (total := x.exp().add_(x), RMS_SPELLINGS["kernel"](total, w))


@case("npu_add_rms_norm_cast", "Add+norm+Cast", each={"apart": {}, "one kernel": {"is_fused": True}})
def add_rms_norm_cast(is_fused=False):
    x, residual = (tensor(*X, dtype=HALF, size=SMALL) for _ in range(2))
    w = weight(64, dtype=HALF)

    def step():
        if is_fused:
            y, _, total = npu().npu_add_rms_norm(x, residual, w, EPS)
        else:
            y = RMS_SPELLINGS["kernel"](total := x + residual, w)
        return y.float(), y, total

    return step


@near_miss("npu_add_rms_norm_cast", "no derivative", trains=True)
def add_rms_norm_cast_in_training():
    x, residual, w = tensor(*X, dtype=HALF), tensor(*X, dtype=HALF), weight(64, dtype=HALF)
    return lambda: RMS_SPELLINGS["kernel"](x + residual, w).float()


@case("npu_gemma_rms_norm", "norm with 1 + weight")
def gemma_rms_norm():
    x, w = tensor(*X, size=SMALL), weight(64)
    return lambda: npu().npu_rms_norm(x, 1 + w, EPS)[0]


@near_miss("npu_gemma_rms_norm", "is not 1")
def norm_with_two_plus_weight():
    x, w = tensor(*X), weight(64)
    return lambda: npu().npu_rms_norm(x, 2 + w)[0]


def centred(x):
    less = x - x.mean(-1, keepdim=True)
    return less / torch.sqrt(less.pow(2).mean(-1, keepdim=True) + EPS)


def by_var(x, unbiased=False):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=unbiased) + EPS)


LAYER_SPELLINGS = {
    "written out": lambda x, w, b: centred(x) * w + b,
    "no bias": lambda x, w, b: centred(x) * w,
    "bare": lambda x, w, b: centred(x),
    "by var": lambda x, w, b: by_var(x) * w + b,
    "kernel": lambda x, w, b: F.layer_norm(x, (64,), w, b, EPS),
    "kernel with no bias": lambda x, w, b: F.layer_norm(x, (64,), w, None, EPS),
    "bare kernel": lambda x, w, b: F.layer_norm(x, (64,), eps=EPS),
}


@case(
    "layer_norm",
    "LayerNorm",
    each={name: {"spelling": name} for name in ("written out", "no bias", "bare", "by var")}
    | {"training": {"spelling": "written out", "trains": True}},
)
def layer_norm(spelling):
    x, w, b = tensor(*X, size=SMALL), weight(64), weight(64)
    return lambda: LAYER_SPELLINGS[spelling](x, w, b)


@near_miss("layer_norm", "constants")
def layer_norm_over_n_minus_one():
    x = tensor(*X)
    return lambda: by_var(x, unbiased=True)


@case(
    "npu_add_layer_norm",
    "Add+norm",
    each={name: {"spelling": name} for name in LAYER_SPELLINGS}
    | {"training": {"spelling": "kernel", "trains": True}, "scaled": {"spelling": "kernel", "factor": 0.5}},
)
def add_layer_norm(spelling, factor=None):
    x, residual, w, b = tensor(*X, size=SMALL), tensor(*X, size=SMALL), weight(64), weight(64)
    matrix = weight(64, 64, size=0.1)

    def step():
        # The sum is read again, so a scaled branch makes no DeepNorm of it.
        total = (F.linear(x, matrix) * factor if factor else x) + residual
        return total, LAYER_SPELLINGS[spelling](total, w, b)

    return step


@case("npu_add_layer_norm", "Add+norm", says="residual.to(torch.bfloat16)", needs_recording=True)
def a_residual_that_is_rounded():
    x, branch = tensor(*X, dtype=HALF), tensor(*X)

    def step():
        total = (x.float() + branch).to(HALF)
        return total, F.layer_norm(total.float(), (64,), constant(64))

    return step


@near_miss("npu_add_layer_norm", "several axes")
def add_and_a_norm_over_two_axes():
    x, residual = tensor(*X), tensor(*X)
    return lambda: F.layer_norm(x + residual, X[1:])


@case(
    "npu_deep_norm",
    "scale+Add+norm",
    each={"": {}, "no bias": {"spelling": "kernel with no bias"}, "training": {"trains": True}},
)
def deep_norm(spelling="kernel"):
    x, branch, w, b = tensor(*X, size=SMALL), tensor(*X, size=SMALL), weight(64), weight(64)
    return lambda: LAYER_SPELLINGS[spelling](x / 0.7 + branch, w, b)


@case(
    "layernorm_scale_shift",
    "norm+scale+shift",
    each={
        "": {},
        "the 1 added before": {"adds_one": False},
        "one for the batch": {"samples": 1},
        "affine": {"affine": True},
    },
)
def ada_layer_norm(adds_one=True, samples=2, affine=False):
    x, scale, shift = tensor(*X, size=SMALL), tensor(samples, 1, 64), tensor(samples, 1, 64)
    norm = torch.nn.LayerNorm(64, eps=EPS, elementwise_affine=affine)
    for each in norm.parameters():
        each.data = constant(64)
    return lambda: norm(x) * (1 + scale if adds_one else scale) + shift


@case(
    "npu_group_norm_silu",
    "norm+activation",
    each={
        "": {},
        "bare": {"affine": False, "unless": "pass ones"},
        "training": {"offered": "npu_group_norm_swish", "trains": True},
    },
)
def group_norm_silu(affine=True):
    x = tensor(2, 32, 6, 6, size=SMALL)
    parameters = (weight(32), weight(32)) if affine else (None, None)
    return lambda: F.silu(F.group_norm(x, 4, *parameters, eps=EPS))


@near_miss("npu_rms_norm", "along that row")
def a_square_tensor_without_keepdim():
    x, w = tensor(64, 64), weight(64)
    return lambda: x * torch.rsqrt(x.pow(2).mean(-1) + EPS) * w


@near_miss(
    "npu_rms_norm",
    "detaches",
    trains=True,
    each={
        "the root": {"code": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + EPS).detach()},
        "its input": {"code": lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + EPS)},
    },
)
def a_detached_statistic(code):
    x, w = tensor(*X), weight(64)
    return lambda: code(x) * w


@case("npu_add_rms_norm", "Add+norm", says="x.to(torch.float32), residual.to(torch.float32)")
def a_narrow_branch_on_a_wide_stream():
    stream, branch, w = tensor(*X, size=SMALL), tensor(*X, dtype=HALF, size=SMALL), weight(64)
    return lambda: (total := stream + branch, w * rms(total))
