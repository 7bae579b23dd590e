"""MatMuls of int8 operands with what follows them, and MatMuls whose int8 weight is dequantised first."""

from cases_quantised import FP16, dynamic, integers, positive
from cases_quantised_activations import GELUS, UNITS
from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch

ROWS, IN, OUT = 48, 128, 256


def quantised_linear(dtype=HALF, scale_dtype=WIDE, per_token=True, bias_dtype=None, rows=ROWS, out=OUT):
    """As vllm-ascend's W8A8 layers."""
    x, w, scale = integers(rows, IN), integers(IN, out), positive(out, dtype=scale_dtype, size=2e-5)
    x_scale = positive(rows) if per_token else None
    bias = bias_dtype and constant(out, dtype=bias_dtype, size=3e4 if bias_dtype == torch.int32 else 1)
    return lambda: npu().npu_quant_matmul(x, w, scale, pertoken_scale=x_scale, bias=bias, output_dtype=dtype)


@near_miss(
    "npu_quant_matmul",
    each={
        "fp16 with no token scale": {"dtype": FP16, "per_token": False, "pattern": "only with a scale"},
        "a second bias": {"bias_dtype": torch.int32, "pattern": "bias already"},
        "unscaled sums": {"dtype": torch.int32, "per_token": False, "added": WIDE, "pattern": "float bias"},
        "a residual": {"shape": (ROWS, OUT), "pattern": "not of a bias"},
    },
)
@case(
    "npu_quant_matmul",
    "MatMul+Add",
    each={
        "bf16": {"says": "output_dtype=torch.bfloat16"},
        "fp16": {"dtype": FP16},
        "a bf16 scale alone": {"scale_dtype": HALF, "per_token": False},
        "an fp32 bias": {"added": WIDE},
        "a bf16 bias on fp16": {"dtype": FP16, "added": HALF},
        "a row of a bias": {"shape": (1, OUT)},
        "int32 sums": {"dtype": torch.int32, "per_token": False},
        "as many tokens as columns": {"rows": OUT},
        "on a 950": {"chip": "950"},
    },
)
def quant_matmul_add(dtype=HALF, added=None, shape=(OUT,), **options):
    linear = quantised_linear(dtype, **options)
    bias = constant(*shape, dtype=added or dtype, size=3e4 if dtype == torch.int32 else 1)
    return lambda: linear() + bias


@near_miss(
    "npu_quant_matmul_gelu",
    each={
        "no token scale": {"per_token": False, "pattern": "no scale for each token"},
        "quick": {"form": "quick", "pattern": "sigmoid form"},
    },
)
@case(
    "npu_quant_matmul_gelu",
    "MatMul+GELU",
    each={
        "fp16": {"dtype": FP16},
        "tanh": {"dtype": FP16, "form": "tanh", "says": "gelu_tanh"},
        "bf16 from an fp32 scale": {"says": "weight_scale.to(torch.bfloat16)"},
        "bf16": {"scale_dtype": HALF},
        "a bf16 bias": {"bias_dtype": HALF},
        "an fp32 bias": {"dtype": FP16, "bias_dtype": WIDE},
        "an int32 bias": {"dtype": FP16, "bias_dtype": torch.int32},
    },
)
def quant_matmul_gelu(form="erf", **options):
    linear = quantised_linear(**options)
    return lambda: GELUS[form](linear())


DEQUANTISERS = {
    "weight first": lambda y, columns, rows: y.float() * columns * rows,
    "tokens first": lambda y, columns, rows: rows * y.to(WIDE) * columns,
    "promoted": lambda y, columns, rows: y * columns * rows,
    "twice by columns": lambda y, columns, rows: y.float() * columns * columns,
}


@near_miss(
    "npu_dequant_swiglu_quant",
    each={
        "twice by columns": {"code": "twice by columns", "pattern": "a scale for each row"},
        "every other": {"unit": "every other", "pattern": "halves of the last axis"},
    },
)
@case(
    "npu_dequant_swiglu_quant",
    "dequantise+SwiGLU+quantise",
    each={name: {"code": name} for name in ("weight first", "tokens first", "promoted")}
    | {unit: {"unit": unit} for unit in ("written out", "gate second")}
    | {
        "smoothed": {"smooth": True},
        "with a batch axis": {"rows": (2, 24)},
        "a width that is no multiple of 64": {"out": 200},
        "wider than 10,496": {"out": 2 * 11008, "rows": (4,)},
    },
)
def dequant_swiglu(code="weight first", unit="kernel", smooth=False, rows=(ROWS,), out=OUT):
    sums, quantise = integers(*rows, out, dtype=torch.int32, limit=30000), dynamic(HALF, smooth)
    weight_scale, x_scale = positive(out, size=0.01), positive(*rows, 1, size=0.01)
    return lambda: quantise(UNITS[unit](DEQUANTISERS[code](sums, weight_scale, x_scale).to(HALF)))


@near_miss(
    "npu_grouped_matmul_swiglu_quant_v2",
    each={
        "a bias": {"has_bias": True, "pattern": "have a bias"},
        "no token scale": {"per_token": False, "pattern": "the tokens"},
        "gate second": {"unit": "gate second", "pattern": "first half"},
        "smoothed": {"smooth": True, "pattern": "smooth"},
    },
)
@case(
    "npu_grouped_matmul_swiglu_quant_v2",
    "experts+SwiGLU+quantise",
    each={
        "running sums": {"says": "group_list_type=0"},
        "counts": {"group_list_type": 1, "says": "group_list_type=1"},
        "written out": {"unit": "written out"},
    },
)
def experts_swiglu(unit="kernel", has_bias=False, per_token=True, smooth=False, **options):
    x, w, scale = integers(ROWS, IN), integers(4, IN, OUT), positive(4, OUT, dtype=HALF, size=2e-5)
    counts, quantise = torch.tensor([10, 0, 30, 8]), dynamic(HALF, smooth)
    options |= {
        "group_list": counts if options else counts.cumsum(0),
        "per_token_scale": [positive(ROWS)] if per_token else None,
        "bias": [integers(4, OUT, dtype=torch.int32)] if has_bias else None,
    }

    def step():
        [y] = npu().npu_grouped_matmul(
            [x], [w], scale=[scale], split_item=2, group_type=0, output_dtype=HALF, **options
        )
        return quantise(UNITS[unit](y))

    return step


def for_each_output(x, w, scale, zero, bias):
    return F.linear(x, w.to(x.dtype) * scale)


def in_groups(x, w, scale, zero, bias):
    """As GPTQ's plain-torch layer."""
    return x @ ((w.to(x.dtype).view(len(scale), -1, OUT) - zero) * scale).view(IN, OUT)


def in_groups_as_linear(x, w, scale, zero, bias):
    return F.linear(x, ((w.view(OUT, scale.shape[1], -1).to(x.dtype) - zero) * scale).view(OUT, IN), bias)


def by_anti_quant(x, w, scale, zero, bias):
    return x @ npu().npu_anti_quant(w, scale, offset=zero, dst_dtype=x.dtype)


IN_FIRST = {"weight": (IN, OUT), "scales": (OUT,)}


@near_miss(
    "npu_weight_quant_batchmatmul",
    each={
        "scales for each input": {"scales": (IN,), "pattern": "not for each output"},
        "square, for each input": {"weight": (IN, IN), "scales": (IN,), "pattern": "not for each output"},
        "short groups": IN_FIRST | {"code": in_groups, "scales": (8, 1, OUT), "pattern": "multiple of 32"},
        "fp32": {"dtype": WIDE, "pattern": "not fp16 or bf16"},
        "training": {"trains": True, "pattern": "no derivative"},
        "read as unsigned": {
            "code": lambda x, w, scale, zero, bias: F.linear(x, w.byte().to(x.dtype) * scale)
        },
    },
)
@case(
    "npu_weight_quant_batchmatmul",
    "dequantise+MatMul",
    each={
        "": {},
        "fp16": {"dtype": FP16},
        "square": {"weight": (IN, IN), "scales": (IN, 1)},
        "an fp32 scale": {
            "code": lambda x, w, scale, zero, bias: F.linear(x, (w * scale).to(x.dtype)),
            "scale_dtype": WIDE,
        },
        "a zero point and a bias": {
            "code": lambda x, w, scale, zero, bias: F.linear(x, (w.to(x.dtype) - zero) * scale, bias),
        },
        "an int8 zero point": {
            "code": lambda x, w, scale, zero, bias: F.linear(x, (w.to(x.dtype) - zero.to(x.dtype)) * scale),
            "zero_dtype": torch.int8,
        },
        "an offset, then a bias": IN_FIRST
        | {
            "code": lambda x, w, scale, zero, bias: x @ ((w.to(x.dtype) + zero) * scale) + bias,
            "dtype": FP16,
        },
        "transposed first": {
            "code": lambda x, w, scale, zero, bias: x @ (w.t().to(x.dtype) * scale),
            "scales": (OUT,),
        },
        "one scale": {"scales": (1,)},
        "a number": {"code": lambda x, w, scale, zero, bias: F.linear(x, w.to(x.dtype) * 0.01)},
        "groups": IN_FIRST | {"code": in_groups, "scales": (4, 1, OUT), "says": "group_size=32"},
        "groups as in nn.Linear": {
            "code": in_groups_as_linear,
            "scales": (OUT, 2, 1),
            "says": "group_size=64",
        },
        "npu_anti_quant": IN_FIRST | {"code": by_anti_quant, "scale_dtype": WIDE, "dtype": FP16},
    },
)
def weight_only(
    code=for_each_output, weight=(OUT, IN), scales=(OUT, 1), dtype=HALF, scale_dtype=None, zero_dtype=None
):
    x, w, bias = tensor(2, 24, IN, dtype=dtype), integers(*weight), constant(OUT, dtype=dtype, size=5)
    scale = positive(*scales, dtype=scale_dtype or dtype, size=0.01)
    zero = integers(*scales, dtype=zero_dtype or scale.dtype, limit=60)
    return lambda: code(x, w, scale, zero, bias)
