"""The three calls that compute attention, written from one description of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.snippets import Draft, bracketed, called

INFERENCE, TRAINING = "torch_npu.npu_fused_infer_attention_score", "torch_npu.npu_fusion_attention"
TORCH = "torch.nn.functional.scaled_dot_product_attention"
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

    def _expanded(self, code: str, heads: str) -> str:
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
        hidden = self._expanded(" | ".join(masks), heads)
        if self.may_lack_mask:
            hidden = f"None if mask is None else {hidden}"
        return f"{causal if CAUSAL in self.masks else ''}atten_mask = {hidden}\n"

    def bias_lines(self) -> str:
        if not self.biases:
            return ""
        return (
            f"scale = {self.scale}\n"
            * (self.scale != "scale")
            + "# The operator scales its bias too, so divide first. The clamp keeps a masked logit finite.\n"
            f"pse = {bracketed(' + '.join(self.biases))} / scale\n"
            "pse = pse.to(v.dtype).clamp(min=torch.finfo(v.dtype).min)\n"
            f"pse = {self._expanded('pse', self.size('q', 'N'))}\n"
        )


def write_attention(function: str, a: Attention, s: Draft) -> str:
    """It sets `y`."""
    hidden = "atten_mask" if a.masks else None
    if a.masks or a.biases:
        s.condition("the lines before the call cost a copy: run them once for layers that share their inputs")
    # The operators guard against a query with no key only on request, as that costs time.
    precision = "2" if a.is_safe and a.masks else None
    if function == TORCH:
        call = called(TORCH, *a.operands, attn_mask=hidden and "~atten_mask", scale=a.scale)
        return f"{a.mask_line()}y = {call}"
    s.needs_release(release("7.3.0" if a.sinks else "6.0.0"))
    if function == INFERENCE:
        call = called(
            INFERENCE,
            *a.operands,
            atten_mask=hidden,
            num_heads=a.size("q", "N"),
            num_key_value_heads=a.size("k", "N"),
            scale=a.scale,
            input_layout=f'"{"_".join(filter(None, (a.layout, a.result_layout)))}"',
            inner_precise=precision,
        )
        return f"{a.mask_line()}y = {call}[0]"
    call = called(
        TRAINING,
        *a.operands,
        a.size("q", "N"),
        f'"{a.layout}"',
        pse="pse" if a.biases else None,
        atten_mask=hidden,
        scale="scale" if a.biases else a.scale,
        keep_prob=a.dropout and f"1 - {a.dropout}",
        inner_precise=precision,
        sink=a.sinks,
    )
    return f"{a.bias_lines()}{a.mask_line()}y = {call}[0]"


def suits_inference(dtype: str | None, head_size: int, queries: int) -> bool:
    """The inference operator's limits on its tensors. It also wants keys and values of one shape."""
    return dtype in ("FLOAT16", "BF16") and head_size <= 512 and (head_size % 16 == 0 or queries == 1)
