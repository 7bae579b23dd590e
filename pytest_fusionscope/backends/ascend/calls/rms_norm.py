"""The call for RMSNorm."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, written_out
from pytest_fusionscope.catalogue.motifs.rms_norm import (
    OVER_THE_LAST_AXIS,
    RMS_NORM,
    RMS_NORM_BACKWARD,
    RMS_NORM_NEEDS,
    computing_dtype,
)
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called


def _write(m: Operands, s: Draft) -> str:
    norm, dtype = written_out(m), computing_dtype(m)
    # The operator takes a weight in fp32 beside any x.
    is_wide = m.has("one_plus") or m["weight"].dtype == "FLOAT"
    takes_wide = m.chips == () or not {Chip.ASCEND_310P, Chip.ASCEND_910A} & set(m.chips)
    x = s.take("x", m["x"], dtype)
    weight = norm_weight(norm, s, "FLOAT" if is_wide and takes_wide else dtype, like=x)
    s.give("y", m["result"], dtype)
    return f"y = {called('torch_npu.npu_rms_norm', x, weight, epsilon=epsilon(norm, s))}[0]"


_RMS_NORM = ReadyMade(
    "RmsNorm",
    RMS_NORM,
    (*RMS_NORM_NEEDS, Need(lambda m: len(m.shape("x")) > 1, "", "x is a single row with no batch axis")),
    "torch_npu.npu_rms_norm",
    chips("950 A3 A2 310P 910A"),
    backward=True,
    write=_write,
    since=release("6.0.0"),
)

ENTRIES = (
    _RMS_NORM,
    replace(_RMS_NORM, motif=RMS_NORM_BACKWARD, needs=(OVER_THE_LAST_AXIS, floating("incoming"))),
)
