"""The call for LayerNorm."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.norm_arguments import (
    epsilon,
    norm_bias,
    norm_weight,
    written_out,
)
from pytest_fusionscope.catalogue.motifs.layer_norm import BATCH_NORM, LAYER_NORM, LAYER_NORM_NEEDS
from pytest_fusionscope.catalogue.motifs.rms_norm import (
    computing_dtype,
)
from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft


def _write(m: Operands, s: Draft) -> str:
    norm, dtype = written_out(m), computing_dtype(m)
    x = s.take("x", m["x"], dtype)
    weight, bias = norm_weight(norm, s, dtype, like=None), norm_bias(norm, s, dtype, like=None)
    s.give("y", m["result"], dtype)
    return f"y = torch.nn.functional.layer_norm({x}, x.shape[-1:], {weight}, {bias}, {epsilon(norm, s)})"


ENTRIES = (
    ReadyMade(
        "LayerNormV3",
        LAYER_NORM,
        LAYER_NORM_NEEDS,
        "torch.nn.functional.layer_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        write=_write,
    ),
    BATCH_NORM,
)
