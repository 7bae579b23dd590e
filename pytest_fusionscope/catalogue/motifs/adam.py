"""AdamW's update of one parameter, written out."""

from __future__ import annotations

import math

from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Value,
    add,
    among,
    either,
    op,
    scale,
    shift,
)

_X = Value("x")
_GRADIENT = Value("gradient")
_FIRST_MOMENT = either(
    among("lerp", _GRADIENT).named("lerp"),
    add(scale(ANY).named("beta1"), either(scale(_GRADIENT).named("share"), _GRADIENT)).named("averaged"),
)
_SECOND_MOMENT = op("addcmul", scale(ANY).named("beta2"), _GRADIENT, _GRADIENT).named("squares")
_DENOMINATOR = shift(scale(op("sqrt", _SECOND_MOMENT))).named("eps")


ADAM_W = Motif(
    "AdamW",
    tuple(op("addcdiv", weight, _FIRST_MOMENT, _DENOMINATOR) for weight in (scale(_X).named("decay"), _X)),
    distinctive=True,
    returns=("lerp", "averaged", "squares"),
)


def _shares(m: Operands) -> tuple[float | None, float | None]:
    """Those of the first moment and of the gradient, in the new first moment."""
    if m.has("lerp"):
        share = m["lerp"].argument("weight")
        return (None, None) if share is None else (round(1 - share, 12), share)
    alpha, factor = m["averaged"].argument("alpha", default=1), m["share"].factor if m.has("share") else 1
    return m["beta1"].factor, None if alpha is None or factor is None else alpha * factor


def _check_the_recording(m: Operands, s: Draft) -> None:
    update, gradient = m["result"].recorded, m["gradient"].seen
    if not (update and gradient):
        return
    parameter, maker = update.inputs[0].view.storage, gradient.before_copies().maker
    is_changed = maker and not maker.operator.backward
    if (
        maker
        and is_changed
        and (maker.name == "neg" or parameter in [each.view.storage for each in maker.inputs])
    ):
        s.refuse("the gradient is negated or takes in the weights, as with maximize or Adam's weight_decay")
    if update.is_overwritten_later or (update.argument("value", default=1) or 0) > 0:
        s.refuse("the weights do not only take a step against the gradient")


def write_adam_w(m: Operands, s: Draft) -> str:
    (beta1, share), beta2 = _shares(m), m["beta2"].factor
    for kept, added in ((beta1, share), (beta2, m["squares"].argument("value", default=1))):
        if kept is not None and added is not None and not math.isclose(kept + added, 1):
            s.refuse("its moments are not running averages")
    _check_the_recording(m, s)
    # A recording leaves torch's own frames out, so all of torch's update has the one place of its caller.
    places = {step.recorded.operator.place if step.recorded else None for step in m.steps}
    if None in places or len(places) > 1:
        s.condition(
            "the update must be torch's own: both moments corrected for their bias, any decay times lr and "
            "before the step, and neither amsgrad nor maximize"
        )
    betas = None if beta1 is None or beta2 is None else (beta1, beta2)
    s.take("parameter", m["x"])
    s.give("parameter", m["result"])
    s.take("first_moment", m["lerp"].operand("self") or m["beta1"].operand("self"))
    s.take("second_moment", m["beta2"].operand("self"))
    s.give("first_moment", m["lerp"] if m.has("lerp") else m["averaged"])
    s.give("second_moment", m["squares"])
    s.condition("lr, weight_decay and the parameter groups are your optimiser's own: keep them")
    if not m.has("decay"):
        s.condition(
            "no kernel decays the weights. If this is Adam with a weight_decay, AdamW's is not the same"
        )
    optimiser = called(
        "torch.optim.AdamW",
        "parameters",
        lr="lr",
        betas=s.number("betas", betas, "your optimiser's own"),
        eps=s.number("eps", m["eps"].argument("other"), "your optimiser's own"),
        weight_decay="weight_decay" if m.has("decay") else "0",
        fused="True",
    )
    s.once(f"optimizer = {optimiser}")
    return "optimizer.step()"
