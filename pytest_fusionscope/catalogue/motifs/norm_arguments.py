"""A norm's weight, bias and epsilon as code, whether the model calls one kernel or writes the norm out."""

from __future__ import annotations

from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, converted

# The default epsilon of the calls that have one.
_DEFAULT_EPSILON = {
    **dict.fromkeys(("npu_rms_norm", "npu_gemma_rms_norm", "npu_add_rms_norm"), 1e-6),
    "npu_add_layer_norm": 1e-5,
}
# An epsilon that is added after the root changes a result of 1 by about itself.
_LARGEST_LATE_EPSILON = 1e-4


def written_out(m: Operands) -> Bound:
    """A match of a whole norm, as a larger pattern would see it."""
    return Bound(m["result"].tensor, frozenset({"rejoined"}), inner=m)


def epsilon(norm: Bound, s: Draft, name: str = "eps") -> str:
    if not (m := norm.inner):
        default = _DEFAULT_EPSILON.get(norm.recorded.name) if norm.recorded else None
        return s.number(name, norm.argument("eps", "epsilon", default=default), "the norm's own epsilon")
    if m.has("by_length"):  # the length is at least `least`, so the mean square is at least this
        least, width = m["least_length"].argument("min"), (m["x"].shape or (0,))[-1]
        value = least**2 / width if least is not None and width else None
        return s.number(name, value, "the square of the least length, divided by the width")
    if m.has("late_eps"):
        value = m["late_eps"].argument("other")
        if value is not None and value > _LARGEST_LATE_EPSILON:
            s.refuse("the code adds a large epsilon after the root, and the call adds it before")
        s.condition(
            "the code adds epsilon after the root and the call adds it before, so very small inputs change"
        )
        return s.number(name, None if value is None else value**2, "the square of the code's epsilon")
    if m.has("eps"):
        return f"float({s.take(name, m['eps'])})"
    return s.number(name, m["padded"].argument("other"), "the number that is added under the root")


def norm_weight(
    norm: Bound, s: Draft, dtype: str | None, like: str | None = "x", name: str = "weight"
) -> str:
    """A vector of `dtype`. For a norm that has none, ones as wide as the variable `like`, or else None."""
    code, has = _parameter(norm, s, name, ("weight", "gamma"), 1)
    if code is None:
        return _filled("ones", like, dtype)
    if "gemmarmsnorm" in norm.words or (norm.inner and norm.inner.has("one_plus")):
        if norm.inner and norm.inner["one_plus"].argument("other") is None:
            s.condition("the number that is added to the weight must be 1")
        return converted(f"1 + {converted(code, has, 'FLOAT')}", has and "FLOAT", dtype)
    return converted(code, has, dtype)


def norm_bias(norm: Bound, s: Draft, dtype: str | None, like: str | None = "x") -> str:
    code, has = _parameter(norm, s, "bias", ("bias", "beta"), 2)
    return _filled("zeros", like, dtype) if code is None else converted(code, has, dtype)


def _filled(numbers: str, like: str | None, dtype: str | None) -> str:
    return f"{like}.new_{numbers}({like}.shape[-1])" if like else "None"


def _parameter(
    norm: Bound, s: Draft, name: str, arguments: tuple[str, ...], place: int
) -> tuple[str | None, str | None]:
    """Its code and its dtype. `place` counts among the inputs of a kernel that takes one x."""
    source: Bound | RecordedTensor | None
    if norm.inner:
        source = norm.inner[arguments[0]] if norm.inner.has(arguments[0]) else None
    elif norm.recorded and norm.recorded.names_its_tensors:
        source = norm.operand(*arguments)
    else:
        place += not norm.words.isdisjoint({"addrmsnorm", "addlayernorm"})
        source = norm.read(place) if norm.inputs is None or place < len(norm.inputs) else None
        if source and "rmsnorm" not in norm.words and "addrmsnorm" not in norm.words:
            # A framework may fill in a weight and a bias where the model has none.
            s.condition("if the norm has no weight pass ones, and if it has no bias pass zeros")
    if source is None:
        return None, None
    shape = source.shape or ()
    if norm.inner is None and sum(size > 1 for size in shape) > 1:
        s.refuse("the norm is over several axes")
    dtype = source.dtype if isinstance(source, Bound) else source.view.dtype
    return s.take(name, source) + ".flatten()" * (len(shape) > 1), dtype


def require_one_axis(norm: Bound, s: Draft) -> None:
    """A norm without a weight shows its axes only in a recording."""
    axes = norm.argument("normalized_shape")
    if isinstance(axes, list) and len(axes) > 1:
        s.refuse("the norm is over several axes")
