"""The calls for attention that is written out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.backends.ascend.calls.attention_calls import (
    INFERENCE,
    TORCH,
    TRAINING,
    suits_inference,
    write_attention,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.attention import ATTENTION, ATTENTION_BACKWARD
from pytest_fusionscope.catalogue.motifs.attention_logits import (
    differs_by_head,
    leading_axes,
    terms,
)
from pytest_fusionscope.catalogue.motifs.attention_operands import (
    ATTENTION_NEEDS,
    LAYOUT_COMMENT,
    attention_dtype,
    bound_attention,
    head_size,
)
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft


def _write(function: str, m: Operands, s: Draft) -> str:
    return f"{LAYOUT_COMMENT}\n{write_attention(function, bound_attention(m, s), s)}"


def _needs_no_more_than_a_mask(m: Operands) -> bool:
    """Only the training operator documents where a bias meets the scale, and takes sinks with any mask."""
    is_plain = not (m.trains or m.has("dropout") or m.has("with_sinks"))
    return is_plain and all(term.kind != "bias" for term in terms(m))


def _is_for_inference(m: Operands) -> bool:
    queries = m.shape("scores")[-2:][0]
    return (
        _needs_no_more_than_a_mask(m)
        and suits_inference(attention_dtype(m), head_size(m), queries)
        and m.width("mixed") == head_size(m)
        and (leading_axes(m) or (1, 1))[1] <= _MOST_HEADS
        and not any(differs_by_head(term, m) for term in terms(m))
        and not (m.has("safe") and queries == 1)
    )


def _suits_torch(m: Operands) -> bool:
    """torch_npu fuses it if a mask is boolean. It gives zeros for a query that sees no key."""
    return (
        _needs_no_more_than_a_mask(m)
        and (m.has("safe") or not terms(m))
        and head_size(m) <= 512
        and head_size(m) % 4 == m.width("mixed") % 4 == 0
    )


_MOST_HEADS = 256
_NEEDS = (
    *ATTENTION_NEEDS,
    Need(
        lambda m: m.width("mixed") <= head_size(m) <= 768,
        "the head size may be 768 at most, and v's no larger than q's",
        "the head size is over 768, or v's is larger than q's",
    ),
)
_FLASH = ReadyMade(
    "FlashAttentionScore",
    ATTENTION,
    _NEEDS,
    TRAINING,
    chips("950 A3 A2"),
    backward=True,
    write=partial(_write, TRAINING),
    takes_alpha=True,
    follows_views=True,
    follows_rows=True,
    since=release("6.0.0"),
)
_FOR_INFERENCE = replace(
    _FLASH,
    kernel="FusedInferAttentionScore",
    call=INFERENCE,
    chips=chips("A3 A2"),
    backward=False,
    write=partial(_write, INFERENCE),
    variant=_is_for_inference,
    since=release("6.0.0"),
)
_BY_TORCH = replace(
    _FLASH, call=TORCH, since=None, backward=None, write=partial(_write, TORCH), variant=_suits_torch
)


ENTRIES = (
    _FOR_INFERENCE,
    _BY_TORCH,
    _FLASH,
    replace(_FLASH, motif=ATTENTION_BACKWARD, needs=(floating("gradient"),)),
)
