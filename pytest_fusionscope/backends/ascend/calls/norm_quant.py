"""A norm whose result is quantised."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.backends.ascend.calls.add_norm import RESIDUAL_NEEDS, addends
from pytest_fusionscope.backends.ascend.calls.modulation import ADA_LAYER_NORM, MODULATION_NEEDS
from pytest_fusionscope.backends.ascend.calls.quant_tables import Table, dtype_of
from pytest_fusionscope.backends.ascend.calls.quantiser import (
    dynamic_quantiser,
    has_one_scale,
    is_dynamic,
    is_mx,
    is_static,
    is_static_or_dynamic,
    keeps_the_rows_of,
    mx_keywords,
    quantised,
    quantises,
    result_type,
    static_quantiser,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.add_norm import ADD_LAYER_NORM, ADD_RMS_NORM, keeps_its_rows
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, require_one_axis
from pytest_fusionscope.catalogue.operands import (
    HALVES,
    Need,
    Operands,
    at_most_wide,
    floating,
    half_precision,
    no_bf16_on_310p,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Expr, Value, either, op

# For each dtype of x, those of the scale and the zero point that npu_add_rms_norm_quant takes on every chip.
_TABLE_DTYPES = {"float16": ("float32", "int32"), "bfloat16": ("bfloat16", "bfloat16")}


def _motif(name: str, norm: Expr) -> Motif:
    return Motif(name, (quantised(norm),), lambda m: quantises(m) and keeps_its_rows(m), returns=("sum",))


def _as_wide_as_x(m: Operands, s: Draft, source: Table, code: str) -> str:
    if source.size == 1:
        code += f".repeat({(m['norm'].shape or ('x.shape[-1]',))[-1]})"
    return source.prepared(s, code)


def _add_rms_norm_quant(m: Operands, s: Draft) -> str:
    norm, (both, dtype), quantiser = m["norm"], addends(m, s), static_quantiser(m, s)
    scale_dtype, zero_dtype = _TABLE_DTYPES.get(dtype_of(norm) or "", (None, None))
    if scale_dtype is None or quantiser.scale.shape is None:
        s.condition(
            "scale and zero_point must be as wide as weight: fp32 and int32 if x is fp16, and else bf16"
        )
    scale = _as_wide_as_x(m, s, quantiser.scale, quantiser.scale_in(s, scale_dtype))
    zero_point = "None"
    if quantiser.zero_point and (code := quantiser.zero_point_in(s, zero_dtype)):
        zero_point = _as_wide_as_x(m, s, quantiser.zero_point, code)
    if not quantiser.divides:  # an older CANN can only divide
        s.needs_release(release("7.2.0"))
    call = called(
        "torch_npu.npu_add_rms_norm_quant",
        *(both, norm_weight(norm, s, dtype), scale, zero_point),
        epsilon=epsilon(norm, s),
        div_mode=s.number(
            "div_mode",
            quantiser.divides,
            "True if the quantiser divides by its scale, and False if it multiplies",
        ),
        dst_type=result_type(m, s),
    )
    return f"y, _, residual = {call}"


def _add_rms_norm_dynamic_quant(m: Operands, s: Draft) -> str:
    norm, (both, dtype), smooth = m["norm"], addends(m, s), dynamic_quantiser(m, s).smooth
    call = called(
        "torch_npu.npu_add_rms_norm_dynamic_quant",
        *(both, norm_weight(norm, s, dtype)),
        smooth_scale1=smooth.prepared(s, smooth.cast(smooth.flat(), dtype_of(norm))) if smooth else None,
        epsilon=epsilon(norm, s),
        output_mask="[True, False]",
        y_dtype=result_type(m, s),
    )
    return f"y, _, residual, y_scale, _ = {call}"


def _add_rms_norm_mx_quant(m: Operands, s: Draft) -> str:
    norm, (both, dtype) = m["norm"], addends(m, s)
    function, weight = "torch_npu.npu_add_rms_norm_dynamic_mx_quant", norm_weight(norm, s, dtype)
    call = called(function, both, weight, epsilon=epsilon(norm, s), **mx_keywords(m, s))
    return f"y, residual, y_scale, _ = {call}"


def _x_and_weight(m: Operands, s: Draft) -> tuple[str, str]:
    require_one_axis(m["norm"], s)
    return "x", norm_weight(m["norm"], s, m["x"].dtype)


def _rms_norm_quant(m: Operands, s: Draft) -> str:
    (x, weight), quantiser, dtype = _x_and_weight(m, s), static_quantiser(m, s), dtype_of(m["x"])
    if dtype is None:
        s.condition("weight and scale must have x's dtype")
    s.once(f"no_bias = torch.zeros_like({weight})")
    scale = quantiser.scale.prepared(s, quantiser.factor(s, dtype))
    if quantiser.zero_point and (code := quantiser.zero_point_in(s, "int8")):
        zero_point = quantiser.zero_point.prepared(s, code)
    else:
        zero_point = "no_zero_point"
        s.once(f"{zero_point} = torch.zeros(1, dtype=torch.int8, device=no_bias.device)")
    call = called(
        "torch_npu.npu_rms_norm_quant",
        *(x, weight, "no_bias", scale, zero_point),
        epsilon=epsilon(m["norm"], s),
        dst_dtype=result_type(m, s),
    )
    return f"y = {call}"


def _rms_norm_mx_quant(m: Operands, s: Draft) -> str:
    function = "torch_npu.npu_rms_norm_dynamic_mx_quant"
    call = called(function, *_x_and_weight(m, s), epsilon=epsilon(m["norm"], s), **mx_keywords(m, s))
    return f"y, y_scale, _ = {call}"


def _quantises_the_norm(m: Operands) -> bool:
    """AddRmsNorm's sum has the shape of its norm."""
    read = m["quantiser"].read(0).seen
    return read is None or all(slot == 0 for _, slot in read.before_copies().view.writers)


_ADD_RMS = _motif("Add+norm+quantise", either(ADD_RMS_NORM, op("addrmsnorm").named("norm")))
_RMS = _motif("norm+quantise", op("rmsnorm", Value("x")).named("norm"))
_NORM_NEEDS = (
    keeps_the_rows_of("norm"),
    Need(_quantises_the_norm, "", "the quantiser does not read the norm"),
)
_ADD_NEEDS = (
    *RESIDUAL_NEEDS,
    half_precision("norm"),
    Need(lambda m: not m.has("sum") or m["sum"].dtype in (*HALVES, None), "", "the sum is not fp16 or bf16"),
    *_NORM_NEEDS,
)
_RMS_NEEDS = (half_precision("x"), *_NORM_NEEDS)
_operator = partial(ReadyMade, backward=False)

ENTRIES = (
    _operator(
        "AddRmsNormQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_quant",
        chips("950 A3 A2 310P"),
        write=_add_rms_norm_quant,
        variant=is_static,
        since=release("7.1.0"),
    ),
    _operator(
        "AddRmsNormDynamicQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_dynamic_quant",
        chips("950 A3 A2"),
        write=_add_rms_norm_dynamic_quant,
        variant=is_dynamic,
        since=release("7.2.0"),
    ),
    _operator(
        "AddRmsNormDynamicMxQuant",
        _ADD_RMS,
        _ADD_NEEDS,
        "torch_npu.npu_add_rms_norm_dynamic_mx_quant",
        chips("950"),
        write=_add_rms_norm_mx_quant,
        variant=is_mx,
        since=release("26.0.0"),
    ),
    _operator(
        "AddLayerNormQuant",
        _motif("Add+norm+quantise", either(ADD_LAYER_NORM, op("addlayernorm").named("norm"))),
        (*RESIDUAL_NEEDS, *_NORM_NEEDS),
        None,
        chips("950 A3 A2"),
        variant=is_static_or_dynamic,
    ),
    _operator(
        "AdaLayerNormQuant",
        _motif("norm+scale+shift+quantise", ADA_LAYER_NORM),
        (*MODULATION_NEEDS, *_NORM_NEEDS),
        None,
        chips("950 A3 A2"),
        variant=is_dynamic,
    ),
    _operator(
        "RmsNormQuant",
        _RMS,
        (
            *_RMS_NEEDS,
            no_bf16_on_310p("x"),
            Need(has_one_scale, "the scale must be one scalar", "the scale is not one scalar"),
        ),
        "torch_npu.npu_rms_norm_quant",
        chips("950 A3 310B A2 310P"),
        write=_rms_norm_quant,
        variant=is_static,
        since=release("7.2.0"),
    ),
    _operator(
        "RmsNormDynamicQuant",
        _RMS,
        (*_RMS_NEEDS, at_most_wide("norm", 8192)),
        None,
        chips("A3 A2"),
        variant=is_dynamic,
    ),
    _operator(
        "RmsNormDynamicMxQuant",
        _RMS,
        _RMS_NEEDS,
        "torch_npu.npu_rms_norm_dynamic_mx_quant",
        chips("950"),
        write=_rms_norm_mx_quant,
        variant=is_mx,
        since=release("26.0.0"),
    ),
    _operator(
        "LayerNormQuant",
        _motif("norm+quantise", op("layernorm").named("norm")),
        (floating("norm"), *_NORM_NEEDS),
        None,
        chips("950 A3 A2 310P"),
        variant=is_static,
    ),
    _motif("norm+quantise", op("@norm")),
)
