"""Each kind of plan item on made-up kernels, with its near miss. Kernels are 1 us apart."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from pytest import approx

from made_up import collective, cube
from support import X, analysis_of, made, vec

WALL = cube("FlashAttentionScore", 50, "2,8,64,32;2,8,64,32;2,8,64,32", "2,8,64,32")
BOTH = f"{X};{X}"


def items(kernels, *, gap_us=1.0, **settings):
    return analysis_of(made([kernels] * 3, gap_us=gap_us), **settings).plan


def removed(kernels):
    return {"+".join(item.members): item for item in items(kernels) if item.kind == "remove"}


def test_a_build_has_device_time_host_time_and_tensors():
    # 20 us less the slower member without its internal traffic (10 - 2), which beats 2 + 4.
    [item] = items([vec("Relu"), vec("Neg"), WALL], gap_us=30)
    assert (item.kind, item.title, item.estimated_by) == ("build", "Write one kernel for Relu + Neg", "L0+")
    assert (item.members_us, *item.saved_us, item.likely_us) == approx((20, 6, 12, 9.6))
    assert item.host_us == approx(30)  # the gap before Neg, not the one before Relu
    assert item.step_pct == approx((100 * 6 / 160, 100 * 12 / 160))
    assert item.row_matrix.tolist() == [[0, 1], [3, 4], [6, 7]]
    assert [[each.shape for each in side] for side in (item.inputs, item.outputs)] == [[(64, 256)]] * 2


def test_without_counters_the_plan_is_rough_and_the_tables_stay_empty():
    analysis = analysis_of(made([[vec("Relu", 30, counters=False), vec("Neg", counters=False)]] * 3))
    [item] = analysis.plan
    assert (analysis.blocks, item.estimated_by) == ((), "durations")
    assert (item.likely_us, *item.saved_us) == approx((9.5, 9.5 * 0.625, 9.5 * 1.25))


def test_a_cube_pays_for_its_extra_operand():
    # The Add moves three tensors of one size, and the fused MatMul must still load one of them.
    matmul = cube("MatMulV2", 100, "64,512;512,256", X, counters=False)
    [item] = items([matmul, vec("Add", 30, BOTH, counters=False)])
    assert item.likely_us == approx(20)


@pytest.mark.parametrize(("min_step_pct", "listed"), [(0.9, 1), (1.0, 0)])
def test_a_small_item_is_dropped(min_step_pct, listed):
    # 9.6 us of 1,000 is 0.96%.
    assert len(items([vec("Relu"), vec("Neg"), replace(WALL, us=980)], min_step_pct=min_step_pct)) == listed


def test_peer_waits_are_in_no_denominator():
    receive = replace(collective(1e6), op="hcom_receive_", name="hcom_receive_")
    [item] = items([vec("Relu"), vec("Neg"), WALL, receive])
    assert item.step_pct[1] == approx(100 * 12 / 74)


def test_one_change_is_pooled_across_blocks_and_the_total_adds_up():
    def layer(shape):
        return [vec("Add", 10, f"{shape};{shape}", shape), vec("RmsNorm", 10, f"{shape};256", shape), WALL]

    analysis = analysis_of(made([layer(X) * 3 + layer("32,256") * 3 + [vec("Relu"), vec("Neg")]]))
    assert [(item.kind, item.operator, len(item.row_matrix)) for item in analysis.plan] == [
        ("call", "AddRmsNorm", 6),
        ("build", None, 1),
    ]
    assert analysis.total.host_us == approx(7)
    assert analysis.total.likely_us == approx(analysis.plan[0].likely_us + 9.6)


@pytest.mark.parametrize(("layers", "found"), [(3, True), (1, False)])
def test_tables_are_cached_only_if_a_step_builds_them_again(layers, found):
    table = [vec("Cos", 10, "64,32", "64,32"), vec("Sin", 10, "64,32", "64,32")]
    assert ("Cos+Sin" in removed([*table, WALL] * layers)) == found


def test_a_mask_is_cached_but_not_the_triangle_of_data():
    assert removed([vec("OnesLike"), vec("Triu"), WALL])["OnesLike+Triu"].saved_us == approx((20, 20))
    assert not removed([vec("Relu"), vec("Triu"), WALL])


def test_adding_zeros_goes_but_not_adding_ones():
    item = removed([vec("ZerosLike"), vec("Add", 10, BOTH), WALL])["ZerosLike+Add"]
    assert (item.saved_us, item.estimated_by) == (approx((20, 20)), "removal")
    assert "confirm" in item.conditions[0]
    assert not removed([vec("OnesLike"), vec("Add", 10, BOTH), WALL])


def test_a_copy_back_saves_the_copy_alone_and_a_clone_stays():
    mul = vec("Mul", 10, f"{X};")
    assert removed([mul, vec("TensorMove", 7), WALL])["Mul+TensorMove"].likely_us == approx(7)
    assert not removed([mul, vec("TensorMove", 7, name="aclnnClone_TensorMove"), WALL])


def test_a_cast_there_and_back_says_when_it_rounds():
    def casts(*dtypes):
        return [vec("Cast", dtype=a, out_dtype=b) for a, b in (dtypes[:2], dtypes[1:])]

    assert "rounds" in removed([*casts("FLOAT", "FLOAT16", "FLOAT"), WALL])["Cast+Cast"].conditions[-1]
    assert not removed([*casts("FLOAT", "FLOAT16", "INT8"), WALL])


@pytest.mark.parametrize(("result", "found"), [("2,64,8,32", True), ("2,8,32,64", False)])
def test_attention_takes_another_layout_unless_the_last_axis_moves(result, found):
    assert ("Transpose" in removed([WALL, vec("Transpose", 10, "2,8,64,32", result)])) == found


@pytest.mark.parametrize(("turns", "found"), [(6, True), (2, False)])
def test_a_host_sync_in_a_loop(turns, found):
    turn = [vec("Greater", 2, "64;", "64", out_dtype="BOOL"), vec("NonZero", 3, "64", "1,9", dtype="BOOL")]
    assert ("Greater+NonZero" in removed([WALL, *turn * turns])) == found


@pytest.mark.parametrize(("sizes", "found"), [((8, 16, 24, 32, 40), True), ((8,) * 5, False)])
def test_a_loop_over_parameters_but_not_a_chain_on_one_tensor(sizes, found):
    loop = [vec("Sqrt", 3, str(size), str(size)) for size in sizes]
    assert ("torch._foreach_sqrt_" in [item.call for item in items([vec("GeluGrad"), *loop])]) == found


@pytest.mark.parametrize("before", [0, 1, 2])
def test_a_loop_starts_where_its_turns_keep_to_one_tensor(before):
    def add(size):
        return vec("Add", 3, f"{size};{size}", str(size))

    loop = [
        k
        for size in (8, 16, 24, 32, 40)
        for k in (vec("Mul", 3, f"{size};", str(size)), add(size), add(size))
    ]
    [item] = (each for each in items([vec("GeluGrad"), *[add(8)] * before, *loop]) if each.kind == "call")
    assert (item.members, item.sites) == (("Mul", "Add", "Add"), 3 * 5)


COS_SIN = [vec("Cos", 10, "64,32", "64,32"), vec("Sin", 10, "64,32", "64,32")]


@pytest.mark.parametrize(
    "kernels",
    [
        [*COS_SIN, WALL, WALL, WALL] * 4,
        [*COS_SIN, vec("Relu"), *COS_SIN, WALL],
        [cube("MatMulV2", 50, "64,128;128,32", "64,32"), *COS_SIN, WALL] * 3,
    ],
    ids=["once for each token", "two tables before the layers", "of a projection"],
)
def test_tables_of_other_angles_are_not_cached(kernels):
    assert not removed(kernels)


def test_a_mask_stops_before_what_may_read_live_data():
    assert list(removed([vec("OnesLike"), vec("Tril"), vec("Exp"), WALL])) == ["OnesLike+Tril"]
    assert not removed([vec("ZerosLike"), vec("Tril"), WALL])


@pytest.mark.parametrize(("gap_us", "host_us"), [(900, 900), (5000, 0)])
def test_a_stall_is_no_launch_gap(gap_us, host_us):
    [item] = items([vec("Relu"), vec("Neg"), WALL], gap_us=gap_us)
    assert item.host_us == approx(host_us)


@pytest.mark.parametrize(("us", "saved_us"), [(10, 60), (500, 0)])
def test_a_sync_loop_keeps_its_work_on_large_tensors(us, saved_us):
    # Of four turns of 20 us, one stays.
    loop = [vec("Greater", us), vec("NonZero", us, outputs="9,2")] * 4
    assert removed([*loop, WALL])["Greater+NonZero"].likely_us == approx(saved_us)


@pytest.mark.parametrize(("collective_us", "hidden"), [(500, True), (5, False)])
def test_an_item_under_an_awaited_collective_says_so(collective_us, hidden):
    under = [vec("Relu", alongside=True), vec("Neg", alongside=True)]
    [item] = items([WALL, collective(collective_us), *under, WALL])
    assert any("under a collective" in text for text in item.conditions) == item.is_hidden == hidden


def test_a_transposed_convolution_is_inference_and_folds_its_own_way():
    [item] = removed([cube("Conv2DBackpropInput", 50, BOTH, X), vec("BNInfer"), WALL]).values()
    assert "transpose=True" in item.snippet
    [item] = removed([cube("Conv2D", 50, BOTH, X), vec("BNInfer"), WALL]).values()
    assert "transpose" not in item.snippet


def test_an_item_describes_its_heaviest_shape():
    def chain(shape, us):
        return [vec("Relu", us, shape, shape), vec("Neg", us, shape, shape), WALL]

    [item] = items([*chain("8", 4) * 3, *chain("4096,1024", 100)])
    assert [(each.inputs[0].shape, each.calls, each.time_us) for each in item.shapes] == [
        ((4096, 1024), 1, approx(200)),
        ((8,), 3, approx(24)),
    ]
    assert (item.inputs[0].shape, item.outputs[0].shape) == ((4096, 1024), (4096, 1024))


def test_a_scalar_result_is_an_output():
    [item] = items([vec("Relu"), vec("ReduceSum", outputs=""), WALL])
    assert [each.shape for each in item.outputs] == [()]


@pytest.mark.parametrize(("kernels", "kinds"), [(("Relu", "Neg"), []), (("Add", "RmsNorm"), ["call"])])
def test_host_time_alone_lists_a_call_but_no_build(kernels, kinds):
    small = [vec(kernels[0], 3, BOTH if kernels[0] == "Add" else X), vec(kernels[1], 3)]
    assert [item.kind for item in items([*small, replace(WALL, us=50_000)], gap_us=500)] == kinds


def test_one_table_of_each_shape_stays():
    def table(shape):
        return [vec("Cos", 10, shape, shape), vec("Sin", 10, shape, shape), WALL]

    assert removed(table("64,32") * 4)["Cos+Sin"].likely_us == approx(60)
    assert removed((table("64,32") + table("64,16")) * 4)["Cos+Sin"].likely_us == approx(120)


@pytest.mark.parametrize(("layout", "allowed"), [("NC1HWC0", True), ("NCHW", False)])
def test_a_format_that_is_converted_back_is_kept_by_the_frameworks_switch(layout, allowed):
    kernels = [vec("TransData", layout=layout), vec("Relu"), vec("TransData"), WALL]
    torch_npu = SimpleNamespace(npu=SimpleNamespace(config=SimpleNamespace()))
    exec(removed(kernels)["TransData+Relu+TransData"].snippet, {"torch_npu": torch_npu})
    assert vars(torch_npu.npu.config) == {"allow_internal_format": allowed}


def test_one_edit_is_one_item_whether_a_loop_or_a_lone_site_shows_it():
    def turn(size):
        return [vec("LpNormV2", 10, f"{size}", "1"), vec("Pow", 10, "1", "1"), vec("Add", 10, "1;1", "1")]

    loop = [kernel for size in (110, 430, 170, 590) for kernel in turn(size)]
    plan = items([*loop, WALL, *turn(130), WALL, vec("ApplyAdamW")])
    assert [item.sites for item in plan if item.call == "torch._foreach_norm"] == [3 * (4 + 1)]
