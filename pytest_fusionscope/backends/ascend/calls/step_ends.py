"""The calls for the loss, and for the sum of the gradients' norms."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.step_ends import (
    CROSS_ENTROPY,
    CROSS_ENTROPY_BACKWARD,
    SUM_OF_NORMS,
    write_sum_of_norms,
)
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called

_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}
_IGNORED_BY_DEFAULT = -100


def _cross_entropy(m: Operands, s: Draft) -> str:
    loss = m["result"]
    s.take("logits", m["x"])
    s.take("labels", loss.operand("target"))
    reduction = _REDUCTIONS.get(loss.argument("reduction"))
    if reduction is None and loss.shape and loss.shape != (1,):
        reduction = "none"
    ignored = loss.argument("ignore_index")
    is_named = loss.recorded and loss.recorded.names_its_tensors
    has_weight = bool(loss.operand("weight")) if is_named else None
    keywords = {
        "weight": s.take("weight", loss.operand("weight"), "FLOAT") if has_weight else None,
        "reduction": s.number("reduction", reduction, 'the loss\'s own: "mean" or "sum"'),
        "ignore_index": s.number("ignore_index", ignored, "the loss's own, by default -100"),
    }
    if has_weight is None:
        s.condition("the loss must have no class weights and no label smoothing")
    s.give("loss", loss, m["x"].dtype)
    ending = "[0]" if reduction == "none" else "[0][0]"
    if m.trains and reduction is None:
        s.condition('in training, "mean" takes only the default ignore_index: for another, sum and divide')
    if not (m.trains and reduction == "mean" and (has_weight or ignored != _IGNORED_BY_DEFAULT)):
        return f"loss = {called('torch_npu.npu_cross_entropy_loss', 'logits', 'labels', **keywords)}{ending}"
    counted = f"labels != {keywords['ignore_index']}"
    count = f"weight[labels[{counted}]].sum()" if has_weight else f"({counted}).sum()"
    keywords["reduction"] = '"sum"'
    return (
        "# In training, its own mean takes no weight and no other ignore_index.\n"
        f"loss = {called('torch_npu.npu_cross_entropy_loss', 'logits', 'labels', **keywords)}{ending}\n"
        f"loss = (loss / {count}).to(loss.dtype)"
    )


_CROSS_ENTROPY = ReadyMade(
    "CrossEntropyLoss",
    CROSS_ENTROPY,
    (
        floating("x"),
        Need(lambda m: len(m.shape("x")) == 2, "the logits must be 2-D", "the logits are not 2-D"),
        Need(lambda m: m.shape("x")[0] <= 200_000, "", "the logits have over 200,000 rows"),
        Need(
            lambda m: m["result"].known("ignore_index") < m.width("x"),
            "",
            "ignore_index is not below the number of classes",
        ),
        over_last_axis("softmax", "the softmax"),
    ),
    "torch_npu.npu_cross_entropy_loss",
    chips("950 A3 A2"),
    backward=True,
    write=_cross_entropy,
    since=release("7.0.0"),
)
_FOREACH_NORM = ReadyMade(
    "ForeachNorm",
    SUM_OF_NORMS,
    (),
    "torch._foreach_norm",
    chips("950 A3 A2"),
    backward=None,
    write=write_sum_of_norms,
    since=release("6.0.0"),
)
ENTRIES = (
    _CROSS_ENTROPY,
    replace(
        _CROSS_ENTROPY,
        motif=CROSS_ENTROPY_BACKWARD,
        needs=_CROSS_ENTROPY.needs[:2],
    ),
    _FOREACH_NORM,
)
