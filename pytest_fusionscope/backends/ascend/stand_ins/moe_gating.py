"""Routers, which choose each token's experts and their weights."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import leave_out, plus, unwritten
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    Call,
    Gradients,
    derivative,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)

# The values of `norm_type`.
_SOFTMAX, _SIGMOID = 0, 1


def _best(scores: Tensor, k: int) -> Tensor:
    """The positions of the `k` highest. A tie goes to the lower position, which `topk` does not promise."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :k]


@stand_in(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)"
)
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x=x)
    require_dtype((torch.bool,), finished=finished)
    require(x.dim() in (2, 3), "x must have 2 or 3 dimensions")
    require(0 < k <= min(x.shape[-1], 1024), "k must be from 1 to the number of experts, and at most 1024")
    scores = x.float().softmax(-1)
    experts = _best(scores, k)
    weights = scores.gather(-1, experts).to(x.dtype)
    if finished is not None:
        require(finished.shape == x.shape[:-1], "finished must hold one value for each token")
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    # Every token's first choice is numbered before any token's second.
    numbers = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    return weights, experts.int(), numbers.reshape(k, experts.numel() // k).T.reshape(experts.shape)


@stand_in(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
    "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, "
    "int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, "
    "Tensor, Tensor)"
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sigmoid weights are always divided by their sum, and softmax weights never."""
    leave_out(input_ids=input_ids, tid2eid=tid2eid)
    require_dtype(FLOATS, x=x)
    require_dtype((x.dtype,), bias=bias)
    require(x.dim() == 2, "x must have 2 dimensions")
    require(bias is None or bias.shape == x.shape[1:], "bias must hold one value for each expert")
    require(renorm == 0, "renorm must be 0")
    require(group_select_mode in (0, 1), "group_select_mode must be 0 or 1")
    if norm_type not in (_SOFTMAX, _SIGMOID):
        not_imitated(f"norm_type={norm_type}")
    require(1 <= k_group <= group_count, "k_group must be from 1 to group_count")
    size, spare = divmod(x.shape[1], group_count)
    require(size > 2 and not spare, "group_count must divide the experts into groups of more than 2")
    require(
        (size + -size % 32) * group_count <= 2048,
        "there may be 2048 experts, with each group rounded up to 32",
    )
    require(1 <= k <= size * k_group, "k must be from 1 to the number of experts in k_group groups")

    scores = x.float().sigmoid() if norm_type == _SIGMOID else x.float().softmax(-1)
    # The bias steers the choice, and stays out of the weights.
    grouped = plus(scores, bias).unflatten(1, (group_count, size))
    merit = grouped.topk(2).values.sum(-1) if group_select_mode == 1 else grouped.amax(-1)
    passed_over = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, k_group), False)
    experts = _best(grouped.masked_fill(passed_over[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, experts)
    if norm_type == _SIGMOID:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    kept_scores = scores if out_flag else unwritten(x, x.shape, torch.float32)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), kept_scores


@stand_in(
    "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int renorm=0, "
    "int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor"
)
def npu_moe_gating_top_k_backward(
    scores: Tensor,
    grad: Tensor,
    experts: Tensor,
    *,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Tensor:
    require(norm_type == _SIGMOID, "only sigmoid gating (norm_type=1) has a derivative")
    require(renorm == 0, "renorm must be 0")
    require_dtype((torch.float32,), x_norm=scores)
    chosen = scores.gather(1, experts.long())
    total = chosen.sum(1, keepdim=True) + eps
    scaled = grad.float() * routed_scaling_factor
    grad_chosen = (scaled - (scaled * chosen / total).sum(1, keepdim=True)) / total
    grad_scores = torch.zeros_like(scores).scatter_add(1, experts.long(), grad_chosen)
    return (grad_scores * scores * (1 - scores)).to(grad.dtype)


@derivative("npu_moe_gating_top_k", keeps=(1, 2))
def _gating_gradient(call: Call, grad: Tensor) -> Gradients:
    if not call["out_flag"]:
        raise RuntimeError(
            "npu_moe_gating_top_k: the derivative reads the third result, "
            "which the device writes only with out_flag=True"
        )
    options = {name: call[name] for name in ("renorm", "norm_type", "routed_scaling_factor", "eps")}
    _, experts, scores = call.results
    return {"x": torch.ops.npu.npu_moe_gating_top_k_backward(scores, grad, experts, **options)}
