"""The three calls that compute attention, written from one description of it."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.attention_form import Attention
from pytest_fusionscope.catalogue.snippets import Draft, bracketed, called

INFERENCE, TRAINING = "torch_npu.npu_fused_infer_attention_score", "torch_npu.npu_fusion_attention"
TORCH = "torch.nn.functional.scaled_dot_product_attention"


def _bias_lines(a: Attention) -> str:
    if not a.biases:
        return ""
    return (
        f"scale = {a.scale}\n"
        * (a.scale != "scale")
        + "# The operator scales its bias too, so divide first. The clamp keeps a masked logit finite.\n"
        f"pse = {bracketed(' + '.join(a.biases))} / scale\n"
        "pse = pse.to(v.dtype).clamp(min=torch.finfo(v.dtype).min)\n"
        f"pse = {a.expanded('pse', a.size('q', 'N'))}\n"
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
    return f"{_bias_lines(a)}{a.mask_line()}y = {call}[0]"


def suits_inference(dtype: str | None, head_size: int, queries: int) -> bool:
    """The inference operator's limits on its tensors. It also wants keys and values of one shape."""
    return dtype in ("FLOAT16", "BF16") and head_size <= 512 and (head_size % 16 == 0 or queries == 1)
