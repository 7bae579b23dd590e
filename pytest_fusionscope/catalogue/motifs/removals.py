"""Stretches inside a unit that are better removed than fused."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import (
    Value,
    either,
    maybe,
    op,
    scale,
)

_X = Value("x")
_WAVE = op("cos sin")
_SCALED_WAVE = scale(_WAVE)
_ROUND_TRIP = either(
    op("transdata", maybe(partial(op, "@activation cast"), op("transdata", _X), 3)),
    op("transpose", op("transpose", _X)),
)

ROPE_TABLE = Motif(
    "RoPE table",
    (op("cast", either(_SCALED_WAVE, _WAVE)), _SCALED_WAVE, _WAVE),
    through=frozenset(),
    action="hoist",
    advice="hoist the Cos and Sin table out of the layer, if positions are the same in every layer",
)
ROUND_TRIP = Motif(
    "layout chain",
    (_ROUND_TRIP,),
    lambda m: m.shape("x") == m.shape("result"),
    through=frozenset(),
    action="delete",
    advice="keep the tensor in one layout, after confirming that the second conversion undoes the first",
)
REMOVALS = (ROPE_TABLE, ROUND_TRIP)
