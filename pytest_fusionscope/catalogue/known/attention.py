"""Attention written out: softmax(q k^T * scale + mask) v, its backward pass, and the masked softmax alone."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    caveat,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import VIEWS, Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Value,
    add,
    among,
    div,
    either,
    maybe,
    op,
    scale,
    sub,
)

_MATMULS = "plain_matmul batch_matmul"
RUNNING_MAX = "a softmax needs its running max, or large logits overflow"


def _step(inner: Expr) -> Expr:
    return either(
        scale(inner),
        add(inner, ANY),
        among("select", inner),
        op("clip", inner),
        op("tanh", inner).named("cap"),
    )


def logits(scores: Expr) -> Expr:
    """The scores, scaled and masked in any order."""
    return maybe(_step, scores, 5)


def _dropped(inner: Expr) -> Expr:
    return maybe(partial(op, "dropout dropoutgrad"), inner)


def _is_batched(m: Operands, name: str) -> bool:
    """Both operands are activations with a batch of heads. A router's weight has none."""
    return all(len(tensor.shape or ()) > 2 for tensor in m.inputs(name)[:2])


def _head_size(m: Operands) -> int:
    return (m.inputs("scores")[0].elements or 0) * m.width("scores") // m.size("scores")


def _weighs_rows(m: Operands) -> bool:
    """The probabilities are the second product's left operand, as they lie."""
    left = m.inputs("mixed")[0]
    return left.elements == m.size("scores") and (
        "NZ" in left.layout or (left.shape or ())[-1:] == m.shape("scores")[-1:]
    )


_LOGITS = logits(op(_MATMULS).named("scores"))
_LESS_THEIR_MAX = either(sub(_LOGITS, op("reducemax argmaxwithvalue", _LOGITS)), _LOGITS)
_EXP = op("exp", _LESS_THEIR_MAX).named("exp")
_SOFTMAX = either(
    op("softmax scaledmaskedsoftmax", _LESS_THEIR_MAX).named("softmax"),
    div(_EXP, op("reducesum", _EXP).named("softmax")),
)
_ATTENTION = Motif(
    "attention",
    (among(_MATMULS, _dropped(_SOFTMAX), Value("v")).named("mixed"),),
    lambda m: _is_batched(m, "scores") and _is_batched(m, "mixed"),
    through=VIEWS,
    distinctive=True,
)
_INCOMING = Value("incoming")
_SOFTMAX_GRADIENT = among("softmaxgrad scaledmaskedsoftmaxgrad", _dropped(among("batch_matmul", _INCOMING)))
_SCORES_GRADIENT = maybe(
    lambda inner: either(scale(inner), among("select", inner)), _SOFTMAX_GRADIENT.named("gradient"), 3
)
_ATTENTION_BACKWARD = Motif(
    "attention backward",
    (among("batch_matmul", _SCORES_GRADIENT),),
    beside=(among("batch_matmul", _SCORES_GRADIENT),),
    perhaps_beside=(among("batch_matmul", _INCOMING),),
    through=VIEWS,
    distinctive=True,
    is_backward=True,
)
_FLASH = ReadyMade(
    "FlashAttentionScore",
    _ATTENTION,
    (
        Need(lambda m: not m.has("cap"), "", "the logits are soft-capped with a Tanh"),
        Need(
            _weighs_rows,
            "",
            "the probabilities are transposed, or are the right operand of the second MatMul",
        ),
        over_last_axis("softmax", "the softmax"),
        floating("scores"),
        caveat(
            "it cannot clamp: confirm that the clamp only keeps masked logits finite",
            lambda m: "clip" in m.words,
        ),
        caveat(
            "no kernel scales the scores: pass scale=1.0, or the alpha of a baddbmm",
            lambda m: m.words.isdisjoint({"scale", "scaledmaskedsoftmax"}),
            ("scale=scale", "scale=1.0"),
        ),
        caveat("check that your CANN version takes this head size", lambda m: _head_size(m) > 256),
        caveat("pass a mask as atten_mask, where True hides a position, and any additive bias as pse"),
    ),
    "torch_npu.npu_fusion_attention",
    chips("950 A2"),
    backward=True,
    snippet="# scale is the model's own factor, most often head_size**-0.5\n"
    "out = torch_npu.npu_fusion_attention(\n"
    '    q, k, v, heads, "BNSD", atten_mask=mask, scale=scale, keep_prob=1 - dropout\n)[0]',
)


def _in_whole_tiles(m: Operands) -> bool:
    shape = m.shape("result")
    return len(shape) == 4 and all(32 <= size <= 4096 and size % 32 == 0 for size in shape[-2:])


MASKED_SOFTMAX = ReadyMade(
    "ScaledMaskedSoftmaxV2",
    Motif("scale+mask+Softmax", (op("softmax", among("select", scale(Value("x")))),), hazards=(RUNNING_MAX,)),
    (
        Need(
            _in_whole_tiles,
            "x must be 4-D, with its last two axes multiples of 32, up to 4,096",
            "x is not 4-D with its last two axes multiples of 32, up to 4,096",
        ),
        over_last_axis("result", "the softmax"),
    ),
    "torch_npu.npu_scaled_masked_softmax",
    chips("950 A3 A2 310P 910A"),
    backward=True,
    snippet="p = torch_npu.npu_scaled_masked_softmax(scores, mask, scale)",
)
ENTRIES = (_FLASH, replace(_FLASH, motif=_ATTENTION_BACKWARD, needs=(floating("gradient"),)), MASKED_SOFTMAX)
