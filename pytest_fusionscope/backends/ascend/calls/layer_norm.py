"""The call for LayerNorm."""

from __future__ import annotations

from pytest_fusionscope.catalogue.motifs.layer_norm import (
    BATCH_NORM,
    LAYER_NORM,
    LAYER_NORM_NEEDS,
    write_layer_norm,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips

ENTRIES = (
    ReadyMade(
        "LayerNormV3",
        LAYER_NORM,
        LAYER_NORM_NEEDS,
        "torch.nn.functional.layer_norm",
        chips("950 A3 A2 310P"),
        backward=True,
        second_derivative=True,
        write=write_layer_norm,
    ),
    BATCH_NORM,
)
