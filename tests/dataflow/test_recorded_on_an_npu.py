"""Where an NPU's operators and memory layouts differ from a CPU's."""

import json
from pathlib import Path

import pytest

from pytest_fusionscope.api import install_stand_ins, record_dataflow
from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.dataflow.recording.file import Place, RecordingFile
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.dataflow.recording.tokens import kind_of

from programs import t
from recorded import half, record, torch, worked_out

pytestmark = pytest.mark.usefixtures("in_tmp_path")
X = (64, 256)


def recorded_links(workings):
    """By position in the capture."""
    [graph] = [block.view.graph for block in workings.blocks]
    links = (link for inputs in graph.inputs for link in inputs)
    return {(link.producer, link.consumer) for link in links if link.evidence == "recorded"}


@pytest.mark.parametrize("trains_weight", [True, False])
def test_matmuls_derivative_is_a_kernel_for_each_gradient_the_weights_first(trains_weight):
    from whole_matmuls import whole_matmuls

    x, weight = half(*X, requires_grad=True), half(256, 128, requires_grad=trains_weight)

    def step():
        (x.sigmoid() @ weight).tanh().backward(half(64, 128))

    def write(k):
        inner = k("Sigmoid", t(*X))
        y = k("Tanh", k("MatMulV2", inner, t(256, 128), to=(64, 128)))
        grad = k("TanhGrad", t(64, 128), y)
        if trains_weight:
            k("MatMulV2", inner, grad, to=(256, 128))
        k("SigmoidGrad", k("MatMulV2", grad, t(256, 128), to=X), inner)

    with whole_matmuls():
        links = recorded_links(worked_out(step, write))
    assert "aten.matmul_backward.default" in Path("step.json").read_text()
    backward = {(0, 4), (3, 4), (3, 5), (5, 6), (0, 6)} if trains_weight else {(3, 4), (4, 5), (0, 5)}
    assert links == {(0, 1), (1, 2), (2, 3)} | backward


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "launched"),
    [
        ("npu_linear_backward", 3, 2, [("matmul", (0,)), ("matmul", (1,))]),
        ("npu_convolution_backward", 3, 3, [("convgrad", (0,)), ("convgradweight", (1,)), ("sum", (2,))]),
        ("npu_gather_backward", 2, 1, [("zeros", (0,)), ("scatter", (0,))]),
        ("npu_swiglu_backward", 2, 1, [("swiglugrad", (0,))]),
    ],
)
def test_the_other_derivatives_that_launch_several_kernels(name, inputs, outputs, launched):
    view = View("float16", (4, 4), (4, 1))
    operator = Operator(f"npu.{name}.default", 0, (view,) * inputs, (view,) * outputs)
    launches = Recording("step", RecordingFile(2, [Place()], [operator])).launches
    assert [(launch.token.kind, launch.outputs) for launch in launches] == launched


@pytest.fixture
def npu():
    install_stand_ins()
    return torch.ops.npu


def writers_of_last(recording):
    return [view.get("writers") for view in recording["operators"][-1]["inputs"]]


def test_rope_in_place_writes_the_query_and_the_key_and_not_the_tables(npu):
    query, key, cos = half(2, 8, 4, 128), half(2, 8, 2, 128), half(2, 8, 1, 128)

    def step():
        table = cos.exp()
        npu.npu_apply_rotary_pos_emb(query, key, table, table)
        torch.cat((query, key, table), 2)

    assert writers_of_last(record(step)) == [[[1, 0]], [[1, 1]], [[0, 0]]]


def test_the_caches_are_written_and_not_the_input(npu):
    kv, gamma, cos = half(2, 1, 4, 576), half(512), half(2, 1, 4, 64)
    index = torch.zeros(2, 4, dtype=torch.int64, device="meta")
    keys, latents = half(2, 1, 4, 64), half(2, 1, 4, 512)

    def step():
        npu.npu_kv_rmsnorm_rope_cache(kv, gamma, cos, cos, index, keys, latents)
        torch.cat((keys, latents, kv), 3)

    assert writers_of_last(record(step)) == [[[0, 0]], [[0, 1]], None]


def test_a_grouped_product_is_added_into_its_first_argument_though_a_copy_is_returned(npu):
    total, ends = half(2, 16, 32).float(), torch.zeros(2, dtype=torch.int64, device="meta")
    x, grad = half(8, 16), half(8, 32)
    recording = record(lambda: total + npu.npu_grouped_matmul_add(total, x, grad, ends))
    assert writers_of_last(recording) == [[[0, 1]], [[0, 0]]]


# The calls that op-plugin's source makes for each operator, and the kernels' types.
@pytest.mark.parametrize(
    "names",
    [
        "npu_quantize aclnnAscendQuantV3 AscendQuantV2 aclnnQuantize Quantize",
        "npu_anti_quant aclnnAscendAntiQuant AscendAntiQuantV2",
        "npu_dynamic_quant aclnnDynamicQuantV2 DynamicQuant",
        "npu_quant_matmul aclnnQuantMatmulV5 aclnnQuantMatmulWeightNz QuantBatchMatmulV3",
        "npu_grouped_matmul aclnnGroupedMatmulV5 GroupedMatmul",
        "npu_linear aclnnAddmm MatMulV2",
        "npu_moe_init_routing_v2 aclnnMoeInitRoutingV3 MoeInitRoutingV3",
        "npu_moe_finalize_routing aclnnMoeFinalizeRoutingV2 MoeFinalizeRoutingV2",
        "npu_moe_token_permute_grad_v2 aclnnMoeTokenPermuteGrad MoeTokenPermuteGrad",
        "npu_scatter_nd_update_ aclnnScatterNdUpdate ScatterNdUpdate",
        "npu_fusion_attention npu_fusion_attention_v3 aclnnFlashAttentionVarLenScore FlashAttentionScore",
        "npu_fusion_attention_grad npu_fusion_attention_grad_v3 FlashAttentionScoreGrad",
        "npu_fused_infer_attention_score_v2 aclnnFusedInferAttentionScoreV4 FusedInferAttentionScore",
        "npu_rms_norm aclnnRmsNorm RmsNorm",
        "npu_rms_norm_backward aclnnRmsNormGrad RmsNormGrad",
        "npu_add_rms_norm npu_add_rms_norm_v2 aclnnInplaceAddRmsNorm AddRmsNorm",
        "npu_swiglu aclnnSwiGlu SwiGlu",
        "npu_swiglu_backward aclnnSwiGluGrad SwiGluGrad",
        "npu_geglu_grad aclnnGeGluV3Backward GeGluGradV2",
        "npu_rotary_mul aclnnRotaryPositionEmbeddingV2 RotaryMul",
        "npu_rotary_mul_backward aclnnRotaryPositionEmbeddingGrad RotaryMulGrad",
        "npu_mrope aclnnRopeWithSinCosCacheV2 RopeWithSinCosCache",
        "npu_mla_prolog_v3 npu_mla_prolog_v3_functional aclnnMlaPrologV3WeightNz MlaPrologV3",
        "npu_top_k_top_p aclnnApplyTopKTopP",
        "npu_mm_all_reduce_base aclnnQuantMatmulAllReduceV4 MatmulAllReduce",
        "npu_all_gather_base_mm aclnnAllGatherMatmulV2 AllGatherMatmul",
        "npu_mm_reduce_scatter_base aclnnMatmulReduceScatter",
    ],
)
def test_an_operator_and_its_kernels_are_of_one_kind(names):
    # The backend gives a call without its prefix.
    assert len({kind_of(name.removeprefix("aclnn")) for name in names.split()}) == 1


def test_operators_that_compute_other_things_are_of_other_kinds():
    names = "rms_norm rms_norm_backward add_rms_norm quantize anti_quant dynamic_quant swiglu swiglu_quant"
    assert len({kind_of(f"npu_{name}") for name in names.split()}) == 8


def test_a_training_step_of_vendor_calls_aligns_whole(npu):
    heads = (2, 4, 8, 64)
    x, gamma, cos = half(2, 4, 8, 128, requires_grad=True), half(128, requires_grad=True), half(1, 1, 8, 64)

    def step():
        q = npu.npu_rotary_mul(npu.npu_swiglu(npu.npu_rms_norm(x, gamma)[0]), cos, cos)
        npu.npu_fusion_attention(q, half(*heads), half(*heads), 4, "BNSD")[0].backward(half(*heads))

    def write(k):
        wide, table, other = t(2, 4, 8, 128), t(1, 1, 8, 64), t(*heads)
        normed, rstd = k("RmsNorm", wide, t(128), also=[t(2, 4, 8, 1, dtype="FLOAT")])
        gated = k("SwiGlu", normed, to=heads)
        q = k("RotaryPositionEmbedding", gated, table, table)
        y = k("FlashAttentionScore", q, other, other)
        grad, *_ = k("FlashAttentionScoreGrad", q, other, other, other, y, also=[other, other])
        grad = k("SwiGluGrad", k("RotaryPositionEmbeddingGrad", grad, table, table), normed, to=wide.shape)
        k("RmsNormGrad", grad, wide, rstd, t(128), also=[t(128, dtype="FLOAT")])

    chain = {(position, position + 1) for position in range(7)}
    assert recorded_links(worked_out(step, write)) >= chain | {(0, 6), (0, 7), (2, 4)}


def test_an_inference_step_of_vendor_calls_aligns_whole(npu):
    def of(dtype, *shape):
        return torch.zeros(*shape, dtype=dtype, device="meta")

    x, scale, weight = half(*X), of(torch.float32, 256), of(torch.int8, 256, 256)
    rows, cache = of(torch.int32, 64, 1), half(512, 256)

    def step():
        small = npu.npu_quantize(x.exp(), half(256), None, torch.qint8, -1, False)
        y = npu.npu_quant_matmul(small, weight, scale, output_dtype=torch.float16)
        npu.npu_scatter_nd_update_(cache, rows, y)
        cache.sin()

    def write(k):
        scales = t(256, dtype="FLOAT")
        small = k("AscendQuantV2", k("Exp", t(*X)), t(256), dtype="INT8")
        y = k("QuantBatchMatmulV3", small, t(256, 256, dtype="INT8"), scales, to=X, dtype="FLOAT16")
        k("Sin", k("ScatterNdUpdate", t(512, 256), t(64, 1, dtype="INT32"), y, to=(512, 256)))

    assert recorded_links(worked_out(step, write)) == {(0, 1), (1, 2), (2, 3), (3, 4)}


def false_links(step):
    """Recorded links that the simulated device's own dataflow lacks."""
    from simulated_npu import simulate

    with record_dataflow("step.json"):
        simulate(step, "run")
    true = {tuple(pair) for pair in json.loads(Path("run/links.json").read_text())}
    workspace = Workspace({"dataflow": "step.json"})
    workings = workspace.workings(*workspace.captures("run"))
    assert workings.analysis.aligned_pct == 100
    return recorded_links(workings) - true


def heads_of(x):
    return x.view(2, 16, 4, 8).transpose(1, 2)


def test_a_copy_that_only_a_cpu_needs_does_not_shift_the_copies_beside_it():
    """A CPU keeps the query transposed through the Mul, and so copies it for the MatMul."""
    x, narrow = torch.ones(2, 16, 32), torch.ones(2, 2, 16, 8)

    def repeated(kv):
        return kv[:, :, None].expand(2, 2, 2, 16, 8).reshape(2, 4, 16, 8)

    def step():
        q, k, v = heads_of(x.exp()) * 2, narrow.sin(), narrow.cos()
        k, v = repeated(k), repeated(v)
        ((q @ k.transpose(2, 3)).tanh().abs().neg().sqrt() @ v).sigmoid()

    assert false_links(step) == set()


def test_transposes_that_only_the_device_needs_are_not_joined_to_each_other():
    """The gradients of q, k and v, on their way back into a packed projection."""
    grad, turned = torch.ones(2, 4, 16, 8), torch.ones(2, 4, 8, 16)

    def step():
        v, k, q = grad.exp().sin().neg(), turned.cos().transpose(2, 3).tanh(), grad.abs()
        torch.cat([each.transpose(1, 2).reshape(2, 16, 32) for each in (q, k, v)], 2).sqrt().erf().log()

    assert false_links(step) == set()
