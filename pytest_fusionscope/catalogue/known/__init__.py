"""The patterns that we know, with the ready-made operators for them. One module for each close family."""

from __future__ import annotations

from pytest_fusionscope.catalogue.known import (
    activation_quant,
    adam,
    add_norm,
    attention,
    convolution,
    epilogues,
    experts,
    gated_units,
    gelu,
    layer_norm,
    linear,
    masked_softmax,
    matmul_groups,
    modulation,
    norm_quant,
    quant_matmul,
    removals,
    rms_norm,
    rope,
    rope_cache,
    sampler,
    step_ends,
    weight_quant,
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
    *masked_softmax.ENTRIES,
    *step_ends.ENTRIES,
    *adam.ENTRIES,
    *sampler.ENTRIES,
    *experts.ENTRIES,
    *activation_quant.ENTRIES,
    *norm_quant.ENTRIES,
    *modulation.ENTRIES,
    *add_norm.ENTRIES,
    *convolution.ENTRIES,
    *weight_quant.ENTRIES,
    *epilogues.ENTRIES,
    *quant_matmul.ENTRIES,
    *rope_cache.ENTRIES,
    *linear.ENTRIES,
    *matmul_groups.ENTRIES,
    rope.PARTIAL_ROPE,
)
REMOVALS = (removals.ROPE_TABLE, removals.ROUND_TRIP)
