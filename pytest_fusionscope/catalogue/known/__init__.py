"""The patterns that we know, with the ready-made operators for them. One module for each close family."""

from __future__ import annotations

from pytest_fusionscope.catalogue.known import (
    activation_quant,
    add_norm,
    attention,
    convolution,
    epilogues,
    experts,
    gated_units,
    gelu,
    layer_norm,
    matmul_groups,
    modulation,
    norm_quant,
    removals,
    rms_norm,
    rope,
    rope_cache,
    step_ends,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade

# In the order in which they are looked for. A bare Motif has no operator, so someone must write its kernel.
# Rule 1 comes first: each of these counts as one operator in the patterns after it.
DECOMPOSED: tuple[ReadyMade | Motif, ...] = (
    *layer_norm.ENTRIES,
    *rms_norm.ENTRIES,
    *rope.ENTRIES,
    gated_units.CLIPPED_SWIGLU,
    *gelu.ENTRIES,
    *gated_units.ENTRIES,
)
# Of two that share a kernel the earlier wins, so the larger stands first.
COMPOSED: tuple[ReadyMade | Motif, ...] = (
    *attention.ENTRIES,
    *step_ends.ENTRIES,
    *experts.ENTRIES,
    *activation_quant.ENTRIES,
    *norm_quant.ENTRIES,
    *modulation.ENTRIES,
    *add_norm.ENTRIES,
    *convolution.ENTRIES,
    *epilogues.ENTRIES,
    *matmul_groups.ENTRIES,
    *rope_cache.ENTRIES,
)
REMOVALS = (removals.ROPE_TABLE, removals.ROUND_TRIP)
