"""The quantiser that a fused operator takes in. Static, dynamic and MX ones need different operators."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.quant_tables import Table, dtype_of, recorded_call, table
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.operands import Need, Operands
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import Expr, op

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# FP4 has no dtype in torch. By the capture's name, and by the number that npu_dynamic_mx_quant is given.
_FLOAT4 = {
    **dict.fromkeys(("FLOAT4_E2M1", 296), "torch_npu.float4_e2m1fn_x2"),
    **dict.fromkeys(("FLOAT4_E1M2", 297), "torch_npu.float4_e1m2fn_x2"),
}
_MX_DEFAULT_TYPE, _MX_BLOCK = 296, 32


def quantised(inner: Expr) -> Expr:
    return op("@quantise", inner).named("quantiser")


def quantises(m: Operands) -> bool:
    """The family also holds the dequantisers."""
    return not any(
        word.startswith(("anti", "ascendanti")) or "dequant" in word for word in m.bound["quantiser"].words
    )


def is_static(m: Operands) -> bool:
    return m.has("quantiser", "static_quant")


def is_dynamic(m: Operands) -> bool:
    return m.has("quantiser", "dynamicquant")


def is_mx(m: Operands) -> bool:
    return m.has("quantiser", "dynamicmxquant")


def is_static_or_dynamic(m: Operands) -> bool:
    return is_static(m) or is_dynamic(m)


def has_one_scale(m: Operands) -> bool:
    return all(tensor.elements == 1 for tensor in m.inputs("quantiser")[1:])


def keeps_the_rows_of(name: str) -> Need:
    """Heads are often joined on the way to the quantiser. Only a single static scale is blind to that."""

    def holds(m: Operands) -> bool:
        rows = m.inputs("quantiser")[0].shape or ()
        return rows[-1:] == m.shape(name)[-1:] or (is_static(m) and has_one_scale(m))

    return Need(
        holds,
        "the quantiser must take the rows as they are, with no reshape that changes their width",
        "the quantiser takes rows of another width",
    )


def result_type(m: Operands, s: Draft, *, takes_float8: bool = True) -> str | None:
    """For a static or a dynamic quantiser: the argument that names its dtype. None for int8, the default."""
    dtype = dtype_of(m["quantiser"])
    s.give("y", m["result"])
    if dtype is None:
        s.condition("the quantiser must give int8")
    elif dtype in _FLOAT8 and takes_float8:
        s.needs_release(release("26.0.0"))
        return f"torch.{dtype}"
    elif dtype != "int8":
        s.refuse("the result is not int8" + " or FP8" * takes_float8)
    return None


class StaticQuantiser(NamedTuple):
    """round(x * scale + zero_point), or round(x / scale + zero_point)."""

    scale: Table
    zero_point: Table | None
    # None for a kernel whose name does not tell.
    divides: bool | None

    def factor(self, s: Draft, dtype: str | None) -> str:
        """The vector by which it multiplies, for an operator that cannot divide."""
        if self.divides is None:
            s.condition("scale is what the quantiser multiplies by: if it divides, pass the reciprocal")
        if not self.divides:
            return self.scale_in(s, dtype)
        # The reciprocal is taken in fp32, and seldom has an exact value in a narrower dtype.
        inverse = self.scale._replace(dtype="float32")
        _note_rounding(s, inverse, dtype)
        return inverse.cast(f"{self.scale.cast(self.scale.flat(), 'float32')}.reciprocal()", dtype)

    def scale_in(self, s: Draft, dtype: str | None) -> str:
        _note_rounding(s, self.scale, dtype)
        return self.scale.cast(self.scale.flat(), dtype)

    def zero_point_in(self, s: Draft, dtype: str | None) -> str | None:
        if self.zero_point is None:
            return None
        has = self.zero_point.dtype or ""
        if dtype == "int8" and has != "int8":
            s.condition("zero_point must hold whole numbers from -128 to 127, as the call takes it in int8")
        elif dtype == "int32" and "int" not in has:
            s.condition("zero_point must hold whole numbers, as the call takes it in int32")
        return self.zero_point.cast(self.zero_point.flat(), dtype)


def _note_rounding(s: Draft, scale: Table, dtype: str | None) -> None:
    if dtype in ("float16", "bfloat16") and scale.dtype != dtype:
        s.condition(f"the call takes the scale in {dtype}, which may move a result by one step")


def static_quantiser(m: Operands, s: Draft) -> StaticQuantiser:
    """Binds `scale` and `zero_point`."""
    kernel = m["quantiser"]
    if call := recorded_call(kernel, s, "npu_quantize"):
        scale = table(s, "scale", call.tensor("scales") or kernel.read(1))
        given = call.tensor("zero_points")
        zero_point = table(s, "zero_point", given) if given else None
    elif len(kernel.inputs or ()) > 1:
        scale = table(s, "scale", kernel.read(1))
        zero_point = table(s, "zero_point", kernel.read(2)) if len(kernel.reads) > 2 else None
    else:  # no shapes, or a kernel that has them as attributes
        s.condition(
            "scale and zero_point are the quantiser's, as vectors; if it has no zero point, use zeros"
        )
        scale, zero_point = Table("scale"), Table("zero_point")
    # AscendQuant multiplies, and Quantize divides.
    by_name = False if "ascendquant" in kernel.words else True if "quantize" in kernel.words else None
    divides = kernel.argument("div_mode", default=True)
    quantiser = StaticQuantiser(scale, zero_point, by_name if divides is None else bool(divides))
    if scale.size != 1:
        _require_last_axis(m, s, quantiser)
    return quantiser


def _require_last_axis(m: Operands, s: Draft, quantiser: StaticQuantiser) -> None:
    kernel, size = m["quantiser"], quantiser.scale.size
    shape, axis = kernel.shape, kernel.argument("axis", default=1)
    if shape and size and axis is not None:
        # npu_quantize's axis is 1 by default, but with div_mode=False any axis but -2 means the last.
        is_last = axis in (-1, len(shape) - 1) or (quantiser.divides is False and axis != -2)
    elif shape and size and shape.count(size) < 2:
        is_last = shape[-1] == size
    else:
        s.condition("the quantiser must have one scale, or one for each position along the last axis")
        return
    if not is_last:
        s.refuse("the quantiser's scales are not along the last axis")


class DynamicQuantiser(NamedTuple):
    """Each row of x * smooth is stretched to fill the dtype."""

    smooth: Table | None
    # Running sums of rows. With them, `smooth` has a row for each group.
    group_index: Table | None = None


def dynamic_quantiser(m: Operands, s: Draft, *, takes_groups: bool = False) -> DynamicQuantiser:
    """Binds `smooth`, `group_index` and the result `y_scale`."""
    kernel = m["quantiser"]
    call = recorded_call(kernel, s, "npu_dynamic_quant")
    mode = kernel.argument("quant_mode", default="pertoken")
    if mode is None:
        s.condition("the quantiser must be symmetric and per token, as npu_dynamic_quant is by default")
    elif mode != "pertoken" or kernel.argument("dst_type_max", default=0) != 0:
        s.refuse("the quantiser does not stretch each row to fill its dtype")
    if not call and kernel.inputs is None:
        s.condition("the quantiser must have no smooth_scales")
    found = {}
    for place, (name, argument) in enumerate((("smooth", "smooth_scales"), ("group_index",) * 2), start=1):
        listed = kernel.reads[place] if place < len(kernel.reads) and kernel.inputs else None
        if source := call.tensor(argument) if call else listed:
            found[name] = table(s, name, source)
    if "group_index" in found and not takes_groups:
        s.refuse("the quantiser has smooth scales for each group of rows")
    s.give("y_scale", kernel.output(1))
    return DynamicQuantiser(found.get("smooth"), found.get("group_index"))


def mx_keywords(m: Operands, s: Draft) -> dict[str, str]:
    """The arguments that the MX operators share. Binds the results `y` and `y_scale`."""
    kernel = m["quantiser"]
    recorded_call(kernel, s, "npu_dynamic_mx_quant")
    axis, block = kernel.argument("axis", default=-1), kernel.argument("block_size", default=_MX_BLOCK)
    result = kernel.output(0)
    if axis is None or block is None or result is None:
        s.condition("the quantiser must take blocks of 32 along the last axis, as it does by default")
    elif block != _MX_BLOCK or axis not in (-1, len(result.shape) - 1):
        s.refuse("the quantiser does not take blocks of 32 along the last axis")
    if kernel.argument("dst_type_max") or kernel.argument("max_low_bound"):
        s.refuse("the quantiser sets bounds of its own for the scales")
    s.give("y", m["result"])
    s.give("y_scale", kernel.output(1))
    dtype = dtype_of(kernel)
    algorithm = kernel.argument("scale_alg", default=0)
    keywords = {
        "scale_alg": s.number("scale_alg", algorithm, "the quantiser's scale_alg, which is 0 by default")
    }
    if dtype in _FLOAT8:  # these have one way to round
        return keywords | {"dst_type": f"torch.{dtype}"}
    rounding = kernel.argument("round_mode", default="rint")
    keywords["round_mode"] = s.number(
        "round_mode", rounding, 'the quantiser\'s round_mode, "rint" by default'
    )
    code = kernel.argument("dst_type", default=_MX_DEFAULT_TYPE)
    if named := next((text for key, text in _FLOAT4.items() if key in (dtype, code)), None):
        return keywords | {"dst_type": named}
    return keywords | {
        "dst_type": s.number("dst_type", code, "the quantiser's dst_type, packed FP4 by default")
    }
