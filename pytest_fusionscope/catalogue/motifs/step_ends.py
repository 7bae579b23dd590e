"""What ends a step: the loss, and the sum of the gradients' norms."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import (
    Value,
    among,
    op,
)

_X = Value("x")


CROSS_ENTROPY = Motif("cross entropy", (op("nllloss", op("logsoftmax", _X).named("softmax")),))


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
    order_code = s.number("order", order, "the p of the norms, most often 2")
    power_code = s.number("power", power, "what each norm is raised to, most often 2")
    return (
        "# gradients has the tensors of all the turns, and total is the sum before the first.\n"
        f"total = total + torch.stack(torch._foreach_norm(gradients, {order_code})).pow({power_code}).sum()"
    )


def write_sum_of_norms(m: Operands, s: Draft) -> str:
    return sum_of_norms([[step.recorded for step in m.steps if step.recorded]], s)


SUM_OF_NORMS = Motif(
    "sum of norms",
    (among("sum shift", op("pow square", op("lpnorm", _X).named("norm"))),),
    lambda m: m.size("norm") == 1,
)

CROSS_ENTROPY_BACKWARD = Motif(
    "cross entropy backward",
    (among("logsoftmaxgrad", op("nlllossgrad").named("x")),),
    is_backward=True,
)
