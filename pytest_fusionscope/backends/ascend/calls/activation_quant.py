"""An activation whose result is quantised, with the dequantisation or expert MatMul before it."""

from __future__ import annotations

import math
from functools import partial

from pytest_fusionscope.backends.ascend.calls.quant_tables import dtype_of
from pytest_fusionscope.backends.ascend.calls.quantiser import (
    dynamic_quantiser,
    is_dynamic,
    is_mx,
    is_static_or_dynamic,
    keeps_the_rows_of,
    quantised,
    quantises,
    result_type,
    static_quantiser,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.swiglu_quant import (
    dequant_swiglu_quant,
    experts_swiglu_quant,
    swiglu_mx_quant,
    swiglu_quant,
)
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.gated_units import IS_SILU
from pytest_fusionscope.catalogue.motifs.gelu import gelu_form
from pytest_fusionscope.catalogue.operands import FLOATS, Need, Operands, UnrecordedError, caveat, floating
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Expr, Value, mul, op


def _swiglu(*operands: Expr) -> Expr:
    return quantised(op("swiglu", *operands).named("swiglu"))


def _packed_within(limit: int) -> Need:
    return Need(
        lambda m: 2 * m.width("swiglu") <= limit,
        f"gate and up together may be {limit:,} wide at most",
        f"gate and up together are wider than {limit:,}",
    )


def _is_silu(m: Operands) -> bool:
    written_out = m["swiglu"].inner
    return written_out is None or IS_SILU.holds(written_out)


def _has_small_experts(m: Operands) -> bool:
    x, weight = (m["experts"].read(place).shape for place in (0, 1))
    if not (x and weight):
        raise UnrecordedError
    return x[-1] < 65536 and math.prod(weight[:-2]) <= 1024


def _gelu_quant(m: Operands, s: Draft) -> str:
    dtype = dtype_of(m["x"])
    keywords: dict[str, str | None] = {"approximate": gelu_form(m, s, "approximate", "none", "tanh")}
    if is_dynamic(m):
        results, keywords["quant_mode"] = "y, y_scale", '"dynamic"'
        if smooth := dynamic_quantiser(m, s).smooth:
            wanted = dtype if smooth.dtype == dtype else "float32"
            keywords["input_scale"] = smooth.prepared(s, smooth.cast(smooth.flat(), wanted))
    else:
        results, keywords["quant_mode"], quantiser = "y, _", '"static"', static_quantiser(m, s)
        # The two must have one dtype, which is x's or fp32.
        wanted = dtype if quantiser.divides is False and quantiser.scale.dtype == dtype else None
        keywords["input_scale"] = quantiser.scale.prepared(s, quantiser.factor(s, wanted or "float32"))
        if quantiser.zero_point and (code := quantiser.zero_point_in(s, wanted or "float32")):
            keywords["input_offset"] = quantiser.zero_point.prepared(s, code)
    return f"{results} = {called('torch_npu.npu_gelu_quant', 'x', **keywords, dst_type=result_type(m, s))}"


_SWIGLU_NEEDS = (keeps_the_rows_of("swiglu"), IS_SILU._replace(holds=_is_silu))
_HAS_ROWS = Need(lambda m: len(m.shape("swiglu")) > 1, "", "the input is one row with no batch axis")
_SWIGLU = Motif("activation+quantise", (_swiglu(),), quantises)
# The int32 result of a quantised MatMul, times the weight's scale and the activation's.
_DEQUANTISED = mul(mul(op("cast", Value("x")), Value("first_factor")), Value("second_factor"))
_operator = partial(ReadyMade, backward=False)

ENTRIES = (
    _operator(
        "GroupedMatmulSwigluQuant",
        Motif("experts+SwiGLU+quantise", (_swiglu(op("groupedmatmul").named("experts")),), quantises),
        (
            Need(
                lambda m: m.inputs("experts")[0].dtype not in FLOATS,
                "",
                "the experts' input is not quantised",
            ),
            Need(
                lambda m: all(each.dtype == "INT8" for each in m.inputs("experts")[:2]),
                "the experts' input and weights must be int8",
                "the experts' input and weights are not both int8",
            ),
            _packed_within(10240),
            Need(
                _has_small_experts,
                "there may be 1,024 experts at most, with rows under 65,536 wide",
                "there are over 1,024 experts, or their rows are 65,536 wide or more",
            ),
            *_SWIGLU_NEEDS,
            caveat(
                "on A2 and A3 the weight must be in the NZ format, as npu_format_cast(weight, 29) gives it",
                lambda m: (
                    m.chips != (Chip.ASCEND_950,) and all("NZ" not in t.layout for t in m.inputs("experts"))
                ),
            ),
        ),
        "torch_npu.npu_grouped_matmul_swiglu_quant_v2",
        chips("950 A3 A2"),
        write=experts_swiglu_quant,
        variant=is_dynamic,
        follows_views=True,
        since=release("7.3.0"),
    ),
    # Its limit on the width holds only with group_index, which we do not pass.
    _operator(
        "DequantSwigluQuant",
        Motif(
            "dequantise+SwiGLU+quantise",
            (_swiglu(_DEQUANTISED),),
            lambda m: quantises(m) and m.tensor("x").dtype == "INT32",
        ),
        (*_SWIGLU_NEEDS, Need(lambda m: m.dtype("x") == "INT32", "x must be int32", "x is not int32")),
        "torch_npu.npu_dequant_swiglu_quant",
        chips("950 A3 A2"),
        write=dequant_swiglu_quant,
        variant=is_dynamic,
        follows_views=True,
        since=release("7.0.0"),
    ),
    _operator(
        "SwiGluQuant",
        _SWIGLU,
        (_packed_within(8192), _HAS_ROWS, *_SWIGLU_NEEDS),
        "torch_npu.npu_swiglu_quant",
        chips("950 A3 A2"),
        write=swiglu_quant,
        variant=is_static_or_dynamic,
        since=release("7.2.0"),
    ),
    _operator(
        "SwigluMxQuant",
        _SWIGLU,
        (_HAS_ROWS, *_SWIGLU_NEEDS),
        "torch_npu.npu_swiglu_mx_quant",
        chips("950"),
        write=swiglu_mx_quant,
        variant=is_mx,
        since=release("26.0.0"),
    ),
    _operator(
        "GeluQuant",
        Motif("activation+quantise", (quantised(op("gelu", Value("x")).named("gelu")),), quantises),
        (floating("x"), keeps_the_rows_of("gelu")),
        "torch_npu.npu_gelu_quant",
        chips("950 A3 A2"),
        write=_gelu_quant,
        variant=is_static_or_dynamic,
        since=release("26.0.0"),
    ),
    Motif("activation+quantise", (quantised(op("@activation")),), quantises),
)
