"""Attention written out: softmax(q k^T * scale + mask) v, and its backward pass."""

from __future__ import annotations

from pytest_fusionscope.catalogue.operands import (
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import VIEWS, Motif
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
    return either(op("dropout dropoutgrad", inner).named("dropout"), inner)


def _is_batched(m: Operands, name: str) -> bool:
    """Both operands are activations with a batch of heads. A router's weight has none."""
    return all(len(tensor.shape or ()) > 2 for tensor in m.inputs(name)[:2])


def _softmax(scores: Expr) -> Expr:
    # A sink is one more logit in each row, whose probability is dropped.
    rows = either(op("concat", scores, Value("sinks")).named("with_sinks"), scores)
    less_their_max = either(sub(rows, op("reducemax argmaxwithvalue", rows).named("max")), rows)
    exp = op("exp", less_their_max).named("exp")
    return either(
        op("softmax scaledmaskedsoftmax", less_their_max).named("softmax"),
        div(exp, op("reducesum", exp).named("softmax")),
    )


def _safe_softmax(scores: Expr) -> Expr:
    """It gives zeros for a row whose logits are all -inf."""
    sees_no_key = op("reduceall", op("equal", scores))
    return op("select", sees_no_key, op("zeroslike"), op("softmax", scores).named("softmax")).named("safe")


def _weighing(probabilities: Expr) -> Expr:
    return among(_MATMULS, _dropped(probabilities), Value("v")).named("mixed")


# PyTorch's own fallback scales q and k, each by the root of the scale, and takes the safe softmax.
_SCALED_FIRST = op(_MATMULS, scale(Value("q")).named("scaled_q"), scale(Value("k")).named("scaled_k"))
_LOGITS = logits(op(_MATMULS).named("scores"))
ATTENTION = Motif(
    "attention",
    (
        _weighing(_safe_softmax(logits(_SCALED_FIRST.named("scores")))),
        _weighing(either(_safe_softmax(_LOGITS), _softmax(_LOGITS))),
    ),
    lambda m: _is_batched(m, "scores") and _is_batched(m, "mixed"),
    # A BroadcastTo repeats grouped heads in an order that only the model knows, so it stays.
    through=VIEWS - {"broadcastto"},
    distinctive=True,
    widens_inside=True,
)
_INCOMING = Value("incoming")
_SOFTMAX_GRADIENT = among("softmaxgrad scaledmaskedsoftmaxgrad", _dropped(among("batch_matmul", _INCOMING)))
_SCORES_GRADIENT = maybe(
    lambda inner: either(scale(inner), among("select", inner)), _SOFTMAX_GRADIENT.named("gradient"), 3
)
ATTENTION_BACKWARD = Motif(
    "attention backward",
    (among("batch_matmul", _SCORES_GRADIENT),),
    beside=(among("batch_matmul", _SCORES_GRADIENT),),
    perhaps_beside=(among("batch_matmul", _INCOMING),),
    through=VIEWS,
    distinctive=True,
    is_backward=True,
)
