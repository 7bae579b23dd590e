"""What a guard takes for an operator's unfused form. All captures are made up."""

import pytest

from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.unfused_sites import Searcher

from made_up import collective, cube
from programs import WALL, t, written
from review_kernels import ADD, MATMUL, NORM, add_norm
from spellings import SPELLINGS, rms_norm
from support import X, configuration, made, vec

Q, K, TABLE = "2,8,32,64", "2,2,32,64", "1,1,32,64"
ROPE = written(SPELLINGS["RotaryPositionEmbedding"], miss=False, name="RotaryPositionEmbedding").kernels
ROTATIONS = [vec("RotaryMul", 10, f"{shape};{TABLE};{TABLE}", shape) for shape in (Q, K)]
EAGER = [
    cube("BatchMatMul", 10, "4,512,64;4,64,512", "4,512,512"),
    vec("Softmax", 10, "4,512,512", "4,512,512"),
    cube("BatchMatMul", 10, "4,512,512;4,512,64", "4,512,64"),
]
RMS = written(lambda k: rms_norm(k, t(64, 256))).kernels
QUANT = vec("DynamicQuant", outputs=f"{X};64", out_dtype="INT8;FLOAT")
WIDEN = vec("Cast", out_dtype="FLOAT")
MUL, RELU, SUM = vec("Mul", inputs=f"{X};{X}"), vec("Relu"), collective(30)


def searcher(kernels):
    return Searcher(made([[WALL, *kernels, WALL]]), configuration())


@pytest.mark.parametrize(
    ("operator", "hit", "near_miss"),
    [
        ("RotaryMul", ROPE, ROTATIONS),
        ("ApplyRotaryPosEmb", ROPE, ROTATIONS[:1]),
        ("ApplyRotaryPosEmb", ROTATIONS, ROPE[:-1]),
        ("FlashAttentionScore", EAGER, EAGER[:2]),
        ("FusedInferAttentionScore", EAGER, EAGER[1:]),
        ("RmsNorm", RMS, [ADD, NORM]),
        ("AddRmsNorm", [ADD, WIDEN, NORM.but(dtype="FLOAT")], [ADD, RELU, NORM]),
        ("AddRmsNorm", [ADD, *RMS], RMS),
        ("AddRmsNorm", [ADD, NORM, QUANT], [add_norm(12), QUANT]),
        ("AddRmsNorm", [ADD.but(inputs=f"{X};256"), NORM], [NORM, ADD]),
        ("AddRmsNormBias", [ADD, NORM], [NORM]),
        ("AddRmsNormDynamicQuant", [add_norm(12), QUANT], [NORM, QUANT]),
        ("AddRmsNormDynamicQuant", [ADD, NORM, QUANT], [ADD, NORM]),
        ("fused_add_rms_norm_kernel", [ADD, NORM], [add_norm(12)]),
        ("MatmulAllReduce", [MATMUL, SUM], [MATMUL, SUM.but(alongside=True)]),
        ("MatmulAllReduce", [MATMUL, WIDEN, SUM], [MATMUL, RELU, SUM]),
        ("MatmulAllReduce", [MATMUL, SUM], [MATMUL, SUM.but(op="hcom_allGather_", name=None)]),
        ("MatmulAllReduceAddRmsNorm", [MATMUL.but(op="MatmulAllReduce"), ADD, *RMS], [MATMUL, ADD, NORM]),
        ("silu_and_mul", [vec("Swish"), MUL], [vec("Swish"), ADD]),
        ("gelu_and_mul_kernel", [vec("Gelu"), MUL], [vec("Swish"), MUL]),
        ("MulRelu", [MUL, WIDEN, RELU], [MUL, vec("Relu", 1, "7", "7")]),
        ("mul_relu_kernel", [MUL, RELU], [vec("mul_relu_kernel"), RELU]),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} kernels",
)
def test_the_unfused_form(operator, hit, near_miss):
    [site] = searcher(hit).unfused(operator)
    assert (site.rows[0], site.rows[-1]) == (1, len(hit))
    assert searcher(near_miss).unfused(operator) == []


@pytest.mark.parametrize("operator", ["FlashAttentionScoreGrad", "RecurrentGatedDeltaRule"])
def test_written_out_attention_is_not_the_unfused_form_of_its_whole_family(operator):
    assert searcher(EAGER).unfused(operator) == []


def test_which_forms_are_known():
    search = searcher([add_norm(12, name="layer7_norm")])
    known = ["InplaceAddRmsNorm", "layer7_norm", "RotaryMulGrad", "PromptFlashAttention", "MulRelu"]
    unknown = ["my_kernel", "Relu", "MulReluTopK", "RecurrentGatedDeltaRule", "triton_poi_fused_add_mul_3"]
    assert list(filter(search.knows_unfused, known + unknown)) == known


def test_a_custom_kernel_may_use_the_cube_at_one_shape_only():
    capture = made([[vec("my_kernel"), cube("my_kernel", 10, MATMUL.inputs, X)]])
    kinds = Kinds([capture])
    kernels = map(kinds.kernel, kinds.of[capture].tolist())
    assert [(kernel.is_cube, kernel.opaque) for kernel in kernels] == [(False, False), (True, True)]
