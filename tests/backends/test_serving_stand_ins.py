"""What the serving stand-ins refuse, do not imitate, and have no gradient for."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("pytest_fusionscope.backends.ascend.stand_ins")

from samples_serving import FP8, FP16, FP32, SAMPLES, int8, int32, int64, real, scales  # noqa: E402

npu = torch.ops.npu


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def each_tensor(change, values):
    return torch.utils._pytree.tree_map_only(torch.Tensor, change, values)


@pytest.mark.parametrize(
    "name",
    [
        "npu_dynamic_quant",
        "npu_ffn",
        "npu_grouped_matmul",
        "npu_mrope",
        "npu_moe_init_routing_v2",
        "npu_moe_finalize_routing",
        "npu_moe_gating_top_k_softmax",
        "npu_all_gather_base_mm",
    ],
)
def test_no_gradient_where_the_vendor_has_none(name):
    args, kwargs = each_tensor(
        lambda tensor: tensor.requires_grad_(tensor.is_floating_point()), SAMPLES[name][0]()
    )
    results = torch.utils._pytree.tree_leaves(getattr(npu, name)(*args, **kwargs))
    with pytest.raises(RuntimeError, match="has no derivative"):
        next(result for result in results if result.is_floating_point()).sum().backward()


def changed(name, changes, sample=0):
    """Call `name` as in its sample, with some arguments replaced, by position or by name."""
    args, kwargs = SAMPLES[name][sample]()
    args = [changes.get(at, value) for at, value in enumerate(args)]
    return getattr(npu, name)(
        *args, **kwargs | {key: value for key, value in changes.items() if isinstance(key, str)}
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("npu_quantize", {1: scales(8)}, "the 3 of axis 1"),
        ("npu_quantize", {1: scales(8), "div_mode": False}, "scales must be bfloat16"),
        ("npu_dynamic_quant", {0: real(2, 8, dtype=FP32)}, "float16 or bfloat16"),
        ("npu_dynamic_quant", {0: real(8)}, "at least 2"),
        ("npu_dynamic_mx_quant", {0: real(2, 7)}, "even"),
        ("npu_dynamic_mx_quant", {"dst_type": torch.int8}, "the result must be"),
        ("npu_anti_quant", {1: real(8, dtype=FP16)}, "scale must be"),
        ("npu_rms_norm_quant", {3: real(8)}, r"shape \[1\]"),
        ("npu_add_rms_norm_quant", {3: real(1)}, "shape of gamma"),
        ("npu_add_rms_norm_dynamic_quant", {2: real(8, dtype=FP32)}, "gamma must be bfloat16"),
        ("npu_add_rms_norm_dynamic_mx_quant", {1: real(2, 96)}, "or neither"),
        ("npu_swiglu_quant", {0: real(1, 8194)}, "8192"),
        ("npu_swiglu_quant", {"quant_mode": 0}, "needs smooth_scales"),
        ("npu_dequant_swiglu_quant", {"group_index": int64(3)}, "multiple of 64"),
        ("npu_gelu_quant", {"quant_mode": "static"}, "needs input_scale"),
        ("npu_fused_matmul", {"bias": real(4)}, "no bias"),
        ("npu_fused_matmul", {0: real(2, 3, 8)}, "at most 2"),
        ("npu_transpose_batchmatmul", {1: real(2, 16, 8)}, "multiples of 16"),
        ("npu_transpose_batchmatmul", {0: real(1, 4096, 16), 1: real(4096, 16, 16)}, "K x B"),
        ("npu_ffn", {3: "swiglu"}, "needs float16"),
        ("npu_ffn", {0: real(3, 8, dtype=FP16), 1: real(8, 8, dtype=FP16), 3: "swiglu"}, "inner_precise=1"),
        ("npu_ffn", {"bias1": real(4)}, "bias1 must be float32"),
        ("npu_ffn", {2: real(4, 6)}, "as wide as x"),
        ("npu_quant_matmul", {"bias": real(4)}, "bias cannot give"),
        ("npu_quant_matmul", {2: real(4), "output_dtype": FP16}, "scale cannot give"),
        ("npu_weight_quant_batchmatmul", {"bias": real(4)}, "bias must be float32"),
        ("npu_grouped_matmul", {"group_type": None}, "group_type"),
        ("npu_grouped_matmul", {"group_list": int64(2, 1)}, "counts being read"),
        ("npu_grouped_matmul", {"group_list_type": 1}, "running sums being read"),
        ("npu_grouped_matmul_finalize_routing", {0: real(4, 16)}, "must be quantised"),
        ("npu_grouped_matmul_finalize_routing", {"logit": None}, "are needed"),
        ("npu_moe_gating_top_k", {"renorm": 1}, "renorm"),
        ("npu_moe_gating_top_k", {"group_count": 4}, "more than 2"),
        ("npu_moe_token_unpermute", {1: torch.arange(6)}, "int32"),
        ("npu_moe_init_routing_v2", {"expert_num": -1}, "expert_num"),
        ("npu_moe_finalize_routing", {4: scales(3, 2)}, "scales must be bfloat16"),
        ("npu_mm_reduce_scatter_base", {"bias": torch.ones(4).bfloat16()}, "not zero"),
        ("npu_all_gather_base_mm", {0: real(3, 8), 1: real(8, 4)}, "at least 256"),
        ("npu_all_gather_base_mm", {3: 3}, "world_size"),
        ("npu_scatter_nd_update_", {1: int64([0, 1], [4, 2])}, "out of range"),
        ("npu_scatter_pa_kv_cache", {2: real(3, 4, 2, 16)}, "cache_mode"),
        ("npu_kv_rmsnorm_rope_cache", {4: int64(0, 1, 2, 3)}, "needs 'PA'"),
        ("npu_qkv_rms_norm_rope_cache", {"cache_mode": "PA"}, "PA_NZ"),
        ("npu_mla_prolog_v3", {"cache_index": None}, "needs a cache_index"),
        ("npu_mrope", {"rotary_mode": "interleaved"}, "rotary_mode"),
        ("npu_top_k_top_p_sample", {1: int64(3, 0)}, "int32"),
    ],
)
def test_refuses_what_the_vendor_refuses(name, changes, message):
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}") as refusal:
        changed(name, changes)
    assert refusal.type is RuntimeError


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("npu_dynamic_quant", {"dst_type": torch.quint4x2}),
        ("npu_swiglu_mx_quant", {"group_index": int32(2)}),
        ("npu_quant_matmul", {0: real(3, 8).to(FP8)}),
        ("npu_quant_matmul", {"y_scale": int64(1)}),
        ("npu_grouped_matmul", {"offset": [scales(2, 4)]}),
        ("npu_grouped_matmul_add", {"group_list_type": 1}),
        ("npu_moe_init_routing_v2", {"drop_pad_mode": 1}),
        ("npu_mm_all_reduce_base", {"comm_quant_scale_1": real(4)}),
        ("npu_kv_rmsnorm_rope_cache", {"k_rope_scale": scales(64)}),
        ("npu_mla_prolog_v3", {"weight_quant_mode": 2, 0: int8(3, 1024)}),
    ],
)
def test_says_which_modes_it_does_not_imitate(name, changes):
    with pytest.raises(NotImplementedError, match=f"{name}: the stand-in does not imitate"):
        changed(name, changes)
