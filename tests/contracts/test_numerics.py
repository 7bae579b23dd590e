"""Each pattern has a right kernel that passes and a realistically wrong one that is caught."""

import math

import ml_dtypes
import numpy as np
import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.contracts import merge_partials, subtrees, tree_sum


def in_fp32(kernel):
    return lambda *inputs: kernel(*(each.astype(np.float32) for each in inputs))


def softmax(a, b, shift=True):
    logits = a @ b
    powers = np.exp(logits - shift * logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, gamma, beta, one_pass=False):
    mean = x.mean(-1, keepdims=True)
    var = (x * x).mean(-1, keepdims=True) - mean * mean if one_pass else x.var(-1, keepdims=True)
    return (x - mean) / np.sqrt(var + 1e-5) * gamma + beta


def rms_norm(x, gamma):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gamma


def tanh_gelu(x):
    c = x.dtype.type
    return c(0.5) * x * (c(1) + np.tanh(c(math.sqrt(2 / math.pi)) * (x + c(0.044715) * x * x * x)))


def conv(x, weight):
    taps = (
        np.einsum("nchw,oc->nohw", x[..., i : i + 7, j : j + 7], weight[..., i, j])
        for i in range(3)
        for j in range(3)
    )
    return sum(taps)


def folded(x, weight, *statistics, eps=1e-5):
    from pytest_fusionscope.contracts import fold_batch_norm

    weight, bias = fold_batch_norm(weight, *statistics, eps)
    return np.maximum(conv(x, weight) + bias[:, None, None], 0)


def swiglu(x, overflows=False):
    gate, up = np.split(x, 2, -1)
    return (gate * np.exp(gate) / (1 + np.exp(gate)) if overflows else gate / (1 + np.exp(-gate))) * up


def swiglu_grad(grad_y, x, weight, y_origin, recompute=False):
    gate, up = np.split(x, 2, -1)
    sigmoid, grad = 1 / (1 + np.exp(-gate)), grad_y * weight
    grad_x = np.concatenate(
        (grad * up * (sigmoid + gate * sigmoid * (1 - sigmoid)), grad * gate * sigmoid), -1
    )
    return grad_x, (grad_y * (swiglu(x) if recompute else y_origin)).sum(-1, keepdims=True)


def fp16_accumulator(a, b, bias):
    return np.add.accumulate(a[:, :, None] * b, axis=1)[:, -1] + bias


CLOSE = {"dtype": "float16", "peak_error": 2e-3}


@pytest.mark.parametrize(
    ("pattern", "right", "wrong", "options", "hazard"),
    [
        (
            "MatMul+Softmax",
            softmax,
            lambda *i: softmax(*i, shift=False),
            {"peak_error": 1e-5},
            "large logits",
        ),
        (
            "LayerNorm",
            layer_norm,
            lambda *i: layer_norm(*i, one_pass=True),
            {"peak_error": 1e-3},
            "large mean",
        ),
        ("RMSNorm", in_fp32(rms_norm), rms_norm, CLOSE, "large mean"),
        ("Conv+BN+ReLU", folded, lambda *i: folded(*i, eps=0), {"peak_error": 1e-4}, "tiny variance"),
        (
            "Conv+Add+ReLU",
            in_fp32(lambda x, w, r: np.maximum(conv(x, w) + r, 0)),
            lambda x, w, r: np.maximum(conv(x, w) + r.astype(x.dtype), 0),
            CLOSE,
            "a branch beyond fp16",
        ),
        ("MatMul+Add", in_fp32(lambda a, b, bias: a @ b + bias), fp16_accumulator, CLOSE, "long reduction"),
        (
            "MatMul+GELU",
            lambda a, b: tanh_gelu(a.astype(np.float64) @ b.astype(np.float64)),
            lambda a, b: tanh_gelu(a @ b),
            {"dtype": "float16", "ulp": 2, "form": "tanh"},
            "negative tail",
        ),
        ("SwiGLU", in_fp32(swiglu), lambda x: swiglu(x, overflows=True), CLOSE, "large gates"),
        (
            "SwiGLUGrad",
            swiglu_grad,
            lambda *i: swiglu_grad(*i, recompute=True),
            {"peak_error": 1e-4, "weight": True},
            "H = 1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_right_and_wrong_kernels(fusion_numerics, pattern, right, wrong, options, hazard):
    fusion_numerics.assert_close(right, pattern, **options)
    with pytest.raises(AssertionError, match=f"case '{hazard}'"):
        fusion_numerics.assert_close(wrong, pattern, **options)


def test_the_report_on_a_known_error(fusion_numerics):
    x = np.array([[1.0], [2.0], [4.0], [8.0]], np.float32)
    report = fusion_numerics.measure(
        lambda x: x[:, 0] + np.float32([0, 3 * 2**-22, 0, 0]), "RowSum", inputs=[x]
    )
    # At 2.0 one ULP is 2**-22, and the peak is 8.
    assert (report.differing_share, report.worst_ulp, report.peak_error) == (0.25, 3, 3 * 2**-22 / 8)
    assert (report.worst.index, report.worst.inputs[0].tolist()) == ((1,), x.tolist())


def test_bitwise_rounds_where_the_unfused_kernels_store(fusion_numerics):
    def unfused(x, gamma):
        return (
            in_fp32(rms_norm)(x, np.ones(1)).astype(x.dtype).astype(np.float32) * gamma.astype(np.float32)
        ).astype(x.dtype)

    def rounds_once(x, gamma):
        return in_fp32(rms_norm)(x, gamma).astype(x.dtype)

    fusion_numerics.assert_bitwise(unfused, "RMSNorm", dtype=ml_dtypes.bfloat16)
    fusion_numerics.assert_same_bits(unfused, unfused, "RMSNorm", dtype="bfloat16")
    with pytest.raises(AssertionError, match="reference's bits"):
        fusion_numerics.assert_bitwise(rounds_once, "RMSNorm", dtype="bfloat16")
    with pytest.raises(AssertionError, match="same bits"):
        fusion_numerics.assert_same_bits(unfused, rounds_once, "RMSNorm", dtype="bfloat16")


def test_the_tree_by_hand():
    values = np.float32([2**24, 1, 1, 1, 1])
    # In order every 1 is lost. Split 2 | 3, the right half is 3, and 2**24 + 3 rounds to even.
    assert (tree_sum(values, leaf=5), tree_sum(values, leaf=3)) == (2**24, 2**24 + 4)
    assert tree_sum(values, leaf=4, split=lambda length: 3) == 2**24 + 2
    assert subtrees(11, 2, leaf=1) == [(0, 2), (2, 5), (5, 8), (8, 11)]
    with pytest.raises(ValueError, match="k can be 1 at most"):
        subtrees(11, 2, leaf=5)


def split_over_cores(cut):
    def kernel(x):
        length = x.shape[-1]
        return (
            tree_sum(x) if length < 262144 else merge_partials([tree_sum(x[:, a:b]) for a, b in cut(length)])
        )

    return kernel


def test_subtrees_keep_the_bits_and_equal_chunks_do_not(fusion_numerics):
    fusion_numerics.assert_bitwise(split_over_cores(lambda length: subtrees(length, 3)), "RowSum")
    chunks = split_over_cores(
        lambda length: [(i * -(-length // 8), (i + 1) * -(-length // 8)) for i in range(8)]
    )
    report = fusion_numerics.measure(chunks, "RowSum", bitwise=True)
    assert [each.case for each in report.cases if each.differing_share] == ["long rows"]


@pytest.mark.parametrize(("form", "error", "at"), [("tanh", 4.7e-4, 2.70), ("sigmoid", 2.0e-2, 2.27)])
def test_the_documented_error_of_each_gelu_form(form, error, at):
    from pytest_fusionscope.contracts.references import gelu

    x = np.linspace(0, 8, 8001)
    errors = np.abs(gelu(None, x, form=form) - [0.5 * v * (1 + math.erf(v / math.sqrt(2))) for v in x])
    assert (errors.max(), x[errors.argmax()]) == pytest.approx((error, at), rel=0.02)


def test_misuse_is_explained(fusion_numerics):
    with pytest.raises(FusionscopeError, match="RMSNorm has no parameter 'epsilon'; it has eps"):
        fusion_numerics.assert_close(rms_norm, "RMSNorm", epsilon=1e-6)
    with pytest.raises(FusionscopeError, match="form must be one of erf"):
        fusion_numerics.assert_close(tanh_gelu, "GELU", form="fast")
    with pytest.raises(FusionscopeError, match=r"cannot take inputs of \[3\]: .*gamma"):
        fusion_numerics.assert_close(rms_norm, "RMSNorm", inputs=[np.ones(3)])
    with pytest.raises(FusionscopeError, match="there are Conv"):
        fusion_numerics.measure(rms_norm, "RMSNrom")
    with pytest.raises(AssertionError, match=r"expected float32\[9, 768\]"):
        fusion_numerics.measure(lambda x, gamma: gamma, "RMSNorm")


def torch_kernels():
    torch = pytest.importorskip("torch")
    f = torch.nn.functional

    def gated(x, weight=1):
        gate, up = x.chunk(2, -1)
        return f.silu(gate) * up * weight

    def gradients(grad_y, x, weight, y_origin):
        x, scale = x.requires_grad_(), weight.clone().requires_grad_()
        return torch.autograd.grad((gated(x, weight) + y_origin * scale), (x, scale), grad_y)

    def conv_bn(x, w, b, gamma, beta, mean, var):
        return f.leaky_relu(f.batch_norm(f.conv2d(x, w, b), mean, var, gamma, beta), 0.1)

    return {
        "Conv+BN+ReLU": (conv_bn, {"negative_slope": 0.1}),
        "Conv+Add+ReLU": (lambda x, w, r: f.relu(f.conv2d(x, w) + r), {}),
        "MatMul+Add": (lambda a, b, bias: torch.addmm(bias, a, b), {}),
        "MatMul+Softmax": (lambda a, b: (a @ b).softmax(-1), {}),
        "MatMul+GELU": (lambda a, b: f.gelu(a @ b), {}),
        "GELU tanh": (lambda x: f.gelu(x, approximate="tanh"), {"form": "tanh"}),
        "GELU sigmoid": (lambda x: x * torch.sigmoid(1.702 * x), {"form": "sigmoid"}),
        "LayerNorm": (lambda x, gamma, beta: f.layer_norm(x, (768,), gamma, beta), {}),
        "RMSNorm": (lambda x, gamma: f.rms_norm(x, (768,), gamma, 1e-5), {}),
        "SwiGLU": (gated, {"weight": True}),
        "SwiGLUGrad": (gradients, {"weight": True}),
        "RowSum": (lambda x: x.sum(-1), {}),
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_references_agree_with_torch(fusion_numerics, dtype):
    for name, (kernel, options) in torch_kernels().items():

        def in_float64(*inputs, kernel=kernel):
            return kernel(*(each.double() for each in inputs))

        limit = 1e-7 if dtype == "float32" else 4e-3
        report = fusion_numerics.measure(in_float64, name.split()[0], device="cpu", dtype=dtype, **options)
        assert report.peak_error <= limit, f"{name}\n{report}"
