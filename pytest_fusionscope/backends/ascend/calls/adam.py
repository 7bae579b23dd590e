"""The fused optimiser for AdamW's update."""

from __future__ import annotations

import math

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.adam import ADAM_W
from pytest_fusionscope.catalogue.operands import (
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called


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


def _adam_w(m: Operands, s: Draft) -> str:
    (beta1, share), beta2 = _shares(m), m["beta2"].factor
    for kept, added in ((beta1, share), (beta2, m["squares"].argument("value", default=1))):
        if kept is not None and added is not None and not math.isclose(kept + added, 1):
            s.refuse("its moments are not running averages")
    _check_the_recording(m, s)
    # A recording leaves torch's own frames out, so all of torch's update has the one place of its caller.
    places = {step.recorded.operator.place if step.recorded else None for step in m.steps}
    if None in places or len(places) > 1:
        s.condition(
            "the update must be torch's own: both moments corrected for their bias, any decay before the "
            "step, and neither amsgrad nor maximize"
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
    s.condition(
        "with a GradScaler, unscale the gradients and skip bad steps yourself: torch_npu ignores both"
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


ENTRIES = (
    ReadyMade(
        "ApplyAdamW",
        ADAM_W,
        (floating("x"),),
        "torch.optim.AdamW",
        chips("950 A3 A2 310P 910A"),
        backward=None,
        write=_adam_w,
        takes_alpha=True,
        since=release("6.0.0"),
        title="Fuse the optimiser's step with torch.optim.AdamW(fused=True)",
    ),
)
