"""A residual Add, and the norm of its sum."""

from __future__ import annotations

from pytest_fusionscope.catalogue.motifs.layer_norm import VARIANCE
from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    op,
)

_X, _RESIDUAL = Value("x"), Value("residual")
SUM = add(_X, _RESIDUAL).named("sum")
ADD_RMS_NORM = op("rmsnorm", SUM).named("norm")
ADD_LAYER_NORM = op("layernorm", SUM).named("norm")


def keeps_its_rows(m: Operands) -> bool:
    """A sum that is split into heads before its norm is no residual."""
    return not m.has("sum") or m.width("sum") == m.width("norm")


ADD_THEN_RMS_NORM = Motif("Add+norm", (ADD_RMS_NORM,), keeps_its_rows, returns=("sum",))
ADD_THEN_LAYER_NORM = Motif(
    "Add+norm", (ADD_LAYER_NORM,), keeps_its_rows, returns=("sum",), hazards=(VARIANCE,)
)
