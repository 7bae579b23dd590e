"""A norm whose result is quantised."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.catalogue.known.add_norm import (
    ADD_LAYER_NORM,
    ADD_RMS_NORM,
    NORM_NEEDS,
    RESIDUAL_NEEDS,
    keeps_its_rows,
)
from pytest_fusionscope.catalogue.known.modulation import ADA_LAYER_NORM, MODULATION_NEEDS
from pytest_fusionscope.catalogue.known.quantiser import (
    is_dynamic,
    is_mx,
    is_static,
    is_static_or_dynamic,
    quantised,
    quantises,
)
from pytest_fusionscope.catalogue.operands import (
    Need,
    at_most_wide,
    floating,
    half_precision,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Expr,
    either,
    op,
)


def _motif(name: str, norm: Expr) -> Motif:
    return Motif(name, (quantised(norm),), lambda m: quantises(m) and keeps_its_rows(m), returns=("sum",))


_ADD_RMS = _motif("Add+norm+quantise", either(ADD_RMS_NORM, op("addrmsnorm").named("norm")))
_RMS = _motif("norm+quantise", op("rmsnorm").named("norm"))
_SAME_ROWS = Need(
    lambda m: not is_dynamic(m) or m.width("norm") == m.width("quantiser") or m.dtype("quantiser") == "INT32",
    "",
    "the norm and the quantiser take rows of different widths",
)
_ADD_NEEDS = (*RESIDUAL_NEEDS, half_precision("norm"), _SAME_ROWS)
_RMS_NEEDS = (half_precision("norm"), *NORM_NEEDS, _SAME_ROWS)
_ONE_SCALE = Need(
    lambda m: all(tensor.elements == 1 for tensor in m.inputs("quantiser")[1:]),
    "the scale must be one scalar",
    "the scale is not one scalar",
)
_operator = partial(ReadyMade, backward=False)

ENTRIES = (
    _operator(
        "AddRmsNormQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_quant",
        chips("950 A3 A2 310P"),
        snippet="y, _, residual = torch_npu.npu_add_rms_norm_quant(x, residual, weight, scales, zero_points)",
        variant=is_static,
    ),
    _operator(
        "AddRmsNormDynamicQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_dynamic_quant",
        chips("950 A3 A2"),
        snippet="y, _, residual, scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(\n"
        "    x, residual, weight, epsilon=eps, output_mask=[True, False]\n)",
        variant=is_dynamic,
    ),
    _operator(
        "AddRmsNormDynamicMxQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_dynamic_mx_quant",
        chips("950"),
        snippet="y, residual, scale, _ = torch_npu.npu_add_rms_norm_dynamic_mx_quant(\n"
        "    x, residual, weight, epsilon=eps\n)",
        variant=is_mx,
    ),
    _operator(
        "AddLayerNormQuant",
        _motif("Add+norm+quantise", either(ADD_LAYER_NORM, op("addlayernorm").named("norm"))),
        RESIDUAL_NEEDS,
        None,
        chips("950 A3 A2"),
        snippet="y, residual, scale = add_layer_norm_quant(x, residual, weight, bias)  # your aclnn binding",
        variant=is_static_or_dynamic,
    ),
    _operator(
        "AdaLayerNormQuant",
        _motif("norm+scale+shift+quantise", ADA_LAYER_NORM),
        MODULATION_NEEDS,
        None,
        chips("950 A3 A2"),
        snippet="y, y_scale = ada_layer_norm_quant(x, scale, shift)  # your aclnn binding",
        variant=is_dynamic,
    ),
    _operator(
        "RmsNormQuant",
        _RMS,
        (*_RMS_NEEDS, _ONE_SCALE),
        "torch_npu.npu_rms_norm_quant",
        chips("950 A3 310B A2 310P"),
        snippet="y = torch_npu.npu_rms_norm_quant(x, weight, beta, scale, offset, eps)",
        variant=is_static,
    ),
    _operator(
        "RmsNormDynamicQuant",
        _RMS,
        (*_RMS_NEEDS, at_most_wide("norm", 8192)),
        None,
        chips("A3 A2"),
        snippet="y, scale = rms_norm_dynamic_quant(x, weight, eps)  # your aclnn binding, or vllm-ascend's",
        variant=is_dynamic,
    ),
    _operator(
        "RmsNormDynamicMxQuant",
        _RMS,
        _RMS_NEEDS,
        "torch_npu.npu_rms_norm_dynamic_mx_quant",
        chips("950"),
        snippet="y, scale, _ = torch_npu.npu_rms_norm_dynamic_mx_quant(x, weight, epsilon=eps)",
        variant=is_mx,
    ),
    _operator(
        "LayerNormQuant",
        _motif("norm+quantise", op("layernorm").named("norm")),
        (floating("norm"),),
        None,
        chips("950 A3 A2 310P"),
        snippet="y = layer_norm_quant(x, weight, bias, scale, offset)  # your aclnn binding",
        variant=is_static,
    ),
    _motif("norm+quantise", op("@norm")),
)
