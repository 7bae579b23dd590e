"""What a match of written-out attention does to its scores: the scale, the biases and the masks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from pytest_fusionscope.catalogue.motifs.attention_form import Attention
from pytest_fusionscope.catalogue.motifs.masks import HIDING, holds_a_mask
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.snippets import Draft, held_as

_AFTER_THE_LOGITS = frozenset(
    {"concat", "reducemax", "argmaxwithvalue", "exp", "softmax", "scaledmaskedsoftmax"}
)

# After all scaling. The usual -10,000 stays below this for any head size up to 10,000.
_WEIGHTLESS = -100


class Term(NamedTuple):
    """A tensor that meets the scores."""

    # "hiding" holds 0 or a huge negative number, and is added. The last two are booleans.
    kind: Literal["bias", "hiding", "hide", "keep"]
    tensor: Bound
    # The shape of the scores where it meets them, and the factors that apply to it from there on.
    among: tuple[int, ...] | None
    factors: tuple[float | None, ...] = ()


def _logit_steps(m: Operands) -> list[Bound]:
    after = m.steps[[step.name for step in m.steps].index("scores") + 1 :]
    return list(takewhile(lambda step: step.words.isdisjoint(_AFTER_THE_LOGITS), after))


def _other_operand(step: Bound) -> Bound:
    return next((read for read in step.reads if not read.words), Bound())


def terms(m: Operands) -> list[Term]:
    found = list(_inside_the_matmul(m["scores"]))
    for step in _logit_steps(m):
        if step.words & {"sum"}:
            other = _other_operand(step)
            alpha = step.argument("alpha") if "axpy" in step.words else 1
            found.append(Term("hiding" if _hides(other) else "bias", other, step.shape, (alpha,)))
        elif "select" in step.words:
            # torch.where(test, a, b) takes a where the test is True. masked_fill hides there.
            keeps = "maskedfill" not in step.words and bool(step.read(1).words or not step.read(2).words)
            if step.recorded and (kept := step.operand("self")) and step.recorded.name == "where":
                keeps = kept.view.elements != 1
            found.append(Term("keep" if keeps else "hide", _boolean_operand(step), step.shape))
        elif "scale" in step.words:
            found = [term._replace(factors=(*term.factors, step.factor)) for term in found]
    softmax = m["softmax"]
    if "scaledmaskedsoftmax" in softmax.words:
        factor = softmax.argument("scale", default=1)
        found = [term._replace(factors=(*term.factors, factor)) for term in found]
        found.append(Term("hide", softmax.read(1), softmax.shape))
    return found


def _boolean_operand(step: Bound) -> Bound:
    return next((read for read in step.reads if read.dtype in ("BOOL", "UINT8")), Bound())


def _inside_the_matmul(scores: Bound) -> Iterator[Term]:
    """The addend of a baddbmm."""
    if scores.recorded and scores.recorded.name == "baddbmm":
        addend, beta = scores.operand("self"), scores.argument("beta", default=1)
        if beta != 0:
            listed = scores.read(0 if "baddbmm" in scores.words else 2)
            yield Term("bias", listed._replace(seen=addend), scores.shape, (beta,))
    elif len(scores.reads) > 2:
        yield Term("bias", scores.read(0 if "baddbmm" in scores.words else 2), scores.shape, (None,))


def _hides(addend: Bound) -> bool:
    """Without a recording, one that is the same for every head is taken for a mask, on a condition."""
    if addend.seen:
        return holds_a_mask(addend.seen)
    return addend.shape is None or addend.shape[-3:-2] in ((), (1,))


def leading_axes(m: Operands) -> tuple[int, int] | None:
    """The batch and the heads. A BatchMatMul shows only their product, and a step after it may show both."""
    shapes = [step.shape for step in (m["scores"], *_logit_steps(m), m["softmax"]) if step.shape]
    if not shapes:
        return None
    shape = next((each for each in shapes if len(each) > 3), (1, *shapes[0]))
    return math.prod(shape[:-3]), shape[-3]


def differs_by_head(term: Term, m: Operands) -> bool:
    shape, axes = term.tensor.shape or (), leading_axes(m)
    return shape[-3:-2] not in ((), (1,)) or (len(shape) > 3 and (term.among or ())[:-2] != axes)


def _product(factors: Sequence[float | None]) -> float | None:
    known = [factor for factor in factors if factor is not None]
    # Two square roots of one factor should give that factor back.
    return float(f"{math.prod(known):.14g}") if len(known) == len(factors) else None


def _scale(m: Operands, s: Draft) -> str:
    scores, softmax = m["scores"], m["softmax"]
    steps = (*(m[name] for name in ("scaled_q", "scaled_k")), *_logit_steps(m))
    scalings = [step for step in steps if "scale" in step.words and "sum" not in step.words]
    if any(
        tensor.view.needs_gradient and tensor.view.elements == 1
        for step in scalings
        if step.recorded
        for tensor in step.recorded.inputs
    ):
        s.refuse("the scale is learnt, and the operator takes a plain number")
    factors = [step.factor for step in scalings]
    if len(scores.reads) > 2 or (scores.recorded and scores.recorded.name == "baddbmm"):
        factors.append(scores.argument("alpha", default=1))
    if "scaledmaskedsoftmax" in softmax.words:
        factors.append(softmax.argument("scale", default=1))
    if not factors and not scores.recorded:
        meaning = "1.0 if the code scales q or k beforehand, and otherwise the alpha of its baddbmm"
        return s.number("scale", None, meaning)
    if _product(factors) == 0:
        s.refuse("the scores are multiplied by 0")
    meaning = "all that the code multiplies q k^T by, a baddbmm's alpha included; most often head_size**-0.5"
    return s.number("scale", _product(factors), meaning)


def _revives(logit: float, factors: Sequence[float | None]) -> bool:
    """Whether scaling a masked logit gives it weight again."""
    factor = _product(factors)
    return factor is not None and logit * factor > _WEIGHTLESS


def _check_steps(m: Operands, s: Draft) -> None:
    steps = _logit_steps(m)
    for at, step in enumerate(steps):
        if "axpy" in step.words and step.read(1).words:
            s.refuse("an Add also scales the scores (alpha)")
        if "clip" in step.words:
            low, high = step.argument("min", "other"), step.argument("max")
            if (low is not None and low > HIDING) or (high is not None and high < -HIDING):
                s.refuse("the logits are clamped")
            if low is None:
                s.condition("it cannot clamp: confirm that the clamp only keeps masked logits finite")
        if "select" in step.words:
            filling = step.argument("value", "other", "self")
            later = [each.factor for each in steps[at:] if "scale" in each.words]
            if filling is not None and (filling > HIDING or _revives(filling, later)):
                s.refuse("masked logits are given a value that still has weight")
            if filling is None:
                s.condition("masked logits must be given -inf, or a number so low that it has no weight")


def _as_four_axes(code: str, term: Term, m: Operands) -> str:
    """So that it broadcasts to [batch, heads, queries, keys]."""
    shape, axes = term.tensor.shape, leading_axes(m)
    if (
        not (shape and term.among and axes)
        or term.among[:-2] in (axes, axes[1:])
        or math.prod(shape[:-2]) == 1
    ):
        return code if len(shape or ()) <= 4 else f"{code}.flatten(0, -4)"
    if len(term.among) == 3:
        return f"{code}.unflatten(0, q.shape[:2])"
    sizes = ", ".join(map(str, term.among[:-2]))
    return f"{code}.expand({sizes}, -1, -1).reshape(*q.shape[:2], *{code}.shape[-2:])"


def _add_term(a: Attention, term: Term, name: str, m: Operands, s: Draft) -> None:
    seen = term.tensor.seen
    code = _as_four_axes(s.take(name, seen and held_as(seen, seen.view.dtype)), term, m)
    if term.kind != "bias":
        a.masks.append({"hiding": f"{code} != 0", "hide": code, "keep": f"~{code}"}[term.kind])
        a.masks_differ_by_head |= differs_by_head(term, m)
        # Even with a recording, since the model's own variable may be this one's inverse.
        if seen is None or term.kind != "hiding":
            s.condition(_MEANINGS[term.kind].format(name))
        return
    if seen and seen.view.needs_gradient:
        s.refuse("the bias is learnt, and the operator gives it no gradient")
    if m.trains and seen is None:
        s.condition(f"{name} gets no gradient, so it must not be learnt")
    factor = _product(term.factors)
    if factor != 1:
        meaning = f"all that the code multiplies {name} by, such as a baddbmm's beta"
        code = f"{code} * {s.number(f'{name}_factor', factor, meaning)}"
    s.number(f"{name}_factor", factor or 1, "")
    a.biases.append(code)


_MEANINGS = {
    "hiding": "{0} is what the code adds to the scores, and must hold only 0 and a huge negative number; "
    "pass any other bias to npu_fusion_attention, as pse={0} / scale. A query with every key hidden, as "
    "under left padding, may get other values",
    "hide": "{0} must be True where a key is hidden",
    "keep": "{0} must be True where a key is seen",
}


def described(m: Operands, s: Draft, *, adds_masks: bool) -> Attention:
    _check_steps(m, s)
    a = Attention(scale=_scale(m, s), is_safe=m.has("safe"))
    found, counts = terms(m), dict[str, int]()
    for term in found:
        name = "bias" if term.kind == "bias" else "mask"
        counts[name] = counts.get(name, 0) + 1
        if term.kind == "hiding" and (adds_masks or _revives(HIDING, term.factors)):
            term = term._replace(kind="bias")
        _add_term(a, term, name if counts[name] == 1 else f"{name}_{counts[name]}", m, s)
    axes = leading_axes(m)
    a.is_shared_by_batch = bool(axes and axes[0] > 1) and all(_has_no_batch(term, m) for term in found)
    return a


def _has_no_batch(term: Term, m: Operands) -> bool:
    shape = term.tensor.shape
    if shape is None:
        return False
    return math.prod(shape[: -3 if (term.among or ())[:-2] == leading_axes(m) else -2]) == 1
