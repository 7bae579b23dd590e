"""Ascend's ready-made operators, one module for each close family.

A pattern that is drawn round one such operator stands beside its call, and the rest in catalogue/motifs.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls import (
    activation_quant,
    adam,
    add_norm,
    attention,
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
    rms_norm,
    rope,
    rope_cache,
    sampler,
    step_ends,
    weight_quant,
)
from pytest_fusionscope.catalogue.motifs import convolution
from pytest_fusionscope.catalogue.ready_made import Entries, Motif, ReadyMade


def _titled(*entries: ReadyMade | Motif) -> Entries:
    """Nearly every call is of one package, so the plan's titles leave that out."""
    return tuple(
        replace(entry, title=entry.advice.replace("Call torch_npu.", "Call "))
        if isinstance(entry, ReadyMade)
        else entry
        for entry in entries
    )


# In the order in which they are looked for.
# Rule 1 comes first: each of these counts as one operator in the patterns after it.
DECOMPOSED = _titled(
    *layer_norm.ENTRIES,
    *rms_norm.ENTRIES,
    *rope.ENTRIES,
    gated_units.CLIPPED_SWIGLU,
    *gelu.ENTRIES,
    *gated_units.ENTRIES,
)
# Of two that share a kernel the earlier wins, so the larger stands first.
COMPOSED = _titled(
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
