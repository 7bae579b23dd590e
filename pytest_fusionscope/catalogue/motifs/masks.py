"""Whether a recorded tensor that is added to attention's scores is a mask, and no other bias."""

from __future__ import annotations

from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor

# A logit this low has no weight beside any that is not masked. Older models mask with exactly this.
HIDING = -1e4
# Added to a score, a number this low also leaves no trace of it, even in a row that is masked throughout.
_ERASING, _ERASING_IN_FP16 = -1e9, -6e4
_KEEPS_VALUES = frozenset({"triu", "tril", "repeat", "constant_pad_nd", "index", "index_select"})


def holds_a_mask(tensor: RecordedTensor) -> bool:
    """Whether the operators that made it leave nothing but 0 and huge negative numbers."""
    # A mask that is the same for all queries hides a whole row only of a sample that has no token.
    if tensor.shape[-2:-1] in ((), (1,)):
        return _is_mask(tensor, HIDING)
    return _is_mask(tensor, _ERASING_IN_FP16 if tensor.view.dtype == "float16" else _ERASING)


def _is_mask(tensor: RecordedTensor, highest: float) -> bool:
    def is_low(value: float | None) -> bool:
        return value is not None and (value == 0 or value <= highest)

    def has_low(maker: Recorded, name: str) -> bool:
        operand, value = maker.tensor(name), maker.argument(name)
        return is_low(value) if value is not None or operand is None else _is_mask(operand, highest)

    if not (maker := tensor.maker):
        return tensor.view.value is not None and is_low(float(tensor.view.value))
    if maker.is_copy or maker.name in _KEEPS_VALUES:
        return _is_mask(maker.inputs[0], highest) and is_low(maker.argument("value", default=0))
    if maker.name in ("zeros", "zeros_like", "new_zeros"):
        return True
    if maker.name in ("full", "full_like", "new_full", "scalar_tensor"):
        return is_low(maker.argument("fill_value", "s"))
    if maker.name in ("where", "masked_fill"):
        return has_low(maker, "self") and has_low(maker, "other" if maker.name == "where" else "value")
    return maker.name == "mul" and is_low(maker.argument("other")) and _is_zero_or_one(maker.inputs[0])


def _is_zero_or_one(tensor: RecordedTensor) -> bool:
    """As 1 - attention_mask is, when the mask was booleans or integers."""
    original = tensor.before_copies()
    if (maker := original.maker) and maker.name == "rsub" and maker.argument("other") == 1:
        original = maker.inputs[0].before_copies()
    return "float" not in original.view.dtype
