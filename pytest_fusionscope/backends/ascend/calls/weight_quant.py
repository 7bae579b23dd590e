"""A MatMul whose int8 weight is dequantised in each step."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.quant_tables import Table, dtype_of, recorded_call, table
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.linear import projection_of
from pytest_fusionscope.catalogue.motifs.matmul_add import adds_a_bias
from pytest_fusionscope.catalogue.operands import Bound, Need, Operands, half_precision, no_bf16_on_310p
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Value, add, either, mul, op, scale, sub

_LONGEST_AXIS, _GROUP_MULTIPLE = 65535, 32
_REARRANGED = "the weight is sliced or reordered on its way to the MatMul"

_WIDENED = op("cast", Value("weight"))
_CENTRED = either(sub(_WIDENED, Value("zero_point")), add(_WIDENED, Value("offset")), _WIDENED)
_DEQUANTISED = either(
    op("ascendantiquant antiquant", Value("weight")).named("dequantiser"),
    mul(_CENTRED, Value("scale")).named("dequantiser"),
    scale(_WIDENED).named("dequantiser"),
)
_MATMUL = op("plain_matmul", Value("x"), _DEQUANTISED).named("matmul")


def _is_of_int8(m: Operands) -> bool:
    """Without dtypes it looks like the end of a norm, which is a Cast and a Mul before a MatMul too."""
    if m["weight"].dtype != "INT8":
        return False
    return not m.has("addend") or (
        adds_a_bias(m) and m.width("addend") == m.width("matmul") and len(m.inputs("matmul")) == 2
    )


class WeightLayout(NamedTuple):
    # The weight is [out, in], as in nn.Linear. With groups it is [out, groups, size] or [groups, size, out].
    is_out_first: bool
    # How many inputs share a scale. 0 if all do.
    group_size: int = 0


def _layouts(weight: tuple[int, ...], scales: tuple[int, ...], out: int) -> list[WeightLayout]:
    """The readings of these shapes in which no two outputs share a scale, unless all do."""
    scales = (1,) * (len(weight) - len(scales)) + scales
    is_single, found = math.prod(scales) == 1, []
    if len(weight) == 2:
        if weight[0] == out and (is_single or scales == (out, 1)):
            found.append(WeightLayout(True))
        if weight[1] == out and (is_single or scales == (1, out)):
            found.append(WeightLayout(False))
    elif len(weight) == 3:
        if weight[0] == out and scales == (*weight[:2], 1):
            found.append(WeightLayout(True, weight[2]))
        if weight[2] == out and scales == (weight[0], 1, out):
            found.append(WeightLayout(False, weight[1]))
    return found


def _is_transposed(weight: RecordedTensor, s: Draft) -> bool:
    """Between the dequantiser and the MatMul, which reads `weight`."""
    turns = 0
    while maker := weight.maker:
        if not weight.is_as_written:
            if len(weight.shape) != 2 or not weight.swapped().is_as_written:
                s.refuse(_REARRANGED)
            turns += 1
        if not maker.is_copy:
            break
        weight = maker.inputs[0]
    if turns > 1:
        s.refuse(_REARRANGED)
    return turns == 1


def _layout(m: Operands, s: Draft, scales: Table) -> WeightLayout:
    found = _layouts(m.shape("dequantiser"), scales.shape or (), m.width("matmul"))
    if projection := projection_of(m["matmul"].recorded):
        is_transposed = _is_transposed(projection.weight, s)
        found = [each for each in found if each.is_out_first == is_transposed]
    if not found:
        s.refuse("the weight's scales are not for each output, or for each output and group of inputs")
    if not projection and m.size("weight") == m.width("matmul") ** 2:
        axes = "[out, in]" if found[0].is_out_first else "[in, out]"
        s.condition(f"the weight is square, and must be {axes}, with its scales for the outputs")
    size = found[0].group_size
    if size % _GROUP_MULTIPLE or size == m.size("weight") // m.width("matmul"):
        s.refuse("its groups must be a multiple of 32 long, and there must be several")
    return found[0]


def _scale_and_offset(m: Operands, s: Draft) -> tuple[Table, Table | None]:
    """The offset is added, or under the name `zero_point` subtracted."""
    kernel = m["dequantiser"]
    if m.has("scale"):
        name = next((each for each in ("zero_point", "offset") if m.has(each)), None)
        return table(s, "scale", m["scale"]), table(s, name, m[name]) if name else None
    if "scale" in kernel.words:
        return _single_scale(kernel, s), None
    if call := recorded_call(kernel, s, "npu_anti_quant"):
        offset = call.tensor("offset")
        scales = table(s, "scale", call.tensor("scale") or kernel.read(1))
        return scales, table(s, "offset", offset) if offset else None
    if len(kernel.reads) < 2:
        s.refuse("the capture does not show the dequantiser's scale")
    scales = table(s, "scale", kernel.read(1))
    return scales, table(s, "offset", kernel.read(2)) if len(kernel.reads) > 2 else None


def _single_scale(kernel: Bound, s: Draft) -> Table:
    if "div" in kernel.words:
        s.refuse("the weight is divided by its scale")
    given = [each for each in kernel.recorded.inputs if each.view.elements == 1] if kernel.recorded else []
    if given:
        return table(s, "scale", given[0])
    number = s.number("scale", kernel.factor, "the one number by which the weight is multiplied")
    s.once(f"weight_scale = torch.as_tensor({number}, device=weight.device)")
    return Table("weight_scale", ())


def _for_the_call(s: Draft, source: Table, layout: WeightLayout, dtype: str | None) -> str:
    """[1], [out] or [groups, out]."""
    code = source.flat()
    if layout.group_size:
        code = f"{source.name}.squeeze(-1).t()" if layout.is_out_first else f"{source.name}.squeeze(1)"
    code = source.cast(code, dtype)
    return source.prepared(s, f"-{code}" if source.name == "zero_point" else code)


def _matrix(m: Operands, s: Draft, layout: WeightLayout) -> str:
    """The int8 weight, as [in, out]."""
    out = m.width("matmul")
    stored = (out, m.size("weight") // out) if layout.is_out_first else (m.size("weight") // out, out)
    code, shape = "weight", m["weight"].seen.shape if m["weight"].seen else m.shape("weight")
    if layout.group_size and shape == m.shape("dequantiser"):
        code += ".flatten(1)" if layout.is_out_first else ".flatten(0, 1)"
    elif shape != stored:
        s.refuse(_REARRANGED)
    return f"{code}.t()" if layout.is_out_first else code


def _bias(m: Operands, s: Draft) -> Table | None:
    matmul = m["matmul"]
    if m.has("addend"):
        return table(s, "bias", m["addend"])
    if projection := projection_of(matmul.recorded):
        return table(s, "bias", projection.bias) if projection.bias else None
    if len(matmul.reads) > 2 and matmul.read(2).shape != m.shape("matmul")[-1:]:
        s.refuse("the MatMul adds more than a bias")
    if len(matmul.reads) > 2:
        s.condition("the MatMul must not scale its product or its bias (alpha and beta)")
    return table(s, "bias", matmul.read(2)) if len(matmul.reads) > 2 else None


def _write(m: Operands, s: Draft) -> str:
    matmul, dtype = m["matmul"], dtype_of(m["matmul"])
    projection = projection_of(matmul.recorded)
    if matmul.recorded and matmul.recorded.names_its_tensors and not projection:
        s.refuse("the MatMul scales its result, or adds more than a bias")
    if any(read.is_rearranged for step in m.steps if step.name != "matmul" for read in step.reads):
        s.refuse("a result is sliced or transposed on its way")
    if projection:
        s.take("x", projection.x.reshaped(-1, projection.x.shape[-1]))
    (scales, offset), bias = _scale_and_offset(m, s), _bias(m, s)
    if offset and offset.shape != scales.shape:
        s.refuse("the weight's scale and offset differ in shape")
    layout = _layout(m, s, scales)
    if scales.dtype not in (dtype, None):
        s.condition(f"the call takes the scale in {dtype}, so it is rounded before it meets the weight")
    bias_dtype = "float32" if dtype == "bfloat16" else dtype
    call = called(
        "torch_npu.npu_weight_quant_batchmatmul",
        *("x", _matrix(m, s, layout), _for_the_call(s, scales, layout, dtype)),
        antiquant_offset=_for_the_call(s, offset, layout, dtype) if offset else None,
        bias=bias.prepared(s, bias.cast(bias.flat(), bias_dtype)) if bias else None,
        antiquant_group_size=str(layout.group_size) if layout.group_size else None,
    )
    s.give("y", m["result"], matmul.dtype)
    axes = "[out, in], as in nn.Linear" if layout.is_out_first else "[in, out]"
    if layout.group_size and len(m.shape("weight")) == 3:
        axes = "[out, groups, group size]" if layout.is_out_first else "[groups, group size, out]"
    return f"# x is [rows, in], and the int8 weight is {axes}.\ny = {call}"


ENTRIES = (
    ReadyMade(
        "WeightQuantBatchMatmulV2",
        Motif("dequantise+MatMul", (add(_MATMUL, Value("addend")), _MATMUL), _is_of_int8),
        (
            half_precision("matmul"),
            no_bf16_on_310p("matmul"),
            Need(
                lambda m: max(m.width("matmul"), m.size("weight") // m.width("matmul")) <= _LONGEST_AXIS,
                "each axis of the weight may be 65,535 long at most",
                "an axis of the weight is longer than 65,535",
            ),
        ),
        "torch_npu.npu_weight_quant_batchmatmul",
        chips("950 A3 A2 310P"),
        backward=False,
        write=_write,
        follows_views=True,
        follows_rows=True,
        since=release("6.0.0"),
    ),
)
