"""Attention in the one form from which every call for it is written."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_fusionscope.catalogue.snippets import bracketed

# Among the masks: each query sees the keys up to its own place.
CAUSAL = "causal"


@dataclass
class Attention:
    """softmax(scale * q k^T + biases) v, with hidden keys left out. Text is code."""

    operands: tuple[str, str, str] = ("q", "k", "v")
    scale: str = "1.0"
    # Each broadcasts to [batch, heads, queries, keys]. A mask is True where a key is hidden.
    biases: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    masks_differ_by_head: bool = False
    # The biases and masks are the same for every sample, so they need no batch axis.
    is_shared_by_batch: bool = False
    # `mask` may be None, as the capture does not show whether there is one.
    may_lack_mask: bool = False
    # A query that sees no key gives zeros, as under PyTorch's safe softmax.
    is_safe: bool = False
    dropout: str | None = None
    sinks: str | None = None
    layout: str = "BNSD"
    # The result's, where it is another.
    result_layout: str | None = None

    def size(self, tensor: str, axis: str) -> str:
        return f"{tensor}.shape[{self.layout.index(axis)}]"

    def expanded(self, code: str, heads: str) -> str:
        batch = "1" if self.is_shared_by_batch else self.size("q", "B")
        return f"{bracketed(code)}.expand({batch}, {heads}, {self.size('q', 'S')}, {self.size('k', 'S')})"

    def mask_line(self) -> str:
        """The operators broadcast a mask over the heads, but not over the queries."""
        if not self.masks:
            return ""
        heads = self.size("q", "N") if self.masks_differ_by_head else "1"
        lengths = f"{self.size('q', 'S')}, {self.size('k', 'S')}"
        causal = f"{CAUSAL} = torch.ones({lengths}, dtype=torch.bool, device=q.device).triu(1)\n"
        masks = self.masks if len(self.masks) == 1 else map(bracketed, self.masks)
        hidden = self.expanded(" | ".join(masks), heads)
        if self.may_lack_mask:
            hidden = f"None if mask is None else {hidden}"
        return f"{causal if CAUSAL in self.masks else ''}atten_mask = {hidden}\n"
