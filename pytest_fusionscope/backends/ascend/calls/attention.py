"""The calls for attention that is written out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.backends.ascend.calls.attention_calls import (
    INFERENCE,
    TORCH,
    TRAINING,
    suits_inference,
    write_attention,
)
from pytest_fusionscope.backends.ascend.calls.attention_logits import (
    described,
    differs_by_head,
    leading_axes,
    terms,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.attention import ATTENTION, ATTENTION_BACKWARD
from pytest_fusionscope.catalogue.operands import (
    ROW_STATISTICS,
    Bound,
    Need,
    Operands,
    caveat,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft


def _head_size(m: Operands) -> int:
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


def _check_views(m: Operands, s: Draft) -> None:
    for step in m.steps:
        for read in (each for each in step.reads if each.is_rearranged):
            drops_the_sink = m.has("with_sinks") and read.seen and read.shape != read.seen.shape
            if read.name != "scaled_k" and not (drops_the_sink and step.name in ("mixed", "dropout")):
                s.refuse("the scores are sliced or transposed on their way")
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


def _dtype(m: Operands) -> str | None:
    """As the model holds v, unless a Cast brings v alone from another, as from a quantised cache."""
    v = m["v"]
    return v.tensor.dtype if v.tensor and v.casts and v.dtype != _factor(m, "q", 0).dtype else v.dtype


def _write(function: str, m: Operands, s: Draft) -> str:
    _check_views(m, s)
    a, dtype = described(m, s), _dtype(m)
    q, k = _factor(m, "q", 0), _factor(m, "k", 1)
    a.operands = s.take("q", q, dtype), s.take("k", k, dtype), s.take("v", _by_head(m, m["v"]), dtype)
    a.sinks, a.dropout = _sinks(m, s), _dropout(m, s)
    s.give("y", m["result"], dtype)
    comment = "# q, k, v and y are [batch, heads, length, head size], after any repeat of k's and v's heads."
    return f"{comment}\n{write_attention(function, a, s)}"


def _needs_no_more_than_a_mask(m: Operands) -> bool:
    """Only the training operator documents where a bias meets the scale, and takes sinks with any mask."""
    is_plain = not (m.trains or m.has("dropout") or m.has("with_sinks"))
    return is_plain and all(term.kind != "bias" for term in terms(m))


def _is_for_inference(m: Operands) -> bool:
    queries = m.shape("scores")[-2:][0]
    return (
        _needs_no_more_than_a_mask(m)
        and suits_inference(_dtype(m), _head_size(m), queries)
        and m.width("mixed") == _head_size(m)
        and (leading_axes(m) or (1, 1))[1] <= _MOST_HEADS
        and not any(differs_by_head(term, m) for term in terms(m))
        and not (m.has("safe") and queries == 1)
    )


def _suits_torch(m: Operands) -> bool:
    """torch_npu fuses it if a mask is boolean. It gives zeros for a query that sees no key."""
    return (
        _needs_no_more_than_a_mask(m)
        and (m.has("safe") or not terms(m))
        and _head_size(m) <= 512
        and _head_size(m) % 4 == m.width("mixed") % 4 == 0
    )


_MOST_HEADS = 256
_NEEDS = (
    Need(lambda m: not m.has("cap"), "", "the logits are soft-capped with a Tanh"),
    Need(_weighs_rows, "", "the probabilities are transposed, or are the right operand of the second MatMul"),
    over_last_axis("softmax", "the softmax"),
    ROW_STATISTICS,
    caveat(
        "the probabilities must not be transposed before they meet v",
        lambda m: not m["mixed"].recorded and m.shape("scores")[-2:-1] == m.shape("scores")[-1:],
    ),
    floating("scores"),
    Need(
        lambda m: m.width("mixed") <= _head_size(m) <= 768,
        "the head size may be 768 at most, and v's no larger than q's",
        "the head size is over 768, or v's is larger than q's",
    ),
)
_FLASH = ReadyMade(
    "FlashAttentionScore",
    ATTENTION,
    _NEEDS,
    TRAINING,
    chips("950 A3 A2"),
    backward=True,
    write=partial(_write, TRAINING),
    takes_alpha=True,
    follows_views=True,
    since=release("6.0.0"),
)
_FOR_INFERENCE = replace(
    _FLASH,
    kernel="FusedInferAttentionScore",
    call=INFERENCE,
    chips=chips("A3 A2"),
    backward=False,
    write=partial(_write, INFERENCE),
    variant=_is_for_inference,
    since=release("6.0.0"),
)
_BY_TORCH = replace(
    _FLASH, call=TORCH, since=None, backward=None, write=partial(_write, TORCH), variant=_suits_torch
)


ENTRIES = (
    _FOR_INFERENCE,
    _BY_TORCH,
    _FLASH,
    replace(_FLASH, motif=ATTENTION_BACKWARD, needs=(floating("gradient"),)),
)
