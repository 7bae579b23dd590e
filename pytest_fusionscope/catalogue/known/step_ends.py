"""What ends a step: the loss, and the sum of the gradients' norms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import (
    Value,
    among,
    op,
)

_X = Value("x")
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
    Motif("cross entropy", (op("nllloss", op("logsoftmax", _X).named("softmax")),)),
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
)


def sum_of_norms(turns: Sequence[Sequence[Recorded]], s: Draft) -> str:
    """`turns` has each turn's norm, power and sum, if they were recorded."""
    order = power = None
    if turns and all(len(turn) == 3 for turn in turns):
        norms, powers, sums = zip(*turns, strict=True)
        order, power = norms[0].argument("ord", "p", default=2), powers[0].argument("exponent")
        if any(each.argument("dim") or each.argument("alpha", default=1) != 1 for each in (*norms, *sums)):
            s.refuse("it is no plain sum of whole norms")
        s.take("gradients", tuple(each.inputs[0] for each in norms))
        before = [each for each in sums[0].inputs if not each.maker or each.maker.index != powers[0].index]
        s.take("total", before[0] if before else None)
        s.number("total", sums[0].argument("other") or 0, "")
        s.give("total", sums[-1].result())
    s.needs_release("6.0.0")
    order_code = s.number("order", order, "the p of the norms, most often 2")
    power_code = s.number("power", power, "what each norm is raised to, most often 2")
    return (
        "# gradients has the tensors of all the turns, and total is the sum before the first.\n"
        f"total = total + torch.stack(torch._foreach_norm(gradients, {order_code})).pow({power_code}).sum()"
    )


def _foreach_norm(m: Operands, s: Draft) -> str:
    return sum_of_norms([[step.recorded for step in m.steps if step.recorded]], s)


_FOREACH_NORM = ReadyMade(
    "ForeachNorm",
    Motif(
        "sum of norms",
        (among("sum shift", op("pow square", op("lpnorm", _X).named("norm"))),),
        lambda m: m.size("norm") == 1,
    ),
    (),
    "torch._foreach_norm",
    chips("950 A3 A2"),
    backward=None,
    write=_foreach_norm,
)

ENTRIES = (
    _CROSS_ENTROPY,
    replace(
        _CROSS_ENTROPY,
        motif=Motif(
            "cross entropy backward",
            (among("logsoftmaxgrad", op("nlllossgrad").named("x")),),
            is_backward=True,
        ),
        needs=_CROSS_ENTROPY.needs[:2],
    ),
    _FOREACH_NORM,
)
