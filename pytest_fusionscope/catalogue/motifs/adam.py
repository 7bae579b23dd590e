"""AdamW's update of one parameter, written out."""

from __future__ import annotations

from pytest_fusionscope.catalogue.ready_made import Motif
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
