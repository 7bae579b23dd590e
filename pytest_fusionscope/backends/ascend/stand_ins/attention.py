"""What the attention operators share: layouts, masks and the softmax.

In a layout's name B is the batch, N the heads, S the positions and D the head size. H is N x D, and T is the
positions of all sequences, end to end. In a mask, true means hidden.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import has_values, require

# The values of `sparse_mode`.
MASK_AND_BAND, MASK_ALONE, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND = range(5)
_TRIANGLE_SIZE = 2048
_NO_LIMIT = 2**31 - 1


def as_bnsd(name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A tensor in any layout as [B, N, S, D]. Sequences that lie end to end make a batch of one."""
    require(tensor.dim() == len(layout), f"in layout {layout}, {name} must have {len(layout)} axes")
    if "H" in layout:
        require(tensor.shape[-1] % heads == 0, f"the last axis of {name} does not make {heads} heads")
        tensor, layout = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads)), layout.replace("H", "ND")
    if "T" in layout:
        tensor, layout = tensor[None], "B" + layout.replace("T", "S")
    tensor = tensor.permute([layout.index(axis) for axis in "BNSD"])
    require(tensor.shape[1] == heads, f"{name} has {tensor.shape[1]} heads in layout {layout}, not {heads}")
    return tensor


def from_bnsd(tensor: Tensor, layout: str) -> Tensor:
    if "T" in layout:
        return from_bnsd(tensor, "B" + layout.replace("T", "S"))[0]
    if "H" in layout:
        return from_bnsd(tensor, layout.replace("H", "ND")).flatten(-2)
    return tensor.permute(["BNSD".index(axis) for axis in layout])


def spans(name: str, ends: list[int], total: int) -> list[slice]:
    """Where each sequence lies, from the running sums of their lengths."""
    found = [slice(start, end) for start, end in pairwise([0, *ends])]
    is_rising = all(span.start <= span.stop for span in found)
    require(ends and is_rising and ends[-1] <= total, f"{name} must be running sums of at most {total}")
    return found


@dataclass
class Masking:
    """A call's mask and sparse mode. Modes 2 to 4 take a fixed triangle, and the mode says what is hidden."""

    mask: Tensor | None
    mode: int
    before: int
    after: int
    zeroes_hidden_rows: bool

    def __post_init__(self) -> None:
        if self.mask is None or self.mode < CAUSAL_FROM_START:
            return
        size = _TRIANGLE_SIZE
        message = f"sparse_mode {self.mode} needs the mask torch.ones({size}, {size}).triu(1), as bool"
        require(self.mask.shape[-2:] == (size, size) and self.mask.numel() == size * size, message)
        if has_values(self.mask):
            triangle = torch.ones(size, size, dtype=torch.bool, device=self.mask.device).triu(1)
            require(torch.equal(self.mask.bool().reshape(size, size), triangle), message)

    def outside_band(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """What the mode itself hides."""
        before, after = self.before, self.after
        if self.mode == MASK_ALONE:
            before, after = _NO_LIMIT, _NO_LIMIT
        elif self.mode in (CAUSAL_FROM_START, CAUSAL_FROM_END):
            before, after = _NO_LIMIT, 0
        ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
        if self.mode in (CAUSAL_FROM_END, BAND):
            ahead = ahead - (keys - queries)
        return (ahead > after) | (ahead < -before)

    def hidden_and_zeroed(self, queries: int, keys: int) -> tuple[Tensor, Tensor] | None:
        """The scores that are hidden, and the rows whose result is set to zero."""
        if self.mask is None:
            return None
        hidden = outside = self.outside_band(queries, keys, self.mask.device)
        if self.mode < CAUSAL_FROM_START:
            hidden = outside | self.mask[..., :queries, :keys].bool()
        # The device finds for itself the rows that the mode hides, but not those that the mask does.
        return hidden, (hidden if self.zeroes_hidden_rows else outside).all(-1, keepdim=True)


class Attended(NamedTuple):
    output: Tensor
    # Of each row of scores: its largest, and the sum of the exponentials once that is subtracted.
    largest: Tensor
    total: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    masking: Masking,
    *,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    dropout: Tensor | None = None,
) -> Attended:
    """softmax(scale x q k^T + bias) v in fp32, on [B, N, S, D]. `dropout` multiplies the probabilities."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    key = key.float().repeat_interleave(heads // key.shape[1], 1)
    value = value.float().repeat_interleave(heads // value.shape[1], 1)
    scores = query.float() @ key.mT * scale
    if bias is not None:
        scores = scores + bias[..., :queries, :keys].float()
    masks = masking.hidden_and_zeroed(queries, keys)
    if masks:
        # The device's value is finite too, so a hidden row averages the values unless it is zeroed.
        scores = scores.masked_fill(masks[0], torch.finfo(torch.float32).min)
    # A sink is one more score, which has no value to add. A score of -inf changes nothing.
    last = scores.new_full((heads,), -torch.inf) if sink is None else sink.float()
    scores = torch.cat([scores, last[:, None, None].expand(batch, heads, queries, 1)], -1)
    largest = scores.amax(-1, keepdim=True).detach()
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights[..., :keys] / total
    if masks:
        probabilities = probabilities.masked_fill(masks[1], 0)
    if dropout is not None:
        probabilities = probabilities * dropout
    return Attended(probabilities @ value, largest, total)


def end_to_end(sequences: list[Attended], length: int) -> Attended:
    """Join the sequences' results. Positions after the last one are zero."""
    joined = [torch.cat(parts, 2) for parts in zip(*sequences, strict=True)]
    return Attended(*(torch.nn.functional.pad(part, (0, 0, 0, length - part.shape[2])) for part in joined))
