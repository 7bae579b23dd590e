"""An activation whose result is quantised, with the dequantisation or expert MatMul before it."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.known.gelu import gelu_forms
from pytest_fusionscope.catalogue.known.quantiser import (
    TO_INTEGERS,
    is_dynamic,
    is_mx,
    is_static,
    is_static_or_dynamic,
    quantised,
    quantises,
)
from pytest_fusionscope.catalogue.operands import (
    FLOATS,
    Need,
    caveat,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Value,
    mul,
    op,
)


def _swiglu(*operands: Expr) -> Expr:
    return quantised(op("swiglu", *operands).named("swiglu"))


def _packed_within(limit: int) -> Need:
    return Need(
        lambda m: 2 * m.width("swiglu") <= limit,
        f"gate and up together may be {limit:,} wide at most",
        f"gate and up together are wider than {limit:,}",
    )


_PACKED = caveat(
    "pack the gate and up weights into one, so that one MatMul gives both halves",
    lambda m: m.has("swiglu", "up"),
)
_SWIGLU = Motif("activation+quantise", (_swiglu(),), quantises)
# The int32 result of a quantised MatMul, times the weight's scale and the activation's.
_DEQUANTISED = mul(mul(op("cast", Value("x")), ANY), ANY)
_operator = partial(ReadyMade, backward=False)

ENTRIES = (
    _operator(
        "GroupedMatmulSwigluQuant",
        Motif("experts+SwiGLU+quantise", (_swiglu(op("groupedmatmul").named("experts")),), quantises),
        (
            Need(
                lambda m: m.inputs("experts")[0].dtype not in FLOATS,
                "the experts' input must be quantised",
                "the experts' input is not quantised",
            ),
            _packed_within(10240),
            _PACKED,
            caveat(
                "on A2 and A3, int8 weights must be in the NZ format",
                lambda m: (
                    m.chips != (Chip.ASCEND_950,) and all("NZ" not in t.layout for t in m.inputs("experts"))
                ),
            ),
        ),
        "torch_npu.npu_grouped_matmul_swiglu_quant_v2",
        chips("950 A3 A2"),
        snippet="y, y_scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2(\n"
        "    x, [weight], [weight_scale], x_scale, group_list\n)",
        variant=is_dynamic,
    ),
    _operator(
        "DequantSwigluQuant",
        Motif("dequantise+SwiGLU+quantise", (_swiglu(_DEQUANTISED),), lambda m: m.dtype("x") == "INT32"),
        (
            Need(
                lambda m: m.width("swiglu") <= 10496 and m.width("swiglu") % 64 == 0,
                "the result's width must be a multiple of 64, and 10,496 at most",
                "the result's width is over 10,496 or no multiple of 64",
            ),
        ),
        "torch_npu.npu_dequant_swiglu_quant",
        chips("950 A3 A2"),
        snippet="y, y_scale = torch_npu.npu_dequant_swiglu_quant(\n"
        "    x, weight_scale=weight_scale, activation_scale=x_scale, activate_left=True, quant_mode=1\n)",
        variant=is_dynamic,
    ),
    _operator(
        "SwiGluQuant",
        _SWIGLU,
        (
            TO_INTEGERS,
            _packed_within(8192),
            _PACKED,
            caveat("pass activate_left=True, which is not the default"),
            caveat("pass quant_mode=1 for dynamic scales, which is not the default", is_dynamic),
            caveat(
                "the quantiser is static: pass quant_mode=0, with your scales and offsets",
                is_static,
                ("quant_mode=1", "smooth_scales=scales, offsets=offsets, quant_mode=0"),
            ),
        ),
        "torch_npu.npu_swiglu_quant",
        chips("950 A3 A2"),
        snippet="y, scale = torch_npu.npu_swiglu_quant(gate_up, activate_left=True, quant_mode=1)",
        variant=is_static_or_dynamic,
    ),
    _operator(
        "SwigluMxQuant",
        _SWIGLU,
        (_PACKED,),
        "torch_npu.npu_swiglu_mx_quant",
        chips("950"),
        snippet="y, scale = torch_npu.npu_swiglu_mx_quant(gate_up, activate_left=True)",
        variant=is_mx,
    ),
    _operator(
        "GeluQuant",
        Motif("activation+quantise", (quantised(op("gelu").named("gelu")),), quantises),
        (
            Need(lambda m: not m.has("gelu", "fastgelu"), "", "it has no sigmoid form of GELU"),
            *gelu_forms('approximate="none"', 'approximate="tanh"', ('"none"', '"tanh"')),
            caveat(
                "pass your scale and offset",
                is_static,
                ('quant_mode="dynamic"', 'input_scale=scale, quant_mode="static"'),
            ),
        ),
        "torch_npu.npu_gelu_quant",
        chips("950 A3 A2"),
        snippet='y, scale = torch_npu.npu_gelu_quant(x, approximate="none", quant_mode="dynamic")',
        variant=is_static_or_dynamic,
    ),
    Motif("activation+quantise", (quantised(op("@activation")),), quantises),
)
