"""Operators on rows of logits: a masked softmax, the cross-entropy loss, and top-k and top-p filters."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    Call,
    Gradients,
    derivative,
    has_values,
    require,
    require_dtype,
    stand_in,
)

# What the vendor's reference puts where the mask is set. It is finite, so a hidden row comes out uniform.
_HIDDEN_LOGIT = -10_000.0
_DEFAULT_IGNORE_INDEX = -100


@stand_in(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor"
)
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    require_dtype(FLOATS, x=x)
    require_dtype((torch.bool,), mask=mask)
    require(not fixed_triu_mask, "fixed_triu_mask is reserved, and must be False")
    require(x.dim() == 4, f"x must have 4 axes, not {x.dim()}")
    require(
        all(32 <= size <= 4096 and size % 32 == 0 for size in x.shape[2:]),
        f"the last two axes must be multiples of 32 from 32 to 4096, not {list(x.shape[2:])}",
    )
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    require(mask.dim() <= 4 and all(size in (1, full) for size, full in sizes), "mask must broadcast to x")
    return (x.float() * scale).masked_fill(mask, _HIDDEN_LOGIT).softmax(-1).to(x.dtype)


@stand_in(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, "
    "bool fixed_triu_mask) -> Tensor"
)
def npu_scaled_masked_softmax_backward(
    grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    require(not fixed_triu_mask, "fixed_triu_mask is reserved, and must be False")
    weighted = grad.float() * y.float()
    dx = (weighted - y.float() * weighted.sum(-1, keepdim=True)) * scale
    return dx.masked_fill(mask, 0).to(grad.dtype)


@derivative("npu_scaled_masked_softmax")
def _scaled_masked_softmax_gradients(call: Call, grad: Tensor) -> Gradients:
    options = call["mask"], call["scale"], call["fixed_triu_mask"]
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(grad, call.results[0], *options)}


def _target_shares(
    log_prob: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignored: int, smoothing: float
) -> Tensor:
    """How much each log-probability counts towards the loss."""
    classes = torch.arange(log_prob.shape[1], device=log_prob.device)
    counted = (target != ignored)[:, None]
    weights = counted.float() if weight is None else counted * weight
    chosen = (target[:, None] == classes) * weights
    shares = (1 - smoothing) * chosen + smoothing / len(classes) * weights
    return shares / chosen.sum() if reduction == "mean" else shares


@stand_in(
    "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean', "
    "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
    zloss_scale: float,
    return_zloss: bool,
) -> tuple[Tensor, ...]:
    require_dtype(FLOATS, input=x)
    require_dtype((torch.int64,), target=target)
    require_dtype((torch.float32,), weight=weight)
    require(x.dim() == 2 and target.shape == x.shape[:1], "input must be [N, C], and target [N]")
    rows, classes = x.shape
    require(0 < rows <= 200_000 and classes > 0, "N must be from 1 to 200,000, and C at least 1")
    require(weight is None or weight.shape == (classes,), "weight must have one value for each class")
    require(reduction in ("mean", "sum", "none"), f"there is no reduction {reduction!r}")
    require(ignored < classes, "ignore_index must be under the number of classes")
    require(0 <= smoothing < 1, "label_smoothing must be at least 0 and under 1")
    require(zloss_scale == 0 and not return_zloss, "the z-loss is not supported")
    if has_values(target):
        is_class = (target >= 0) & (target < classes)
        require((is_class | (target == ignored)).all(), "each target must be a class or ignore_index")
    log_prob = x.float().log_softmax(-1)
    shares = _target_shares(log_prob, target, weight, reduction, ignored, smoothing)
    # A class with a logit of -inf must add 0, not NaN.
    losses = -(shares * log_prob).masked_fill(shares == 0, 0).sum(-1)
    loss = losses if reduction == "none" else losses.sum(0, keepdim=True)
    return loss.to(x.dtype), log_prob.to(x.dtype), x.new_empty(0), x.new_empty(0)


@stand_in(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None, "
    "Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str reduction='mean', int ignore_index=-100, "
    "float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0) -> Tensor"
)
def npu_cross_entropy_loss_backward(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad_zloss: Tensor | None,
    lse: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
    zloss_scale: float,
) -> Tensor:
    require(zloss_scale == 0, "the z-loss is not supported")
    require(smoothing == 0, "label_smoothing is not supported in training")
    require(
        reduction != "mean" or (weight is None and ignored == _DEFAULT_IGNORE_INDEX),
        "in training, reduction 'mean' takes no weight and only the default ignore_index",
    )
    shares = _target_shares(log_prob, target, weight, reduction, ignored, smoothing)
    dx = log_prob.float().exp() * shares.sum(-1, keepdim=True) - shares
    return (dx * grad.float().reshape(-1, 1)).to(log_prob.dtype)


@derivative("npu_cross_entropy_loss", keeps=(1,))
def _cross_entropy_loss_gradients(call: Call, grad: Tensor) -> Gradients:
    options = {name: call[name] for name in ("weight", "reduction", "ignore_index", "label_smoothing")}
    dx = torch.ops.npu.npu_cross_entropy_loss_backward(grad, call.results[1], call["target"], **options)
    return {"input": dx}


@stand_in("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def npu_top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    require_dtype(FLOATS, logits=logits)
    require_dtype((logits.dtype,), p=p)
    require_dtype((torch.int32,), k=k)
    require(logits.dim() == 2, f"logits must have 2 axes, not {logits.dim()}")
    require(p is not None or k is not None, "p or k must be given")
    rows, vocabulary = logits.shape
    require(all(limit is None or limit.shape == (rows,) for limit in (p, k)), f"p and k must be [{rows}]")
    rising, order = logits.float().sort(dim=-1, stable=True)
    if k is not None:
        most = min(1024, vocabulary)
        require(not has_values(k) or ((k >= 1) & (k <= most)).all(), f"k must be from 1 to {most}")
        lowest_kept = rising.gather(1, vocabulary - k.long()[:, None])
        rising = rising.masked_fill(rising < lowest_kept, -torch.inf)
    if p is not None:
        require(not has_values(p) or ((p >= 0) & (p <= 1)).all(), "p must be from 0 to 1")
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return torch.empty_like(rising).scatter(1, order, rising).to(logits.dtype)
