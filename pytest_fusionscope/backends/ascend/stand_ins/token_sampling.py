"""Top-k, top-p and min-p filtering, fused with the draw of the next token."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import unwritten
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    has_values,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)

_LARGEST_K = 1024


@stand_in(
    "npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, float? eps=1e-8, "
    "bool? is_need_logits=False, int? top_k_guess=32, Tensor? min_ps=None, int? ks_max=1024, "
    "bool? input_is_logits=True, str? post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)",
    random=True,
)
def npu_top_k_top_p_sample(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    q: Tensor | None,
    eps: float | None,
    is_need_logits: bool | None,
    top_k_guess: int | None,
    min_ps: Tensor | None,
    ks_max: int | None,
    input_is_logits: bool | None,
    post_sample: str | None,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Without `q` the default mode takes the likeliest token. `top_k_guess` is only a hint for speed."""
    require_dtype(FLOATS, logits=logits, top_p=top_p, min_ps=min_ps)
    require_dtype((torch.int32,), top_k=top_k)
    require(logits.dim() == 2, "logits must have 2 dimensions")
    for setting in (top_k, top_p, min_ps):
        require(
            setting is None or setting.shape == logits.shape[:1],
            "top_k, top_p and min_ps must hold one value for each row",
        )
    require(post_sample in (None, "qSample", "multiNomial", "None"), f"unknown post_sample {post_sample!r}")
    if q is not None:
        if post_sample in ("multiNomial", "None"):
            not_imitated(f"q with post_sample={post_sample!r}, where the vendor's page and code differ")
        require(
            q.shape == logits.shape and q.dtype == torch.float32,
            "q must be float32, with the shape of logits",
        )
    are_logits = input_is_logits is not False

    values, tokens = logits.float().sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    k, p = top_k[:, None], top_p[:, None].float()
    # The kernel rounds ks_max up to a multiple of 8. A k beyond it turns top-k off.
    largest_k = min(-(-(ks_max or _LARGEST_K) // 8) * 8, _LARGEST_K, logits.shape[1])
    cuts = (k >= 1) & (k <= largest_k)
    kept = ~cuts | (ranks < k)
    probs = values.masked_fill(~kept, -torch.inf).softmax(1) if are_logits else values * kept
    kept &= (p >= 1) | (probs.cumsum(1) - probs < p)
    if min_ps is not None:
        floor = min_ps[:, None].float()
        kept &= (floor < 1) & (probs >= probs[:, :1] * floor)
    kept |= ranks == 0
    kept_by_token = kept.scatter(1, tokens, kept)

    if post_sample == "multiNomial" and has_values(logits):
        choice = torch.multinomial(probs * kept, 1, generator=generator)
    else:
        if q is not None:
            # The noise goes to the kept tokens in turn: by rank, or by token if the row needed no sorting.
            turn = torch.where(cuts | (p < 1), ranks, kept_by_token.cumsum(1).gather(1, tokens) - 1)
            probs = probs / (q.gather(1, turn.clamp(min=0)).abs() + (1e-8 if eps is None else eps))
        choice = probs.masked_fill(~kept, -torch.inf).argmax(1, keepdim=True)
    if is_need_logits:
        filtered = logits.float().masked_fill(~kept_by_token, -torch.inf if are_logits else 0.0)
    else:
        filtered = unwritten(logits, logits.shape, torch.float32)
    return tokens.gather(1, choice).squeeze(1), filtered
