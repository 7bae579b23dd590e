"""Valid calls of the quantising, MatMul, MoE, collective, cache and sampling stand-ins."""

import torch

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def call(*args, **kwargs):
    return args, kwargs


def real(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def scales(*shape, dtype=FP32):
    return (torch.rand(shape) / 100 + 0.01).to(dtype)


def int8(*shape):
    return torch.randint(-100, 100, shape, dtype=torch.int8)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def int64(*values):
    return torch.tensor(values)


def trained(*shape):
    """The MX norms return rstd, as their shape functions do, only for an input that requires a gradient."""
    return real(*shape).requires_grad_()


def mla_prolog(*tokens, **options):
    weights = real(1024, 1536) / 32, real(1536, 2 * 192) / 32, real(2, 128, 512) / 8, real(1024, 576) / 32
    tables = real(1536), real(512), real(*tokens, 64), real(*tokens, 64)
    caches = real(2, 16, 1, 512), real(2, 16, 1, 64)
    index = torch.arange(torch.Size(tokens).numel()).reshape(tokens) * 5
    return call(real(*tokens, 1024), *weights, *tables, *caches, cache_index=index, **options)


def qkv_cache(**options):
    inputs = real(3, 4 * 128), real(128), real(128), real(3, 128), real(3, 128), int64(17, -1, 2)
    written = real(3, 2 * 128), real(2, 8, 16, 16), real(2, 8, 16, 16)
    return call(*inputs, *written, [1, 3, 4, 128], [2, 1, 1], **options)


def kv_cache(index, *cache_shape, **options):
    inputs = real(2, 1, 2, 576), real(512), real(2, 1, 2, 64), real(2, 1, 2, 64), index
    return call(*inputs, real(*cache_shape, 64), real(*cache_shape, 512), **options)


def finalize_routing(**options):
    routing = {"logit": scales(4), "row_index": int64(0, 1, 1, 0), "pertoken_scale": scales(4)}
    return call(int8(4, 16), int8(2, 16, 256), int64(1, 3), scale=scales(2, 256), **routing, **options)


def choices():
    return int32([2, 0], [1, 2], [0, 1])


def places():
    return int32(4, 0, 2, 5, 1, 3)


SAMPLES = {
    "npu_quantize": [
        lambda: call(real(2, 3, 8), scales(3), None, torch.qint8),
        lambda: call(real(2, 8), scales(1), int32(3), torch.quint8, -1),
        lambda: call(real(2, 8), real(8), real(8), torch.qint8, -1, False),
    ],
    "npu_dynamic_quant": [
        lambda: call(real(2, 3, 8)),
        lambda: call(real(3, 8), smooth_scales=real(2, 8), group_index=int32(1, 3)),
        lambda: call(real(3, 8), dst_type=FP8, quant_mode="pertensor"),
    ],
    "npu_dynamic_mx_quant": [
        lambda: call(real(2, 96)),
        lambda: call(real(2, 70, 3), axis=1, dst_type=FP8, scale_alg=1),
    ],
    "npu_anti_quant": [
        lambda: call(int8(2, 8), scales(8)),
        lambda: call(int8(2, 8), scales(1), offset=scales(1), dst_dtype=BF16),
    ],
    "npu_rms_norm_quant": [lambda: call(real(2, 8), real(8), real(8), real(1), int8(1))],
    "npu_add_rms_norm_quant": [lambda: call(real(2, 8), real(2, 8), real(8), scales(8, dtype=BF16), None)],
    "npu_add_rms_norm_dynamic_quant": [
        lambda: call(real(2, 3, 8), real(2, 3, 8), real(8)),
        lambda: call(real(2, 8), real(2, 8), real(8), smooth_scale1=real(8), smooth_scale2=real(8)),
        lambda: call(real(2, 8), real(2, 8), real(8), output_mask=[False, True]),
    ],
    "npu_rms_norm_dynamic_mx_quant": [
        lambda: call(trained(2, 96), real(96)),
        lambda: call(trained(2, 96), real(96), dst_type=FP8),
    ],
    "npu_add_rms_norm_dynamic_mx_quant": [
        lambda: call(trained(2, 96), trained(2, 96), real(96)),
        lambda: call(trained(2, 96), trained(2, 96), real(96), dst_type=FP8),
    ],
    "npu_swiglu_quant": [
        lambda: call(real(2, 3, 16), quant_mode=1, dst_type=torch.int8),
        lambda: call(real(3, 16), smooth_scales=scales(2, 8), offsets=scales(2, 8), group_index=int32(1, 3)),
    ],
    "npu_dequant_swiglu_quant": [
        lambda: call(real(3, 16), quant_mode=1, swiglu_mode=1),
        lambda: call(
            int8(3, 128).int(),
            weight_scale=scales(2, 128),
            activation_scale=scales(3),
            group_index=int64(1, 2),
            quant_mode=1,
        ),
    ],
    "npu_swiglu_mx_quant": [lambda: call(real(2, 192)), lambda: call(real(2, 192), dst_type=FP8)],
    "npu_gelu_quant": [
        lambda: call(real(2, 3, 8)),
        lambda: call(real(2, 8), input_scale=scales(8), quant_mode="static"),
    ],
    "npu_format_cast": [lambda: call(int8(4, 8), 29)],
    "npu_fused_matmul": [
        lambda: call(real(3, 8), real(8, 4), fused_op_type="gelu_erf"),
        lambda: call(real(2, 3, 8), real(2, 8, 4), x3=real(3, 4), fused_op_type="add"),
    ],
    "npu_transpose_batchmatmul": [
        lambda: call(real(3, 2, 16), real(2, 16, 32), perm_x1=[1, 0, 2]),
        lambda: call(real(4, 3, 16), real(4, 16, 32), batch_split_factor=2),
    ],
    "npu_ffn": [
        lambda: call(real(2, 3, 8), real(8, 4), real(4, 8), "gelu"),
        lambda: call(real(3, 8), real(2, 8, 4), real(2, 4, 8), "relu", expert_tokens=[1, 2]),
    ],
    "npu_quant_matmul": [
        lambda: call(int8(3, 8), int8(8, 4), scales(4)),
        lambda: call(
            int8(2, 3, 8), int8(8, 4), scales(4), pertoken_scale=scales(3), bias=real(4), output_dtype=BF16
        ),
    ],
    "npu_quant_matmul_gelu": [lambda: call(int8(3, 8), int8(8, 4), scales(3), scales(4))],
    "npu_weight_quant_batchmatmul": [
        lambda: call(real(3, 8), int8(8, 4), real(4)),
        lambda: call(real(3, 64), int8(64, 4), real(2, 4), real(2, 4), scales(4), antiquant_group_size=32),
    ],
    "npu_grouped_matmul": [
        lambda: call([real(3, 8)], [real(2, 8, 4)], group_list=int64(1, 3), split_item=2, group_type=0),
        lambda: call([real(3, 8).T], [real(3, 4)], group_list=int64(1, 3), split_item=3, group_type=2),
        lambda: call([real(3, 8), real(2, 5)], [real(8, 4), real(5, 6)], group_type=-1),
        lambda: call(
            [int8(3, 8)],
            [int8(2, 8, 4)],
            scale=[scales(2, 4)],
            per_token_scale=[scales(3)],
            group_list=int64(1, 3),
            split_item=2,
            group_type=0,
            output_dtype=FP16,
        ),
    ],
    "npu_grouped_matmul_add": [lambda: call(scales(16, 4), real(3, 8), real(3, 4), int64(1, 3))],
    "npu_grouped_matmul_add_": [lambda: call(scales(2, 8, 4), real(3, 8), real(3, 4), int64(1, 3))],
    "npu_grouped_matmul_swiglu_quant_v2": [
        lambda: call(int8(3, 8), [int8(2, 8, 4)], [scales(2, 4)], scales(3), int64(1, 3))
    ],
    "npu_grouped_matmul_finalize_routing": [finalize_routing, lambda: finalize_routing(output_bs=2)],
    "npu_moe_gating_top_k_softmax": [lambda: call(real(3, 8), None, 2), lambda: call(real(2, 3, 8))],
    "npu_moe_gating_top_k": [
        lambda: call(real(3, 8), 2),
        lambda: call(real(3, 8), 2, bias=real(8), group_count=2, group_select_mode=1, norm_type=1),
    ],
    "npu_moe_gating_top_k_backward": [lambda: call(scales(3, 8), real(3, 2), choices(), norm_type=1)],
    "npu_moe_token_permute": [lambda: call(real(3, 8), choices()), lambda: call(real(3, 8), choices(), 4)],
    "npu_moe_token_permute_grad_v2": [lambda: call(real(6, 8), places(), 3, BF16, 2)],
    "npu_moe_token_unpermute": [
        lambda: call(real(6, 8), places()),
        lambda: call(real(6, 8), places(), scales(3, 2)),
    ],
    "npu_moe_token_unpermute_grad_v2": [
        lambda: call(real(3, 8), places(), 6, BF16, real(3, 2), permuted_tokens=real(6, 8))
    ],
    "npu_moe_init_routing_v2": [
        lambda: call(real(3, 8), choices(), expert_num=3, expert_tokens_num_flag=True),
        lambda: call(
            real(3, 8),
            choices(),
            active_num=4,
            expert_num=3,
            expert_tokens_num_flag=True,
            quant_mode=1,
            active_expert_range=[1, 3],
        ),
    ],
    "npu_moe_finalize_routing": [
        lambda: call(real(6, 8), None, None, None, real(3, 2), places(), None, 2),
        lambda: call(real(3, 2, 8), real(3, 8), None, real(3, 8), real(3, 2), places(), choices(), 1),
    ],
    "npu_mm_all_reduce_base": [
        lambda: call(real(2, 3, 8), real(8, 4), "group", bias=real(4)),
        lambda: call(int8(3, 8), int8(8, 4), "group", dequant_scale=scales(4), pertoken_scale=scales(3)),
    ],
    "npu_mm_reduce_scatter_base": [lambda: call(real(8, 256), real(256, 4), "group", 4)],
    "npu_all_gather_base_mm": [
        lambda: call(real(3, 256), real(256, 4), "group", 8),
        lambda: call(real(3, 256), real(256, 4), "group", 2, gather_output=False),
        lambda: call(
            int8(3, 256),
            int8(256, 4),
            "group",
            2,
            x1_scale=scales(3, 1),
            x2_scale=scales(1, 4),
            comm_mode="aiv",
        ),
    ],
    "npu_scatter_nd_update_": [lambda: call(real(4, 5, 6), int64([0, 1], [3, 2]), real(2, 6))],
    "npu_scatter_pa_kv_cache": [
        lambda: call(real(2, 2, 16), real(2, 2, 16), real(3, 2, 4, 16), real(3, 2, 4, 16), int32(5, 0)),
        lambda: call(
            real(2, 2, 8), real(2, 2, 8), real(3, 4, 2, 8), real(3, 4, 2, 8), int32(5, 0), cache_mode="Norm"
        ),
    ],
    "npu_kv_rmsnorm_rope_cache": [
        lambda: kv_cache(int64([0, 1], [3, 2]), 2, 1, 4),
        lambda: kv_cache(int64(0, 1, 6, 5), 2, 4, 1, cache_mode="PA", is_output_kv=True),
        lambda: kv_cache(int64(0, 1, 6, 5), 2, 4, 1, cache_mode="PA_NZ"),
    ],
    "npu_qkv_rms_norm_rope_cache": [lambda: qkv_cache(is_output_qkv=True)],
    "npu_mla_prolog_v3": [lambda: mla_prolog(3), lambda: mla_prolog(2, 2, query_norm_flag=True)],
    "npu_mrope": [
        lambda: call(int64(0, 3), real(2, 128), real(2, 64), real(4, 32), 64),
        lambda: call(
            int64([0, 3], [1, 1], [2, 0]),
            real(2, 128),
            real(2, 64),
            real(4, 64),
            64,
            mrope_section=[8, 12, 12],
        ),
    ],
    "npu_top_k_top_p_sample": [
        lambda: call(real(2, 8), int32(3, 0), real(2).abs(), scales(2, 8), is_need_logits=True),
        lambda: call(real(2, 8), int32(3, 0), real(2).abs(), post_sample="multiNomial"),
    ],
}
