"""Calls of the stand-ins for norms, activations, RoPE, attention and logits, for test_vendor_wheel.py."""

import torch


def half(*shape):
    return torch.randn(shape).bfloat16()


def single(*shape):
    return torch.randn(shape)


def flags(*shape):
    return torch.rand(shape) < 0.3


def call(*args, **kwargs):
    return args, kwargs


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def grouped(query_shape, key_shape):
    return half(*query_shape), half(*key_shape), half(*key_shape)


def bnsd(queries=3):
    return grouped((2, 4, queries, 16), (2, 2, 5, 16))


def infer(inputs, layout, **options):
    return call(*inputs, num_heads=4, num_key_value_heads=2, input_layout=layout, **options)


SAMPLES = {
    "npu_rms_norm": [
        lambda: call(half(2, 3, 8), half(8)),
        lambda: call(half(2, 3, 8), single(3, 8), 1e-5),
    ],
    "npu_rms_norm_backward": [lambda: call(half(2, 3, 8), half(2, 3, 8), half(8), single(2, 3, 1))],
    "npu_gemma_rms_norm": [lambda: call(half(2, 3, 8), half(8))],
    "npu_add_rms_norm": [lambda: call(half(2, 3, 8), half(2, 3, 8), half(8))],
    "npu_add_rms_norm_cast": [lambda: call(half(2, 3, 8), half(2, 3, 8), half(8))],
    "npu_add_layer_norm": [lambda: call(half(2, 3, 8), half(2, 3, 8), single(8), single(8), 1e-6, True)],
    "npu_add_layer_norm_backward": [
        lambda: call(half(3, 8), half(3, 8), half(3, 8), single(3, 1), single(3, 1), half(8), None)
    ],
    "npu_deep_norm": [lambda: call(half(2, 3, 8), half(2, 3, 8), half(3, 8), half(3, 8))],
    "npu_deep_norm_backward": [
        lambda: call(single(3, 8), single(3, 8), single(3, 8), single(8), single(3, 1), single(3, 1))
    ],
    "npu_group_norm_silu": [
        lambda: call(half(2, 6, 3, 3), half(6), half(6), 3),
        lambda: call(half(2, 6), None, None, 2),
    ],
    "npu_group_norm_swish": [lambda: call(half(2, 6, 5), 3, half(6), half(6))],
    "npu_group_norm_swish_grad": [
        lambda: call(half(2, 6, 5), half(2, 6, 5), 3, half(6), half(6), half(2, 3), half(2, 3), [True] * 3)
    ],
    "npu_gelu": [lambda: call(half(3, 8), approximate="tanh")],
    "npu_gelu_backward": [lambda: call(half(3, 8), half(3, 8))],
    "npu_fast_gelu": [lambda: call(half(3, 8))],
    "npu_fast_gelu_backward": [lambda: call(half(3, 8), half(3, 8))],
    "npu_gelu_mul": [lambda: call(half(3, 8))],
    "npu_geglu": [lambda: call(half(3, 8)), lambda: call(single(4, 3), 0, 0, True)],
    "npu_geglu_grad": [lambda: call(half(3, 4), half(3, 8), half(3, 4))],
    "npu_swiglu": [lambda: call(half(3, 8)), lambda: call(single(4, 3), 0)],
    "npu_swiglu_backward": [lambda: call(half(3, 4), half(3, 8))],
    "npu_clipped_swiglu": [
        lambda: call(half(3, 8)),
        lambda: call(half(3, 4, 5), dim=1, interleaved=False, group_index=torch.tensor([1, 1])),
    ],
    "npu_rotary_mul": [
        lambda: call(half(2, 4, 3, 8), single(1, 1, 3, 8), single(1, 1, 3, 8)),
        lambda: call(half(3, 4, 8), half(3, 1, 8), half(3, 1, 8), "interleave"),
    ],
    "npu_rotary_mul_backward": [
        lambda: call(half(2, 4, 3, 8), half(2, 4, 3, 8), single(1, 1, 3, 8), single(1, 1, 3, 8))
    ],
    "npu_apply_rotary_pos_emb": [
        lambda: call(half(2, 3, 4, 64), half(2, 3, 2, 64), half(2, 3, 1, 64), half(2, 3, 1, 64))
    ],
    "npu_interleave_rope": [lambda: call(half(2, 4, 3, 64), half(2, 1, 3, 64), half(2, 1, 3, 64))],
    "npu_fusion_attention": [
        lambda: call(*bnsd(), 4, "BNSD", atten_mask=flags(3, 5), sink=single(4), keep_prob=0.9),
        lambda: call(*grouped((2, 3, 4, 8), (2, 5, 2, 8)), 4, "BSND", atten_mask=triangle(), sparse_mode=3),
        lambda: call(half(2, 3, 32), half(2, 5, 16), half(2, 5, 8), 4, "BSH", pse=half(1, 4, 3, 5)),
        lambda: call(*grouped((3, 2, 32), (5, 2, 16)), 4, "SBH"),
        lambda: call(
            *grouped((5, 4, 8), (7, 2, 8)), 4, "TND", actual_seq_qlen=[2, 5], actual_seq_kvlen=[3, 7]
        ),
    ],
    "npu_fusion_attention_grad": [lambda: call(*bnsd(), half(2, 4, 3, 16), 4, "BNSD", sink=single(4))],
    "npu_fused_infer_attention_score": [
        lambda: infer(bnsd(), "BNSD", atten_mask=flags(2, 1, 3, 5), pse_shift=half(1, 4, 3, 5)),
        lambda: infer(bnsd(), "BNSD_BSND", softmax_lse_flag=True),
        lambda: infer(bnsd(1), "BNSD", atten_mask=flags(2, 5), actual_seq_lengths_kv=[3, 5]),
        lambda: infer(grouped((2, 3, 4, 16), (2, 5, 2, 16)), "BSND", atten_mask=triangle(), sparse_mode=3),
        lambda: infer(
            grouped((2, 1, 64), (3, 16, 32)),
            "BSH",
            block_table=torch.tensor([[2, 0], [1, 0]], dtype=torch.int32),
            block_size=16,
            actual_seq_lengths_kv=[20, 7],
        ),
        lambda: call(
            *grouped((2, 4, 2, 512), (2, 1, 5, 512)),
            query_rope=half(2, 4, 2, 64),
            key_rope=half(2, 1, 5, 64),
            num_heads=4,
            num_key_value_heads=1,
            input_layout="BNSD_NBSD",
        ),
    ],
    "npu_fused_infer_attention_score_v2": [
        lambda: call(*bnsd(), num_query_heads=4, num_key_value_heads=2, input_layout="BNSD"),
        lambda: call(
            *grouped((5, 4, 64), (7, 2, 64)),
            num_query_heads=4,
            num_key_value_heads=2,
            input_layout="TND",
            actual_seq_qlen=[2, 5],
            actual_seq_kvlen=[3, 7],
            learnable_sink=half(4),
            return_softmax_lse=True,
        ),
    ],
    "npu_scaled_masked_softmax": [lambda: call(half(1, 2, 32, 32), flags(1, 1, 32, 32), 0.5)],
    "npu_scaled_masked_softmax_backward": [
        lambda: call(half(1, 2, 32, 32), half(1, 2, 32, 32), flags(1, 1, 32, 32), 0.5, False)
    ],
    "npu_cross_entropy_loss": [
        lambda: call(half(3, 8), torch.tensor([1, 7, -100])),
        lambda: call(single(3, 8), torch.tensor([1, 7, 0]), reduction="none"),
    ],
    "npu_cross_entropy_loss_backward": [lambda: call(half(1), half(3, 8), torch.tensor([1, 7, 0]))],
    "npu_top_k_top_p": [
        lambda: call(half(2, 8), torch.tensor([0.5, 0.9]).bfloat16(), torch.tensor([2, 5], dtype=torch.int32))
    ],
    "adaln": [lambda: call(half(2, 3, 8), half(2, 8), half(2, 1, 8))],
    "npu_matmul_add_fp32": [lambda: call(half(5, 3), half(5, 4), single(4, 3))],
}
