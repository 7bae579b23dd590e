"""MatMuls that read one input, packed into one."""

from __future__ import annotations

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.linear import PACKED_MATMULS, write_packed
from pytest_fusionscope.catalogue.ready_made import ReadyMade

ENTRIES = (
    ReadyMade(
        "MatMulV3",
        PACKED_MATMULS,
        (),
        "torch.nn.functional.linear",
        tuple(Chip),
        backward=True,
        second_derivative=True,
        write=write_packed,
        title="Pack the weights of MatMuls that read one input",
    ),
)
