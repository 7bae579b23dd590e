"""Routers, which choose each token's experts and their weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_fusionscope.backends.ascend.calls.indices import INDICES, VALUES, is_read_outside, is_result
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import HALVES, Need, Operands, caveat, floating, over_last_axis
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called, converted
from pytest_fusionscope.catalogue.structure import Expr, Value, add, among, div, either, op, scale, shift

_X = Value("x")
# A top-k over more than this is a sampler over a vocabulary.
_MOST_EXPERTS = 2048
_LARGEST_K = 1024
_GROUPS_ARE_PADDED_TO = 32


def _logits(m: Operands, s: Draft) -> tuple[str, str | None]:
    """As code, and its dtype. The call has one dtype for all its tensors, so where they differ it is fp32."""
    dtypes = {m[name].dtype for name in ("x", "bias", "result")} - {None}
    dtype = "FLOAT" if len(dtypes) > 1 else m["x"].dtype
    seen = m["x"].seen
    s.take("logits", m["x"]._replace(seen=seen and seen.reshaped(-1, *seen.shape[-1:])))
    return converted("logits", m["x"].dtype, dtype), dtype


def _k_of(m: Operands, name: str) -> int | None:
    shape = m[name].shape
    return shape[-1] if shape else m[name].argument("k")


def _results(m: Operands, s: Draft, call: str, dtype: str | None) -> str:
    s.give("weights", m["result"], dtype)
    s.give("experts", m["top"].output(INDICES))
    return (
        "# logits is [tokens, experts], and both results are [tokens, k].\n"
        f"weights, experts, _ = {call}\n"
        "experts = experts.long()  # as topk gives them. The other MoE calls take them as int32"
    )


def _is_over_the_experts(m: Operands) -> bool:
    recorded = (step.recorded for step in m.steps if "topk" in step.words)
    if not all(each.is_over_last_axis for each in recorded if each):
        return False
    return m.size("top") // m.width("top") == m.size("x") // m.width("x")


_USUAL_NEEDS = (
    floating("x"),
    Need(_is_over_the_experts, "the top-k must be over the last axis", "the top-k is not over the last axis"),
    Need(
        lambda m: all(step.known("largest", default=True) for step in m.steps if "topk" in step.words),
        "the top-k must take the largest scores",
        "the top-k takes the smallest scores",
    ),
    caveat(
        "scores from 16 bits often tie, or nearly: of two such experts it may choose the other",
        lambda m: (
            m["x"].is_cast_outside
            or m["x"].dtype in HALVES
            or any(each.dtype in HALVES for each in m["top"].inputs or ())
        ),
    ),
)


def _softmax_router(m: Operands, s: Draft) -> str:
    logits, dtype = _logits(m, s)
    k = s.number("k", _k_of(m, "top"), "the number of experts for each token")
    return _results(m, s, called("torch_npu.npu_moe_gating_top_k_softmax", logits, k=k), dtype)


_SCORES = op("sigmoid", _X).named("scores")


def _in_the_best_groups(merits: Expr) -> Expr:
    """As in DeepSeek-V3: the experts stand in groups, and those outside the best groups are masked."""
    of_groups = either(
        op("reducesum", op("topk", merits).named("best_two")), op("reducemax argmaxwithvalue", merits)
    )
    marks = op("@scatter", op("zeroslike"), op("topk", of_groups).named("groups")).named("marks")
    others = op("bitwisenot logicalnot invert", either(op("@lossy_cast", marks), marks)).named("not")
    return among("maskedfill", merits, others).named("masked")


def _sigmoid_forms() -> Iterator[Expr]:
    """The larger first, each as a form of its own, or a reading that skips a step could win."""
    biased = add(_SCORES, Value("bias"))
    all_merits = _in_the_best_groups(biased), _in_the_best_groups(_SCORES), biased, _SCORES
    gathered = (op("@gather", _SCORES, op("topk", each).named("top")).named("gather") for each in all_merits)
    for chosen in (*gathered, op("topk", _SCORES).named("top")):
        total = op("reducesum", chosen).named("total")
        weights = div(chosen, either(shift(total).named("eps"), total)).named("divide")
        yield scale(weights).named("factor")
        yield weights


def _check_the_weights(m: Operands, s: Draft) -> None:
    top, gather, total = m.recorded("top"), call_of(m["gather"]), m.recorded("total")
    if total and not total.is_over_last_axis:
        s.refuse("the weights are not summed over each token's experts")
    if any(m[name].argument("rounding_mode") for name in ("divide", "factor")):
        s.refuse("a division rounds its result")
    if gather and not (gather.name == "gather" and gather.is_over_last_axis):
        s.refuse("the weights are not gathered along the experts")
    if not top:
        s.condition("nothing but what the call is given may steer the top-k, such as another bias or mask")
    if top and is_read_outside(m, top, VALUES):
        s.refuse("the model reads the top-k's own values, which the call does not return")


def _check_the_mask(m: Operands, s: Draft, size: int) -> None:
    marks, negation, groups = call_of(m["marks"]), call_of(m["not"]), m.recorded("groups")
    if marks and not (marks.name == "scatter" and marks.is_over_last_axis and marks.argument("value")):
        s.refuse("the mask does not mark the best groups")
    if marks and negation:
        spread = negation.inputs[0].before_copies()
        if not (
            is_result(spread, marks) and (spread.shape[-1:], spread.view.strides[-1:]) == ((size,), (0,))
        ):
            s.refuse("the mask does not spread each group's mark over its experts")
    if groups and (is_read_outside(m, groups, VALUES) or is_read_outside(m, groups, INDICES)):
        s.refuse("the model reads the chosen groups, which the call does not return")
    fill = m["masked"].argument("value")
    if fill is not None and fill > 0:
        s.refuse("the other groups' experts can still be chosen")
    # A sigmoid is positive, so only a bias can bring an expert below the masked ones.
    if fill != -math.inf and m.has("bias"):
        s.condition(
            "it never chooses outside the best groups. Code that masks the others with 0, and not -inf, "
            "does so where score + bias is negative"
        )


def _groups(m: Operands, s: Draft) -> dict[str, str]:
    if not m.has("groups"):
        return {}
    count, best = math.prod((m.inputs("groups")[0].shape or ())[-1:]), m.width("groups")
    size, spare = divmod(m.width("x"), count)
    reduction = m["groups"].read(0)
    pooled = m["best_two"] if m.has("best_two") else reduction
    if spare or not pooled.inputs or (pooled.inputs[0].shape or ())[-2:] != (count, size):
        s.refuse("a group is not a run of neighbouring experts")
    if reduction.recorded and not reduction.recorded.is_over_last_axis:
        s.refuse("a group is not a run of neighbouring experts")
    if m.has("best_two") and m.width("best_two") != 2:
        s.refuse("a group is judged neither by its best score nor by the sum of its best two")
    if size <= 2 or (size + -size % _GROUPS_ARE_PADDED_TO) * count > _MOST_EXPERTS:
        s.refuse("a group must have over 2 experts, and all may have 2,048 with each rounded up to 32")
    if m.width("top") > size * best:
        s.refuse("it chooses more experts than the best groups have")
    _check_the_mask(m, s, size)
    return {"k_group": str(best), "group_count": str(count), "group_select_mode": str(int(m.has("best_two")))}


def _sigmoid_router(m: Operands, s: Draft) -> str:
    _check_the_weights(m, s)
    logits, dtype = _logits(m, s)
    k = s.number("k", _k_of(m, "top"), "the number of experts for each token")
    keywords: dict[str, str] = {}
    if m.has("bias"):
        seen = m["bias"].seen
        s.take("bias", seen and seen.reshaped(-1))
        keywords["bias"] = converted("bias", m["bias"].dtype, dtype)
    keywords |= _groups(m, s) | {"norm_type": "1"}
    if m.has("factor"):
        keywords["routed_scaling_factor"] = s.number(
            "scaling", m["factor"].factor, "what the normalised weights are multiplied by"
        )
    eps = m["eps"].argument("other") if m.has("eps") else 0.0
    keywords["eps"] = s.number("eps", eps, "what is added to the sum of a token's weights")
    comment = ""
    if m.trains:
        s.needs_release(release("26.1.0"))
        keywords["out_flag"] = "True"
        comment = "# Its derivative reads the third result, which only out_flag=True fills.\n"
    return comment + _results(m, s, called("torch_npu.npu_moe_gating_top_k", logits, k, **keywords), dtype)


ENTRIES = (
    ReadyMade(
        "MoeGatingTopK",
        Motif(
            "sigmoid router",
            tuple(_sigmoid_forms()),
            lambda m: m.width("x") <= _MOST_EXPERTS and (not m.has("bias") or m.is_row_vector("bias", "x")),
            distinctive=True,
        ),
        (*_USUAL_NEEDS, Need(lambda m: m.width("x") > 2, "", "there are only two experts")),
        "torch_npu.npu_moe_gating_top_k",
        chips("A3 A2"),
        backward=True,
        write=_sigmoid_router,
        follows_rows=True,
        since=release("7.0.0"),
    ),
    ReadyMade(
        "MoeGatingTopKSoftmax",
        Motif(
            "softmax router",
            (op("topk", op("softmax", _X).named("softmax")).named("top"),),
            lambda m: m.width("x") <= _MOST_EXPERTS,
        ),
        (
            *_USUAL_NEEDS,
            over_last_axis("softmax", "the softmax"),
            Need(lambda m: m.width("top") <= _LARGEST_K, "k may be 1,024 at most", "k is over 1,024"),
        ),
        "torch_npu.npu_moe_gating_top_k_softmax",
        chips("A3 A2"),
        backward=False,
        write=_softmax_router,
        since=release("6.0.0"),
    ),
)
