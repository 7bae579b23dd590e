"""A norm with what stands before it: a residual Add, or 1 + weight."""

from __future__ import annotations

from pytest_fusionscope.catalogue.known.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.known.rms_norm import EPSILON_INSIDE, ONE_PLUS, ONES
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    Need,
    Operands,
    caveat,
    floating,
    no_bf16_on_310p,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    either,
    op,
    scale,
    shift,
)

_X, _RESIDUAL = Value("x"), Value("residual")
SUM = add(_X, _RESIDUAL).named("sum")
ADD_RMS_NORM = op("rmsnorm", SUM).named("norm")
ADD_LAYER_NORM = op("layernorm", SUM).named("norm")

ONE_PLUS_WEIGHT = caveat(
    "pass 1 + weight", lambda m: m.has("norm", "gemmarmsnorm") or m.has("norm", "one_plus"), ONE_PLUS
)
NORM_NEEDS = (
    ONE_PLUS_WEIGHT,
    caveat(
        "pass a weight of ones", lambda m: m.has("norm", "rejoined") and not m.has("norm", "weight"), ONES
    ),
    EPSILON_INSIDE,
)


def keeps_its_rows(m: Operands) -> bool:
    """A sum that is split into heads before its norm is no residual."""
    return not m.has("sum") or m.width("sum") == m.width("norm")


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
    *NORM_NEEDS,
    no_bf16_on_310p("norm"),
)

_ADD_RMS_NORM = Motif("Add+norm", (ADD_RMS_NORM,), keeps_its_rows, returns=("sum",))
_WIDENED = Motif(
    "Add+norm+Cast",
    (op("cast", either(ADD_RMS_NORM, op("addrmsnorm").named("norm"))),),
    lambda m: m.dtype("result") == "FLOAT" and m.dtype("norm") in HALVES and keeps_its_rows(m),
    returns=("sum", "norm"),
)
_DEEP = Motif(
    "scale+Add+norm",
    (op("layernorm", add(scale(_X), _RESIDUAL).named("sum")).named("norm"),),
    lambda m: m.size("x") == m.size("residual"),
    hazards=(VARIANCE,),
)
_GEMMA = Motif(
    "norm with 1 + weight",
    (op("rmsnorm", _X, shift(Value("weight"))).named("norm"),),
    lambda m: not m.has("norm", "gemmarmsnorm") and m.is_row_vector("weight", "x"),
)

ENTRIES = (
    ReadyMade(
        "AddRmsNormCast",
        _WIDENED,
        RESIDUAL_NEEDS,
        "torch_npu.npu_add_rms_norm_cast",
        chips("950 A3 A2"),
        backward=False,
        snippet="y_fp32, y, _, residual = torch_npu.npu_add_rms_norm_cast(x, residual, weight, eps)",
    ),
    ReadyMade(
        "AddRmsNorm",
        _ADD_RMS_NORM,
        (*RESIDUAL_NEEDS, floating("sum")),
        "torch_npu.npu_add_rms_norm",
        chips("950 A3 A2 310P"),
        backward=False,
        snippet="y, _, residual = torch_npu.npu_add_rms_norm(x, residual, weight, eps)",
    ),
    ReadyMade(
        "DeepNorm",
        _DEEP,
        (*RESIDUAL_NEEDS, caveat("it does not return the sum, so nothing else may read that")),
        "torch_npu.npu_deep_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        snippet="# norm(alpha * x + branch)\n"
        "y = torch_npu.npu_deep_norm(x, branch, bias, weight, alpha, eps)[2]",
    ),
    ReadyMade(
        "AddLayerNorm",
        Motif("Add+norm", (ADD_LAYER_NORM,), keeps_its_rows, returns=("sum",), hazards=(VARIANCE,)),
        (*RESIDUAL_NEEDS, floating("sum")),
        "torch_npu.npu_add_layer_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        snippet="y, _, _, residual = torch_npu.npu_add_layer_norm(\n"
        "    x, residual, weight, bias, eps, additional_output=True\n)",
    ),
    ReadyMade(
        "GemmaRmsNorm",
        _GEMMA,
        (floating("x"), caveat("the scalar that is added to the weight must be 1")),
        "torch_npu.npu_gemma_rms_norm",
        chips("950 A3 A2"),
        backward=False,
        snippet="y = torch_npu.npu_gemma_rms_norm(x, weight, eps)[0]  # it adds the 1 itself",
    ),
)
