"""A Cube with the Vec work after it."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.known.attention import RUNNING_MAX, logits
from pytest_fusionscope.catalogue.known.gelu import GELU_CONSTANTS, gelu_forms
from pytest_fusionscope.catalogue.known.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    INFERENCE_ONLY,
    Need,
    Operands,
    at_most_wide,
    caveat,
    half_precision,
    no_bf16_on_310p,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Value,
    add,
    among,
    either,
    maybe,
    op,
    scale,
)

_MATMUL, _ADDEND = op("@matmul").named("matmul"), Value("addend")


def _is_plain(m: Operands) -> bool:
    return m.has("matmul", "plain_matmul") and len(m.inputs("matmul")[0].shape or ()) == 2


def _has_no_bias(m: Operands) -> bool:
    return len(m.inputs("matmul")) < 3


def _adds_a_bias(m: Operands) -> bool:
    return m.size("addend") == m.width("addend") == m.width("result")


def _gelu_motif(name: str, inner: Expr) -> Motif:
    return Motif(name, (op("gelu", inner).named("gelu"),), hazards=(GELU_CONSTANTS,))


_PLAIN = Need(_is_plain, "the MatMul must be a plain 2-D one", "the MatMul is not a plain 2-D one")
_NO_SIGMOID_FORM = Need(lambda m: not m.has("gelu", "fastgelu"), "", "it has no sigmoid form of GELU")
_FORMS = gelu_forms('"gelu_erf"', '"gelu_tanh"', ("gelu_erf", "gelu_tanh"))
_GELU = _gelu_motif("MatMul+GELU", _MATMUL)
_FUSED_MATMUL = ReadyMade(
    "FusedMatMul",
    _GELU,
    (
        Need(
            lambda m: not m.has("addend") and _has_no_bias(m),
            "the MatMul must have no bias",
            "with GELU it takes no bias",
        ),
        _PLAIN,
        half_precision("matmul"),
        _NO_SIGMOID_FORM,
        *_FORMS,
    ),
    "torch_npu.npu_fused_matmul",
    chips("950"),
    backward=False,
    snippet='y = torch_npu.npu_fused_matmul(x, weight, fused_op_type="gelu_erf")',
    variant=lambda m: not m.has("matmul", "quantbatchmatmul"),
)
_ADDED = Motif("MatMul+Add", (add(either(scale(_MATMUL).named("alpha"), _MATMUL), _ADDEND),))
_IS_BIAS = Need(_adds_a_bias, "the Add must be of a bias", "the Add is not of a bias")


def _accumulates(m: Operands) -> bool:
    """A weight's half-precision gradient, added into its fp32 buffer."""
    return (
        m.trains
        and not m.has("alpha")
        and m.shape("addend") == m.shape("matmul")
        and (m.dtype("addend"), m.dtype("matmul") in HALVES) == ("FLOAT", True)
    )


ENTRIES = (
    Motif(
        "MatMul+Softmax",
        (op("@softmax", logits(_MATMUL)),),
        hazards=(RUNNING_MAX, "if a second MatMul follows, an attention operator replaces all of it"),
    ),
    Motif(
        "MatMul+LayerNorm",
        (op("layernorm", maybe(lambda inner: add(inner, ANY), _MATMUL, 2)),),
        hazards=(VARIANCE,),
    ),
    replace(_FUSED_MATMUL, motif=_gelu_motif("MatMul+Add+GELU", add(_MATMUL, _ADDEND))),
    _FUSED_MATMUL,
    ReadyMade(
        "FusedQuantMatMul",
        _GELU,
        (
            INFERENCE_ONLY,
            _NO_SIGMOID_FORM,
            *_FORMS,
            at_most_wide("matmul", 65535),
            Need(
                lambda m: any(
                    t.elements == m.size("matmul") // m.width("matmul") for t in m.inputs("matmul")[3:]
                ),
                "the MatMul must have a scale for each token",
                "the MatMul has no scale for each token",
            ),
        ),
        "torch_npu.npu_quant_matmul_gelu",
        chips("A3 A2"),
        backward=False,
        snippet='y = torch_npu.npu_quant_matmul_gelu(x, weight, x_scale, w_scale, approximate="gelu_erf")',
        variant=lambda m: m.has("matmul", "quantbatchmatmul"),
    ),
    Motif("MatMul+SwiGLU", (among("swiglu", _MATMUL),), hazards=("one tile must hold both gate and up",)),
    ReadyMade(
        "MatmulAddFp32",
        _ADDED,
        (_PLAIN, caveat("it is for a weight's gradient that is added into an fp32 buffer")),
        "mindspeed.ops.npu_matmul_add.npu_matmul_add_fp32",
        None,
        backward=None,
        snippet="# In Megatron or MindSpeed, turn on gradient-accumulation fusion. By hand:\n"
        "npu_matmul_add_fp32(x, grad_output, weight.main_grad)",
        variant=_accumulates,
    ),
    ReadyMade(
        "QuantBatchMatmulV3",
        _ADDED,
        (
            _IS_BIAS,
            Need(lambda m: not m.has("alpha"), "", "the product is scaled before the Add"),
            no_bf16_on_310p("addend"),
        ),
        "torch_npu.npu_quant_matmul",
        chips("A3 A2 310P"),
        backward=False,
        snippet="y = torch_npu.npu_quant_matmul(x, weight, scale, pertoken_scale=x_scale, bias=bias)",
        variant=lambda m: m.has("matmul", "quantbatchmatmul"),
    ),
    ReadyMade(
        "MatMulV3",
        _ADDED,
        (
            _PLAIN,
            Need(_has_no_bias, "the MatMul must have no bias yet", "the MatMul has a bias already"),
            Need(
                lambda m: _adds_a_bias(m) or m.size("addend") == m.size("matmul"),
                "the addend must be a bias, or as large as the product",
                "the addend is neither a bias nor as large as the product",
            ),
            Need(
                lambda m: m.dtype("addend") == m.dtype("matmul") == m.dtype("result"),
                "all operands must have one dtype",
                "the Add takes another dtype",
            ),
            caveat(
                "the Add scales one operand: pass that factor as beta (bias) or in alpha (product)",
                lambda m: "axpy" in m.words,
                ("alpha=scale", "beta=beta, alpha=scale"),
            ),
        ),
        "torch.addmm",
        tuple(Chip),
        backward=True,
        snippet="y = torch.addmm(bias, x, weight.t(), alpha=scale)  # x is 2-D; without a scale, alpha is 1",
        # A residual Add alone is better left to the norm that follows it.
        variant=lambda m: not m.has("matmul", "quantbatchmatmul") and (m.has("alpha") or _adds_a_bias(m)),
        takes_alpha=True,
    ),
)
