"""The calls for a norm with what stands before it: a residual Add, or 1 + weight."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue.motifs.add_norm import (
    ADD_RMS_NORM,
    ADD_THEN_LAYER_NORM,
    ADD_THEN_RMS_NORM,
    keeps_its_rows,
)
from pytest_fusionscope.catalogue.motifs.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.motifs.norm_arguments import (
    epsilon,
    norm_bias,
    norm_weight,
    require_one_axis,
)
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    Need,
    Operands,
    caveat,
    floating,
    no_bf16_on_310p,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    either,
    op,
    scale,
    shift,
)

_X, _RESIDUAL = Value("x"), Value("residual")


# A kernel that is already AddRmsNorm has no Add to check.
RESIDUAL_NEEDS = (
    Need(
        lambda m: not m.has("sum") or m.size("x") == m.size("residual"),
        "both operands of the Add must have one shape",
        "the Add is a broadcast bias",
    ),
    Need(
        lambda m: not m.has("sum") or m.tensor("x").dtype == m.tensor("residual").dtype,
        "both operands of the Add must have one dtype",
        "the Add takes mixed dtypes",
    ),
    no_bf16_on_310p("norm"),
)
_WIDENED = Motif(
    "Add+norm+Cast",
    (op("cast", either(ADD_RMS_NORM, op("addrmsnorm").named("norm"))),),
    lambda m: m.dtype("result") == "FLOAT" and m.dtype("norm") in HALVES and keeps_its_rows(m),
    returns=("sum", "norm"),
)
_DEEP = Motif(
    "scale+Add+norm",
    (op("layernorm", add(scale(_X).named("alpha"), _RESIDUAL).named("sum")).named("norm"),),
    lambda m: m.size("x") == m.size("residual"),
    hazards=(VARIANCE,),
)
_GEMMA = Motif(
    "norm with 1 + weight",
    (op("rmsnorm", _X, shift(Value("weight")).named("one_plus")).named("norm"),),
    lambda m: not m.has("norm", "gemmarmsnorm") and m.is_row_vector("weight", "x"),
)

_ADD_RMS_NORM_FUNCTION = """\
class AddRmsNorm(torch.autograd.Function):
    \"\"\"npu_add_rms_norm has no derivative of its own.\"\"\"

    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        y, rstd, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, rstd)
        return y, total

    @staticmethod
    def backward(ctx, y_grad, total_grad):
        total, weight, rstd = ctx.saved_tensors
        x_grad, weight_grad = torch_npu.npu_rms_norm_backward(y_grad, total, weight, rstd)
        x_grad = x_grad + total_grad
        return x_grad, x_grad, weight_grad.to(weight.dtype), None"""


def addends(m: Operands, s: Draft) -> tuple[str, str | None]:
    """`x, residual` as code, and their dtype. It binds `residual` to their sum, which the calls return."""
    norm = m["norm"]
    require_one_axis(norm, s)
    if not m.has("sum"):  # one kernel adds and norms already
        dtype = norm.read(0).dtype
        s.give("residual", norm.output(3 if "addlayernorm" in norm.words else 2))
        return f"{s.take('x', norm.read(0))}, {s.take('residual', norm.read(1))}", dtype
    dtype = m["sum"].tensor.dtype if m["sum"].tensor else None
    x, residual = s.take("x", m["x"], dtype), s.take("residual", m["residual"], dtype)
    if dtype and m["x"].dtype != m["residual"].dtype:  # either may be the model's residual
        x, residual = (f"{name}.to(torch.{torch_name(dtype)})" for name in ("x", "residual"))
    s.give("residual", m["sum"], dtype)
    return f"{x}, {residual}" + ".reshape_as(x)" * (m["x"].shape != m["residual"].shape), dtype


def _add_rms_norm(m: Operands, s: Draft) -> str:
    both, dtype = addends(m, s)
    arguments = f"{both}, {norm_weight(m['norm'], s, dtype)}, {epsilon(m['norm'], s)}"
    s.give("y", m["result"], dtype)
    if not m.trains:
        return f"y, _, residual = torch_npu.npu_add_rms_norm({arguments})"
    s.define(_ADD_RMS_NORM_FUNCTION)
    return f"y, residual = AddRmsNorm.apply({arguments})"


def _add_rms_norm_cast(m: Operands, s: Draft) -> str:
    both, dtype = addends(m, s)
    s.give("y_fp32", m["result"])
    s.give("y", m["norm"], dtype)
    arguments = f"{both}, {norm_weight(m['norm'], s, dtype)}, {epsilon(m['norm'], s)}"
    return f"y_fp32, y, _, residual = torch_npu.npu_add_rms_norm_cast({arguments})"


def _add_layer_norm(m: Operands, s: Draft) -> str:
    both, dtype = addends(m, s)
    norm = m["norm"]
    arguments = f"{both}, {norm_weight(norm, s, dtype)}, {norm_bias(norm, s, dtype)}, {epsilon(norm, s)}"
    s.give("y", m["result"], dtype)
    return f"y, _, _, residual = torch_npu.npu_add_layer_norm({arguments}, additional_output=True)"


def _deep_norm(m: Operands, s: Draft) -> str:
    norm, dtype = m["norm"], m["sum"].dtype
    require_one_axis(norm, s)
    x, branch = s.take("x", m["x"], dtype), s.take("branch", m["residual"], dtype)
    alpha = s.number("alpha", m["alpha"].factor, "the number by which x is multiplied before the Add")
    arguments = f"{x}, {branch}, {norm_bias(norm, s, dtype)}, {norm_weight(norm, s, dtype)}"
    s.give("y", m["result"], dtype)
    return (
        "# The norm of alpha * x + branch. The bias comes before the weight.\n"
        f"y = torch_npu.npu_deep_norm({arguments}, {alpha}, {epsilon(norm, s)})[2]"
    )


def _gemma_rms_norm(m: Operands, s: Draft) -> str:
    dtype = m["x"].dtype
    s.give("y", m["result"], dtype)
    arguments = f"x, {s.take('weight', m['weight'], dtype)}, {epsilon(m['norm'], s)}"
    return f"y = torch_npu.npu_gemma_rms_norm({arguments})[0]  # it adds the 1 itself"


def _adds_one(m: Operands) -> bool:
    return bool(m["one_plus"].known("other") == 1)


ENTRIES = (
    ReadyMade(
        "AddRmsNormCast",
        _WIDENED,
        (*RESIDUAL_NEEDS, Need(lambda m: m["sum"].dtype != "FLOAT", "", "the sum is in fp32 already")),
        "torch_npu.npu_add_rms_norm_cast",
        chips("950 A3 A2"),
        backward=False,
        write=_add_rms_norm_cast,
        since=release("7.1.0"),
    ),
    ReadyMade(
        "AddRmsNorm",
        ADD_THEN_RMS_NORM,
        (*RESIDUAL_NEEDS, floating("sum")),
        "torch_npu.npu_add_rms_norm",
        chips("950 A3 A2 310P"),
        backward=False,
        write=_add_rms_norm,
        wrapped=True,
        since=release("6.0.0"),
    ),
    ReadyMade(
        "DeepNorm",
        _DEEP,
        (
            *RESIDUAL_NEEDS,
            # Where the branch is scaled, the sum is the residual stream, and the next layer reads it.
            Need(
                lambda m: bool(m["sum"].recorded) or "@matmul" not in m["x"].made_by,
                "",
                "the sum seems to be the residual, which the call does not return",
            ),
            caveat(
                "it does not return the sum: if anything else reads that, call npu_add_layer_norm",
                lambda m: not m["sum"].recorded,
            ),
        ),
        "torch_npu.npu_deep_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        write=_deep_norm,
        since=release("6.0.0"),
    ),
    ReadyMade(
        "AddLayerNorm",
        ADD_THEN_LAYER_NORM,
        (*RESIDUAL_NEEDS, floating("sum")),
        "torch_npu.npu_add_layer_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        write=_add_layer_norm,
        since=release("6.0.0"),
    ),
    ReadyMade(
        "GemmaRmsNorm",
        _GEMMA,
        (
            floating("x"),
            Need(
                _adds_one,
                "the number that is added to the weight must be 1",
                "the number that is added to the weight is not 1",
            ),
        ),
        "torch_npu.npu_gemma_rms_norm",
        chips("950 A3 A2"),
        backward=False,
        write=_gemma_rms_norm,
        since=release("7.0.0"),
    ),
)
