"""The calls for a SwiGLU whose result is quantised, with the dequantisation or the experts before it."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.gate_and_up import GateUp, gate_and_up
from pytest_fusionscope.backends.ascend.calls.quant_tables import Table, dtype_of, recorded_call, table
from pytest_fusionscope.backends.ascend.calls.quantiser import (
    dynamic_quantiser,
    is_dynamic,
    mx_keywords,
    result_type,
    static_quantiser,
)
from pytest_fusionscope.catalogue.operands import HALVES, Bound, Operands
from pytest_fusionscope.catalogue.recorded import Recorded, halves_of
from pytest_fusionscope.catalogue.snippets import Draft, called

_NOT_THE_LAST_AXIS = "gate and up are not the halves of the last axis"


def _require_last_axis(swiglu: Bound, s: Draft) -> None:
    """For a SwiGlu kernel, which activates the first half of any axis."""
    recorded_call(swiglu, s, "npu_swiglu")
    packed, dim = swiglu.read(0).shape, swiglu.argument("dim", default=-1)
    if packed and swiglu.shape:
        if packed[-1] != 2 * swiglu.shape[-1]:
            s.refuse(_NOT_THE_LAST_AXIS)
    elif dim != -1:
        s.condition("SwiGlu must halve the last axis")


def _gate_and_up(m: Operands, s: Draft) -> GateUp:
    swiglu = m["swiglu"]
    if not swiglu.inner:
        _require_last_axis(swiglu, s)
        return GateUp("", s.take("gate_up", swiglu.read(0)), swiglu.read(0).dtype)
    packed = gate_and_up(swiglu.inner, s, gate_first=False)
    if packed.dim != "-1":
        s.refuse(_NOT_THE_LAST_AXIS)
    return packed


def _gate_is_first(m: Operands, s: Draft, source: str) -> bool | None:
    """For an operator that also replaces `source`, whose rows must hold the gate and up."""
    swiglu, made = m["swiglu"], m[source].shape
    if swiglu.inner and not swiglu.inner.has("packed"):
        s.refuse("gate and up come from two MatMuls, whose weights must first be packed into one")
    if made and swiglu.shape and made[-1] != 2 * swiglu.shape[-1]:
        s.refuse(_NOT_THE_LAST_AXIS)
    # A SwiGLU that is written out takes its halves, which are checked below.
    if any(read.is_rearranged for step in m.steps if not step.inner for read in step.reads):
        s.refuse("a result is sliced or transposed on its way")
    if not swiglu.inner:
        _require_last_axis(swiglu, s)
        return True
    gate, up = (swiglu.inner[name].seen for name in ("gate_half", "up_half"))
    if not (gate and up):
        s.condition("gate and up must be the two halves of each row, and not every other element")
        return None
    halves = halves_of(gate.before_copies(), up.before_copies())
    if not halves or halves.interleaved or halves.axis != -1 or not halves.whole.is_as_written:
        s.refuse(_NOT_THE_LAST_AXIS)
    return halves.in_order


def _as_row(s: Draft, source: Table, code: str | None = None) -> str:
    """In fp32, as the table of a single group. One number for the group stays a vector."""
    code = code or source.cast(source.flat(), "float32")
    return source.prepared(s, code if source.size == 1 else f"{code}.view(1, -1)")


def swiglu_quant(m: Operands, s: Draft) -> str:
    packed = _gate_and_up(m, s)
    result_type(m, s, takes_float8=False)
    keywords = _dynamic_keywords(m, s) if is_dynamic(m) else _static_keywords(m, s)
    call = called("torch_npu.npu_swiglu_quant", packed.code, activate_left=packed.left, **keywords)
    if not is_dynamic(m):
        return f"{packed.lines}y, _ = {call}"
    return (
        f"{packed.lines}y, inverse_scale = {call}\n"
        "y_scale = inverse_scale.reciprocal()  # it gives 127 / max, and npu_dynamic_quant max / 127"
    )


def _dynamic_keywords(m: Operands, s: Draft) -> dict[str, str]:
    smooth, groups = dynamic_quantiser(m, s, takes_groups=True)
    keywords = {"quant_mode": "1"}
    if smooth and groups:
        keywords["smooth_scales"] = smooth.prepared(s, smooth.cast(smooth.name, "float32"))
        keywords |= {"group_index": groups.name, "group_list_type": "0"}
    elif smooth:
        keywords["smooth_scales"] = _as_row(s, smooth)
    return keywords


def _static_keywords(m: Operands, s: Draft) -> dict[str, str]:
    quantiser = static_quantiser(m, s)
    scales = _as_row(s, quantiser.scale, quantiser.factor(s, "float32"))
    if quantiser.zero_point:
        offsets = _as_row(s, quantiser.zero_point)
    else:  # the static mode cannot do without
        offsets = "no_zero_point"
        s.once(f"{offsets} = torch.zeros_like({scales})")
    return {"quant_mode": "0", "smooth_scales": scales, "offsets": offsets}


def swiglu_mx_quant(m: Operands, s: Draft) -> str:
    packed = _gate_and_up(m, s)
    if packed.dtype is None:
        s.condition("gate_up must be fp16 or bf16")
    elif packed.dtype not in (*HALVES, "float16", "bfloat16"):
        s.refuse("the input is not fp16 or bf16")
    call = called(
        "torch_npu.npu_swiglu_mx_quant", packed.code, activate_left=packed.left, **mx_keywords(m, s)
    )
    return f"{packed.lines}y, y_scale = {call}"


def _two_scales(m: Operands, s: Draft) -> tuple[Table, Table]:
    """The weight's and the tokens', whichever the code multiplies by first."""
    shape, factors = m["x"].shape, [m["first_factor"], m["second_factor"]]
    if not (shape and all(each.shape for each in factors)):
        s.condition("the two Muls must be by a scale for each column and a scale for each row")
        return Table("weight_scale"), Table("x_scale")
    for columns, rows in (("first_factor", "second_factor"), ("second_factor", "first_factor")):
        if m.is_row_vector(columns, "x") and m.is_row_statistic(rows, "x") and m.width(rows) == 1:
            for name in ("first_factor", "second_factor"):
                if (seen := m[name].seen) and seen.view.elements != m.size(name):
                    s.refuse("a scale is expanded before it is applied")
            return table(s, "weight_scale", m[columns]), table(s, "x_scale", m[rows])
    s.refuse("the two Muls are not by a scale for each column and a scale for each row")


def dequant_swiglu_quant(m: Operands, s: Draft) -> str:
    left = _gate_is_first(m, s, "x")
    (weight_scale, x_scale), smooth = _two_scales(m, s), dynamic_quantiser(m, s).smooth
    call = called(
        "torch_npu.npu_dequant_swiglu_quant",
        "x" if len(m["x"].shape or ()) == 2 else "x.flatten(0, -2)",
        weight_scale=_as_row(s, weight_scale),
        activation_scale=x_scale.cast("x_scale.reshape(-1, 1)", "float32"),
        quant_scale=_as_row(s, smooth) if smooth else None,
        activate_left=s.number(
            "gate_is_first", left, "True if the first half is activated, and False if the second"
        ),
        quant_mode="1",
        dst_type=result_type(m, s),
    )
    code = f"# x is the MatMul's int32 result, and x_scale has a value for each row.\ny, y_scale = {call}"
    if len(m["x"].shape or ()) != 2:
        code += "\ny, y_scale = y.view(*x.shape[:-1], -1), y_scale.view(x.shape[:-1])"
    return code


def _take_recorded_experts(call: Recorded, s: Draft) -> None:
    names = {"x": "x", "weight": "weight", "scale": "weight_scale", "per_token_scale": "x_scale"}
    names["group_list"] = "group_list"
    given = [each.view.argument for each in call.inputs]
    if "bias" in given:
        s.refuse("the experts have a bias")
    if sorted(given) != sorted(names) or call.argument("act_type", default=0) != 0:
        s.refuse(
            "the experts do not take just one stacked weight, with scales for its columns and the tokens"
        )
    for argument, name in names.items():
        s.take(name, call.tensor(argument))
    weight, scale = call.tensor("weight"), call.tensor("scale")
    if weight and scale and ("float" not in scale.view.dtype or scale.shape != weight.shape[::2]):
        s.refuse("the weight's scale is not one float for each expert and column")


def _check_listed_experts(experts: Bound, s: Draft) -> None:
    """After x and the weight, only the bias and the weight's scale have two axes."""
    tables = [each for each in (experts.inputs or ())[2:] if len(each.shape or ()) > 1]
    if len(tables) > 1:
        s.refuse("the experts have a bias")
    if any("INT" in each.dtype for each in tables):
        s.refuse("the weight's scale is not one float for each expert and column")
    if not tables or len(experts.inputs or ()) < 5:
        s.condition("the experts must have a float weight_scale, a per_token_scale and no bias")
    s.condition("the GroupedMatmul must apply no activation of its own (act_type)")


def experts_swiglu_quant(m: Operands, s: Draft) -> str:
    experts, left = m["experts"], _gate_is_first(m, s, "experts")
    if left is None:
        s.condition("the gate must be the first half; if not, swap the halves of weight and of weight_scale")
    elif not left:
        s.refuse("it activates the first half, and the code the second")
    if call := recorded_call(experts, s, "npu_grouped_matmul"):
        _take_recorded_experts(call, s)
    else:
        _check_listed_experts(experts, s)
    if dynamic_quantiser(m, s).smooth:
        s.refuse("the quantiser has smooth scales")
    if dtype_of(experts) == "int32":
        s.refuse("the experts' result is not scaled")
    result_type(m, s, takes_float8=False)
    list_type = s.number(
        "group_list_type",
        experts.argument("group_list_type", default=0),
        "what npu_grouped_matmul is given: 0, its default, for running sums, and 1 for counts",
    )
    arguments = f"x, [weight], [weight_scale], x_scale, group_list, group_list_type={list_type}"
    return (
        "# weight is [experts, in, out], weight_scale is [experts, out], and x_scale is per token.\n"
        f"y, y_scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2({arguments})"
    )
