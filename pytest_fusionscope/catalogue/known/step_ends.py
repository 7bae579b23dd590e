"""What ends a step: the loss, the sampler, and the loops over parameters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.catalogue.operands import (
    Need,
    caveat,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Op,
    Value,
    add,
    among,
    either,
    maybe,
    op,
    scale,
    shift,
)

_X = Value("x")
_SORTED = op("sort", _X).named("sort")


def _masked(values: Expr, test: Expr) -> Op:
    return among("select", values, maybe(partial(among, "viewcopy"), test))


_TOP_K = _masked(_SORTED, among("compare", _SORTED, op("@gather", _SORTED))).named("top_k")
_KEPT = either(_TOP_K, _SORTED)
_TOP_P = _masked(_KEPT, among("compare", op("cumsum", op("softmax", _KEPT))))

_CROSS_ENTROPY = ReadyMade(
    "CrossEntropyLoss",
    Motif("cross entropy", (op("nllloss", op("logsoftmax", _X).named("softmax")),)),
    (
        floating("x"),
        Need(lambda m: len(m.shape("x")) == 2, "the logits must be 2-D", "the logits are not 2-D"),
        over_last_axis("softmax", "the softmax"),
    ),
    "torch_npu.npu_cross_entropy_loss",
    chips("950 A3 A2"),
    backward=True,
    snippet='loss = torch_npu.npu_cross_entropy_loss(logits, labels, reduction="mean")[0]',
)

_GRADIENT = Value("gradient")
_FIRST_MOMENT = either(among("lerp", _GRADIENT), add(scale(ANY), maybe(scale, _GRADIENT)))
_SECOND_MOMENT = op("addcmul", scale(ANY), _GRADIENT, _GRADIENT)
_DENOMINATOR = shift(scale(op("sqrt", _SECOND_MOMENT)))

ENTRIES = (
    _CROSS_ENTROPY,
    replace(
        _CROSS_ENTROPY,
        motif=Motif(
            "cross entropy backward",
            (among("logsoftmaxgrad", op("nlllossgrad").named("x")),),
            is_backward=True,
        ),
    ),
    ReadyMade(
        "ApplyTopKTopPWithSorted",
        Motif("sampler", (among("@scatter", _TOP_P, _SORTED),), distinctive=True, still_runs=("sort",)),
        (floating("x"), caveat("its call still launches the Sort, so that time is not saved")),
        "torch_npu.npu_top_k_top_p",
        chips("950 A3 A2"),
        backward=None,
        snippet="logits = torch_npu.npu_top_k_top_p(logits, p, k)",
    ),
    ReadyMade(
        "ApplyAdamW",
        Motif(
            "AdamW",
            tuple(
                op("addcdiv", weight, _FIRST_MOMENT, _DENOMINATOR)
                for weight in (scale(_X).named("decay"), _X)
            ),
            distinctive=True,
        ),
        (
            floating("x"),
            caveat(
                "no kernel decays the weights: pass weight_decay=0. Adam's own weight_decay is not AdamW's",
                lambda m: not m.has("decay"),
                ("weight_decay=decay", "weight_decay=0"),
            ),
        ),
        "torch_npu.npu_apply_adam_w",
        chips("950 A3 A2 310P 910A"),
        backward=None,
        snippet="optimizer = torch_npu.optim.NpuFusedAdamW(params, lr, betas, eps, weight_decay=decay)",
        takes_alpha=True,
    ),
    ReadyMade(
        "ForeachNorm",
        Motif(
            "sum of norms",
            (among("sum shift", op("pow square", op("lpnorm", _X).named("norm"))),),
            lambda m: m.size("norm") == 1,
        ),
        (caveat("one call must take the whole loop's tensors as a list"),),
        "torch._foreach_norm",
        None,
        backward=None,
        snippet="total = torch.stack(torch._foreach_norm(gradients, 2)).square().sum()",
    ),
)
