"""A Cube with the Vec work after it."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.attention import RUNNING_MAX, logits
from pytest_fusionscope.catalogue.motifs.gelu import GELU_CONSTANTS, gelu_form
from pytest_fusionscope.catalogue.motifs.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.motifs.linear import linear_operands
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    Need,
    Operands,
    caveat,
    half_precision,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called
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


def adds_a_bias(m: Operands) -> bool:
    return m.size("addend") == m.width("addend") == m.width("result")


def _is_the_matmuls_bias(m: Operands) -> bool:
    """The product may be split into heads, or its rows merged, before the Add."""
    return adds_a_bias(m) and m.width("result") == m.width("matmul") and m.size("result") == m.size("matmul")


def _gelu_motif(name: str, inner: Expr) -> Motif:
    return Motif(name, (op("gelu", inner).named("gelu"),), hazards=(GELU_CONSTANTS,))


def _fused_matmul(m: Operands, s: Draft) -> str:
    linear = linear_operands(m["matmul"], s)
    form = gelu_form(m, s, "gelu_form", "gelu_erf", "gelu_tanh")
    s.give("y", m["result"], m["matmul"].dtype)
    return f"{linear.comment}y = torch_npu.npu_fused_matmul(x, {linear.weight}, fused_op_type={form})"


_PLAIN = Need(_is_plain, "the MatMul must be a plain 2-D one", "the MatMul is not a plain 2-D one")
MATMUL_GELU = _gelu_motif("MatMul+GELU", _MATMUL)
_FUSED_MATMUL = ReadyMade(
    "FusedMatMul",
    MATMUL_GELU,
    (
        Need(
            lambda m: not m.has("addend") and _has_no_bias(m),
            "the MatMul must have no bias",
            "with GELU it takes no bias",
        ),
        _PLAIN,
        half_precision("matmul"),
    ),
    "torch_npu.npu_fused_matmul",
    chips("950"),
    backward=False,
    write=_fused_matmul,
    variant=lambda m: not m.has("matmul", "quantbatchmatmul"),
    since=release("26.0.0"),
)
MATMUL_ADD = Motif("MatMul+Add", (add(either(scale(_MATMUL).named("alpha"), _MATMUL), _ADDEND),))


def _addmm(m: Operands, s: Draft) -> str:
    linear, total = linear_operands(m["matmul"], s), m["result"]
    alpha = m["alpha"].factor if m.has("alpha") else 1
    beta: float | None = 1
    if "axpy" in total.words:  # torch.add scales its second operand
        factor = total.argument("alpha")
        if factor is None:
            alpha = beta = None
        elif total.read(1).name == "addend":
            beta = factor
        else:
            alpha = alpha and alpha * factor
    keywords = {
        name: None if value == 1 else s.number(name, value, f"the whole factor of the {what}, or 1")
        for name, value, what in (("beta", beta, "addend"), ("alpha", alpha, "product"))
    }
    name = "bias" if m["addend"].shape is None or adds_a_bias(m) else "addend"
    addend = s.take(name, m["addend"], m["matmul"].dtype)
    if m["addend"].shape and name == "addend" and m.width("addend") != m.width("matmul"):
        addend += ".reshape(len(x), -1)"
    elif len(m["addend"].shape or ()) > 2:
        addend += ".flatten(0, -2)"
    s.give("y", total, m["matmul"].dtype)
    return f"{linear.comment}y = {called('torch.addmm', addend, 'x', linear.weight, **keywords)}"


def _matmul_add_fp32(m: Operands, s: Draft) -> str:
    matmul = m["matmul"]
    left, right = matmul.operand("self"), matmul.operand("mat2", "other")
    s.take("grad_output", left and left.swapped())
    s.take("x", right)
    s.take("main_grad", m["addend"])
    s.give("main_grad", m["result"])
    return (
        "# In Megatron or MindSpeed, turn on gradient-accumulation fusion. By hand, for 2-D tensors:\n"
        "from mindspeed.ops.npu_matmul_add import npu_matmul_add_fp32\n\n"
        "npu_matmul_add_fp32(x, grad_output, main_grad)  # main_grad += grad_output.t() @ x"
    )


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
    # It never fits, and is here to say why.
    replace(_FUSED_MATMUL, motif=_gelu_motif("MatMul+Add+GELU", add(_MATMUL, _ADDEND)), write=None),
    _FUSED_MATMUL,
    Motif("MatMul+SwiGLU", (among("swiglu", _MATMUL),), hazards=("one tile must hold both gate and up",)),
    ReadyMade(
        "MatmulAddFp32",
        MATMUL_ADD,
        (_PLAIN, caveat("it adds into main_grad in place, as for a weight's gradient in its fp32 buffer")),
        "mindspeed.ops.npu_matmul_add.npu_matmul_add_fp32",
        None,
        backward=None,
        write=_matmul_add_fp32,
        serves_backward=True,
        title="Turn on gradient-accumulation fusion (npu_matmul_add_fp32)",
        variant=_accumulates,
    ),
    ReadyMade(
        "MatMulV3",
        MATMUL_ADD,
        (
            _PLAIN,
            Need(_has_no_bias, "the MatMul must have no bias yet", "the MatMul has a bias already"),
            Need(
                lambda m: _is_the_matmuls_bias(m) or m.size("addend") == m.size("matmul"),
                "the addend must be a bias, or as large as the product",
                "the addend is neither a bias nor as large as the product",
            ),
            Need(
                lambda m: m.dtype("addend") == m.dtype("matmul") == m.dtype("result"),
                "all operands must have one dtype",
                "the Add takes another dtype",
            ),
        ),
        "torch.addmm",
        tuple(Chip),
        backward=True,
        write=_addmm,
        # A residual Add alone is better left to the norm that follows it.
        variant=lambda m: not m.has("matmul", "quantbatchmatmul") and (m.has("alpha") or adds_a_bias(m)),
        takes_alpha=True,
        title="Fold the Add and its scale into the MatMul with torch.addmm",
    ),
)
