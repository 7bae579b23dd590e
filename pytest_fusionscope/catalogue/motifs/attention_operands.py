"""The tensors of written-out attention as a call takes them, and what every such call needs."""

from __future__ import annotations

from pytest_fusionscope.catalogue.motifs.attention_form import Attention
from pytest_fusionscope.catalogue.motifs.attention_logits import (
    described,
    leading_axes,
)
from pytest_fusionscope.catalogue.operands import (
    ROW_STATISTICS,
    Bound,
    Need,
    Operands,
    caveat,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.snippets import Draft

LAYOUT_COMMENT = (
    "# q, k, v and y are [batch, heads, length, head size], after any repeat of k's and v's heads."
)


def head_size(m: Operands) -> int:
    queries = m.inputs("scores")["baddbmm" in m["scores"].words]
    return (queries.elements or 0) * m.width("scores") // m.size("scores")


def _weighs_rows(m: Operands) -> bool:
    """The probabilities are the second product's left operand, as they lie."""
    left = m.inputs("mixed")[0]
    return left.elements == m.size("scores") and (
        "NZ" in left.layout or (left.shape or ())[-1:] == m.shape("scores")[-1:]
    )


def _factor(m: Operands, name: str, place: int) -> Bound:
    """q or k, as the model holds it. In a recording it is viewed as [batch, heads, length, head size]."""
    scores = m["scores"]
    read = scores.read(place + ("baddbmm" in scores.words))
    source = m[name] if m.has(name) else read
    seen = source.seen
    # The MatMul reads k transposed, and the code may have scaled it before or after that.
    if seen and name == "k" and not read.is_rearranged:
        seen = seen.swapped()
    return _by_head(m, source._replace(seen=seen))


def _by_head(m: Operands, source: Bound) -> Bound:
    seen, axes = source.seen, leading_axes(m)
    if not (seen and axes):
        return source
    heads = -1 if len(seen.shape) == 4 and seen.shape[0] == axes[0] else axes[1]
    return source._replace(seen=seen.reshaped(axes[0], heads, *seen.shape[-2:]))


def broadcasts(m: Operands) -> bool:
    """A recording shows that a product repeats q, k or v over the batch or the heads.

    A model that repeats groups of heads itself does so on five axes.
    """
    factors = [each for name in ("scores", "mixed") if (c := m.recorded(name)) for each in c.inputs[-2:]]
    views = (each.before_copies().view for each in factors)
    return any(len(view.strides) <= 4 and view.distinct_elements != view.elements for view in views)


def _check_views(m: Operands, s: Draft) -> None:
    for step in m.steps:
        for read in (each for each in step.reads if each.is_rearranged):
            drops_the_sink = m.has("with_sinks") and read.seen and read.shape != read.seen.shape
            if read.name != "scaled_k" and not (drops_the_sink and step.name in ("mixed", "dropout")):
                s.refuse("the scores are sliced or transposed on their way")
        if any(read.is_regrouped(2) for read in step.reads if read.name not in ("scaled_q", "scaled_k")):
            s.refuse("a view regroups the queries or the keys of the scores")
    for step in (m["max"], m["with_sinks"]):
        if step.recorded and step.argument("dim") is not None and not step.recorded.is_over_last_axis:
            s.refuse("the softmax is not over the last axis")


def _sinks(m: Operands, s: Draft) -> str | None:
    if not m.has("with_sinks"):
        return None
    if m.width("with_sinks") != m.width("scores") + 1:
        s.refuse("more than one logit is added to each row")
    if not ((seen := m["sinks"].seen) and (axes := leading_axes(m))):
        s.condition("sinks must hold one logit for each head, and its probability must be dropped")
        return "sinks.float()"
    strides = [stride * (size > 1) for size, stride in zip(seen.shape, seen.view.strides, strict=True)]
    if len(strides) != 4 or any(strides[:1] + strides[2:]):
        s.refuse("the sinks are not one logit for each head")
    return s.take("sinks", seen.viewed(axes[1:], strides[1:2])) + ".float()"


def _dropout(m: Operands, s: Draft) -> str | None:
    if not m.has("dropout"):
        return None
    dropout = m["dropout"]
    rate = dropout.argument("p") if dropout.recorded and "dropout" in dropout.recorded.name else None
    # On a CPU it is a Mul by a mask, which was drawn and then divided by the share that is kept.
    scalings = (each.maker for each in dropout.recorded.inputs) if dropout.recorded else ()
    if kept := next((each.argument("other") for each in scalings if each and each.name == "div"), None):
        rate = round(1 - kept, 12)
    s.condition("it draws its own dropout mask, so the same seed gives other values")
    return s.number("dropout", rate, "the share of the probabilities that is dropped")


def attention_dtype(m: Operands) -> str | None:
    """As the model holds v, unless a Cast brings v alone from another, as from a quantised cache."""
    v = m["v"]
    return v.tensor.dtype if v.tensor and v.casts and v.dtype != _factor(m, "q", 0).dtype else v.dtype


def bound_attention(m: Operands, s: Draft, *, adds_masks: bool = False) -> Attention:
    """It binds q, k, v and y. With `adds_masks`, a mask that the code adds stays a bias."""
    _check_views(m, s)
    a, dtype = described(m, s, adds_masks=adds_masks), attention_dtype(m)
    q, k = _factor(m, "q", 0), _factor(m, "k", 1)
    a.operands = s.take("q", q, dtype), s.take("k", k, dtype), s.take("v", _by_head(m, m["v"]), dtype)
    a.sinks, a.dropout = _sinks(m, s), _dropout(m, s)
    s.give("y", m["result"], dtype)
    return a


ATTENTION_NEEDS = (
    Need(lambda m: not m.has("cap"), "", "the logits are soft-capped with a Tanh"),
    Need(_weighs_rows, "", "the probabilities are transposed, or are the right operand of the second MatMul"),
    over_last_axis("softmax", "the softmax"),
    ROW_STATISTICS,
    caveat(
        "the probabilities must not be transposed before they meet v",
        lambda m: not m["mixed"].recorded and m.shape("scores")[-2:-1] == m.shape("scores")[-1:],
    ),
    floating("scores"),
)
