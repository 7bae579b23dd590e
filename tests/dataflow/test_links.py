"""Links from shapes and from the names of aclnn calls."""

import numpy as np
import pytest

from pytest_fusionscope.backends.ascend.fused_names import fused_parts
from pytest_fusionscope.capture.kernels import median_kernels
from pytest_fusionscope.dataflow.shape_links import infer_links

from programs import WALL, Program, t
from support import chains, made, plan

X, TILED = (64, 256), (16, 4, 16, 16)


def firm_links(program):
    kernels = median_kernels(made([program.kernels]), np.arange(len(program.kernels))[None])
    links = (link for links in infer_links(kernels, cyclic=False) for link in links if link.firm)
    return {(link.producer, link.consumer): link.evidence for link in links}


def test_tensors_that_are_made_in_turn_are_read_in_turn():
    k = Program()
    for each in [k.linear(t(256, 1024), 512) for _ in "qkv"]:
        k("Transpose", each.view(2, 128, 8, 64), to=(2, 8, 128, 64))
    assert set(firm_links(k)) == {(0, 3), (1, 4), (2, 5)}
    [unit] = plan([*k.kernels, WALL]).units
    assert (unit.chain, unit.count) == ("MatMulV2+Transpose", 3)


def test_one_reader_of_two_like_results_has_no_firm_link():
    k = Program()
    first, _ = (k("Exp", t(7), to=X) for _ in range(2))
    k("Relu", first)
    assert firm_links(k) == {}


def test_like_results_that_are_made_far_apart_are_read_in_turn_too():
    k = Program()
    made_apart = []
    for _ in "qk":
        made_apart.append(k("Exp", t(7), to=X))
        for size in range(10, 20):
            k("Abs", t(size), to=(1000 + size,))
    for each in made_apart:
        k("Relu", each)
    assert (11, 23) in firm_links(k)
    assert (0, 23) not in firm_links(k)


def _normalised(k, x):
    return k("RealDiv", x, k.reduce("ReduceSum", k("Abs", x)))


def test_the_same_code_on_two_tensors_is_no_chain():
    k = Program()
    for each in (t(*X), t(*X)):
        _normalised(k, each)
    assert {(0, 1), (3, 4)} <= firm_links(k).keys()
    assert (2, 3) not in firm_links(k)


def test_a_loop_that_feeds_on_its_own_result_is_a_chain():
    k = Program()
    x = k("Exp", t(*X))
    for _ in range(3):
        x = _normalised(k, x)
    assert {(3, 4), (6, 7)} <= firm_links(k).keys()


def test_a_vector_that_is_read_as_a_column_is_still_that_vector():
    k = Program()
    rows, columns = k("Exp", t(7), to=(48,)), k("Abs", t(9), to=(48,))
    k("LessEqual", columns.view(1, 48), rows.view(48, 1))
    k("Neg", columns)
    assert set(firm_links(k)) == {(0, 2), (1, 2)}


@pytest.mark.parametrize(("between", "is_firm"), [(1, True), (6, False)])
def test_only_a_near_single_number_is_believed(between, is_firm):
    k = Program()
    number = k("ReduceSum", t(*X), to=(1,))
    for size in range(between):
        k("Abs", t(10 + size))
    k("Sqrt", number)
    assert ((0, between + 1) in firm_links(k)) == is_firm


def test_square_projections_share_their_input_and_form_no_chain():
    k = Program()
    x = k("Relu", t(*X))
    for _ in "qkv":
        k.linear(x, 256)
    assert set(firm_links(k)) == {(0, 1), (0, 2), (0, 3)}


@pytest.mark.parametrize("has_a_later_reader", [False, True])
def test_a_round_trip_is_firm_only_if_nothing_else_could_read_the_middle(has_a_later_reader):
    k = Program()
    plain = k("TransData", t(*TILED), to=X)
    k("Exp", k("TransData", plain, to=TILED), to=(3,))
    if has_a_later_reader:
        k("Relu", plain)
    assert ((0, 1) in firm_links(k)) != has_a_later_reader
    actions = [unit.action for unit in plan([*k.kernels, WALL]).units]
    assert ("delete" in actions) != has_a_later_reader


@pytest.mark.parametrize("trains", [False, True])
def test_the_two_gradients_of_a_product_are_no_chain(trains):
    k = Program()
    k("ReluGrad" if trains else "Relu", t(3))
    for _ in range(2):
        k("Mul", t(*X), t(*X))
    assert ((1, 2) in firm_links(k)) != trains


@pytest.mark.parametrize(("shape", "is_firm"), [((64, 4, 64), True), ((2, 4, 64, 32), False)])
def test_a_weights_gradient_is_not_regrouped_into_an_activation(shape, is_firm):
    k = Program()
    k.trains()
    k("MatMulV2", t(512, 64), t(512, 256), to=X)
    k("Exp", t(7))
    k("Neg", t(*shape))
    assert ((1, 3) in firm_links(k)) == is_firm


def test_helpers_feed_their_calls_main_kernel_and_take_its_result():
    k = Program()
    for op in ("TransData", "TransData", "MatMulV2", "TransData"):
        k(op, *[t(*X)] * (2 if op == "MatMulV2" else 1), name=f"aclnnMatmul_{op}_{op}")
    assert firm_links(k) == dict.fromkeys([(0, 2), (1, 2), (2, 3)], "call")
    k.kernels = [kernel.but(inputs=None, outputs=None) for kernel in k.kernels]
    assert firm_links(k) == dict.fromkeys([(0, 2), (1, 2), (2, 3)], "call")
    assert "MatMulV2+TransData" in chains(plan([*k.kernels, WALL]))


def test_a_helper_of_another_call_is_no_evidence():
    k = Program()
    k("Mul", k("Cast", t(*X), name="aclnnAdd_CastAiCore_Cast"), t(256), name="aclnnMul_MulAiCore_Mul")
    assert firm_links(k) == {(0, 1): "shape"}


@pytest.mark.parametrize(
    ("name", "op", "parts"),
    [
        ("Add_1Rsqrt_1", "AutomaticBufferFusionOp", ("Add", "Rsqrt")),
        ("Add_907Rsqrt_33", "Add_907Rsqrt_33", ("Add", "Rsqrt")),
        ("Pow_1/SquareReduceMean_1", "Square", ("Square", "ReduceMean")),
        ("SwishMul_12", "AutomaticBufferFusionOp", ("Swish", "Mul")),
        ("AddRmsNorm_1", "AddRmsNorm", ()),
        ("MulAdd", "MulAdd", ()),
        ("Mul_1Mystery_1", "Mul", ()),
    ],
)
def test_a_compiled_kernels_name_lists_its_operators(name, op, parts):
    assert fused_parts(name, op) == parts
