"""The oldest torch_npu that has each call, and each argument that came later than its call."""

from __future__ import annotations

import re

# The vendor's releases, the oldest first, each with the wheel of the newest torch that it was first made for.
# A release also has wheels for older torches, such as 2.7.1.post2 for 7.3.0: docs/stand-ins.md lists them.
WHEELS = {
    "6.0.0": "2.4.0.post2",
    "7.0.0": "2.5.1",
    "7.1.0": "2.6.0",
    "7.2.0": "2.7.1",
    "7.3.0": "2.9.0",
    "26.0.0": "2.10.0",
    "26.1.0": "2.11.0",
}
# Each without its `npu_`. 6.0.0 is the oldest release that we looked at.
_ADDED = {
    "6.0.0": """add_layer_norm add_rms_norm all_gather_base_mm apply_rotary_pos_emb deep_norm fast_gelu ffn
        fused_infer_attention_score fusion_attention geglu gelu group_norm_silu grouped_matmul
        mm_all_reduce_base mm_reduce_scatter_base moe_finalize_routing moe_gating_top_k_softmax quant_matmul
        rms_norm rms_norm_backward rotary_mul scaled_masked_softmax swiglu weight_quant_batchmatmul
        format_cast""",
    "7.0.0": """cross_entropy_loss dequant_swiglu_quant gemma_rms_norm group_norm_swish
        grouped_matmul_finalize_routing interleave_rope kv_rmsnorm_rope_cache moe_gating_top_k
        moe_init_routing_v2 mrope rotary_mul.rotary_mode grouped_matmul.group_type""",
    "7.1.0": """add_rms_norm_cast add_rms_norm_quant moe_token_permute moe_token_unpermute top_k_top_p
        transpose_batchmatmul grouped_matmul_add_""",
    "7.2.0": """add_rms_norm_dynamic_quant fused_infer_attention_score_v2 rms_norm_quant scatter_pa_kv_cache
        swiglu_quant top_k_top_p_sample add_rms_norm_quant.beta apply_rotary_pos_emb.rotary_mode""",
    "7.3.0": """clipped_swiglu gelu_mul grouped_matmul_add grouped_matmul_swiglu_quant_v2 mla_prolog_v3
        fusion_attention.sink""",
    "26.0.0": """add_rms_norm_dynamic_mx_quant fused_matmul gelu_quant qkv_rms_norm_rope_cache
        quant_matmul_gelu rms_norm_dynamic_mx_quant swiglu_mx_quant grouped_matmul_add.group_list_type
        scatter_pa_kv_cache.cache_mode""",
    "26.1.0": "",
}
SINCE = {f"npu_{name}": release for release, names in _ADDED.items() for name in names.split()}


def newest(releases: set[str]) -> str | None:
    return max(releases, key=list(WHEELS).index, default=None)


def releases_for(code: str) -> set[str]:
    """Of the calls in this code, and of the arguments that it names."""
    calls = re.findall(r"torch_npu\.(npu_\w+)\(", code)
    arguments = re.findall(r"(\w+)=", code)
    further = (f"{call}.{argument}" for call in calls for argument in arguments)
    return {SINCE[call] for call in calls} | {SINCE[name] for name in further if name in SINCE}


def described(release: str) -> str:
    return f"torch_npu {WHEELS[release]} (Ascend's release {release})"
