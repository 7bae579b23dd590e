"""A Cube with the Vec work after it."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.attention import RUNNING_MAX, logits
from pytest_fusionscope.catalogue.motifs.gelu import GELU_CONSTANTS, gelu_form
from pytest_fusionscope.catalogue.motifs.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.motifs.linear import linear_operands
from pytest_fusionscope.catalogue.motifs.matmul_add import (
    ADDEND,
    ADDMM_NEEDS,
    MATMUL,
    MATMUL_ADD,
    PLAIN_MATMUL,
    adds_a_bias,
    has_no_bias,
    write_addmm,
)
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    Need,
    Operands,
    caveat,
    half_precision,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    add,
    among,
    maybe,
    op,
)


def _gelu_motif(name: str, inner: Expr) -> Motif:
    return Motif(name, (op("gelu", inner).named("gelu"),), hazards=(GELU_CONSTANTS,))


def _fused_matmul(m: Operands, s: Draft) -> str:
    linear = linear_operands(m["matmul"], s)
    form = gelu_form(m, s, "gelu_form", "gelu_erf", "gelu_tanh")
    s.give("y", m["result"], m["matmul"].dtype)
    return f"{linear.comment}y = torch_npu.npu_fused_matmul(x, {linear.weight}, fused_op_type={form})"


MATMUL_GELU = _gelu_motif("MatMul+GELU", MATMUL)
_FUSED_MATMUL = ReadyMade(
    "FusedMatMul",
    MATMUL_GELU,
    (
        Need(
            lambda m: not m.has("addend") and has_no_bias(m),
            "the MatMul must have no bias",
            "with GELU it takes no bias",
        ),
        PLAIN_MATMUL,
        half_precision("matmul"),
    ),
    "torch_npu.npu_fused_matmul",
    chips("950"),
    backward=False,
    write=_fused_matmul,
    variant=lambda m: not m.has("matmul", "quantbatchmatmul"),
    since=release("26.0.0"),
)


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
        (op("@softmax", logits(MATMUL)),),
        hazards=(RUNNING_MAX, "if a second MatMul follows, an attention operator replaces all of it"),
    ),
    Motif(
        "MatMul+LayerNorm",
        (op("layernorm", maybe(lambda inner: add(inner, ANY), MATMUL, 2)),),
        hazards=(VARIANCE,),
    ),
    # It never fits, and is here to say why.
    replace(_FUSED_MATMUL, motif=_gelu_motif("MatMul+Add+GELU", add(MATMUL, ADDEND)), write=None),
    _FUSED_MATMUL,
    Motif("MatMul+SwiGLU", (among("swiglu", MATMUL),), hazards=("one tile must hold both gate and up",)),
    ReadyMade(
        "MatmulAddFp32",
        MATMUL_ADD,
        (
            PLAIN_MATMUL,
            caveat("it adds into main_grad in place, as for a weight's gradient in its fp32 buffer"),
        ),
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
        ADDMM_NEEDS,
        "torch.addmm",
        tuple(Chip),
        backward=True,
        second_derivative=True,
        write=write_addmm,
        # A residual Add alone is better left to the norm that follows it.
        variant=lambda m: not m.has("matmul", "quantbatchmatmul") and (m.has("alpha") or adds_a_bias(m)),
        takes_alpha=True,
        title="Fold the Add and its scale into the MatMul with torch.addmm",
    ),
)
