"""Harm that a gain beside it could hide, and good changes that look like harm. All captures are made up."""

from dataclasses import replace

import pytest

from pytest_fusionscope.api import review as review_arms
from pytest_fusionscope.review.equal_work import compare_work
from pytest_fusionscope.review.lost_functions import lost_functions
from pytest_fusionscope.review.removals import _may_stay
from pytest_fusionscope.review.work import work_of

from made_up import collective, write_capture
from review_kernels import ADD, CONTROLS, MATMUL, NORM, add_norm, kernel, program
from support import X, compare, made, vec

UNFUSED, FUSED = [*CONTROLS, ADD, NORM], [*CONTROLS, add_norm(12)]
ADAM = "Lerp 9 9 > 9; Addcmul 9 9 9 > 9; Sqrt 9 > 9; Div 9 > 9; Addcdiv 9 9 9 > 9;"
SCORES = "BatchMatMul 1,4,8 1,8,4 > 1,4,4; Div 16 > 16;"
VALUES = "Softmax 16 > 16; BatchMatMul 1,4,4 1,4,8 > 1,4,8"
ATTENTION = "FlashAttentionScore 32 32 32 > 32"
GELU = "Pow 3,3 > 3,3; Add 3,3 3,3 > 3,3; Tanh 3,3 > 3,3; Add 3,3 > 3,3; Mul 3,3 3,3 > 3,3"
SILU = "Sigmoid 3,3 > 3,3; Mul 3,3 3,3 > 3,3"
RMS = "Pow 3,3 > 3,3; ReduceMean 3,3 > 3,1; Rsqrt 3,1 > 3,1; Mul 3,3 3,1 > 3,3"
TWO_PRODUCTS = "MatMul 4,8 8,8 > 4,8; MatMul 4,8 8,8 > 4,8; Add 4,8 4,8 > 4,8"
RESIDUAL = "MatMul 4,8 8,8 > 4,8; Add 4,8 4,8 > 4,8"


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        (ADAM, "ForeachAdd >; FusedAdamw >", ()),
        (ADAM, "FusedSgd >", ("Sqrt",)),
        ("FusedAdamw >", "FusedSgd >", ("FusedAdamw",)),
        ("ForeachNorm >;" + ADAM, "FusedAdamw >", ("ForeachNorm",)),
        ("EmbeddingDenseGrad 4 > 9;" + ADAM, "FusedAdamw >", ("EmbeddingDenseGrad",)),
        ("LpNorm 9 > 1; LpNorm 9 > 1", "ForeachNorm >", ()),
        ("Mul 9 9 > 9", "Add 9 9 > 9", ("Mul",)),
        ("Div 9 > 9", "Mul 9 > 9", ()),
        ("Sigmoid 9 > 9; Mul 9 9 > 9", "Gelu 9 > 9", ("Sigmoid",)),
        ("Sigmoid 9 > 9; Mul 9 9 > 9", "Silu 9 > 9", ()),
        ("Mul 9 > 9; Sigmoid 9 > 9; Mul 9 9 > 9", "FastGelu 9 > 9", ()),
        ("Gelu 9 > 9", "Mul 9 > 9; Add 9 > 9", ()),
        (SCORES + VALUES, ATTENTION, ()),
        (SCORES + "Tanh 16 > 16;" + VALUES, ATTENTION, ("Tanh",)),
        (SCORES + "Bernoulli 16 > 16;" + VALUES, ATTENTION, ("Bernoulli",)),
        (SCORES + "MaskedFill 16 16b > 16;" + VALUES, ATTENTION, ("MaskedFill",)),
        (SCORES + "MaskedFill 16 16b > 16;" + VALUES, "FlashAttentionScore 32 32 32 16b > 32", ()),
        (SCORES + VALUES + "; Add 4,8 4,8 > 4,8", ATTENTION, ("Add",)),
        (GELU, "Gelu 3,3 > 3,3", ()),
        (GELU + "; Add 3,3 3,3 > 3,3", "Gelu 3,3 > 3,3", ("Add",)),
        (GELU + "; Roll 3,3 > 3,3", "Gelu 3,3 > 3,3", ("Roll",)),
        (GELU + "; ReverseV2 3,3 > 3,3", "Gelu 3,3 > 3,3", ("ReverseV2",)),
        (GELU + "; Transpose 3,3 > 3,3", "Gelu 3,3 > 3,3", ()),
        (RESIDUAL, "MatMul 4,8 8,8 8 > 4,8", ("Add",)),
        (RESIDUAL, "MatMul 4,8 8,8 4,8 > 4,8", ()),
        (GELU, "Elu 3,3 > 3,3", ("Mul", "Pow", "Add", "Tanh")),
        ("Exp 9 > 9; Sub 9 > 9; Select 9b 9 9 > 9", "Elu 9 > 9", ()),
        (SCORES + "Clamp 16 > 16;" + VALUES, ATTENTION, ("Clamp",)),
        (SCORES + "Maximum 16 > 16;" + VALUES, ATTENTION, ()),
        (SILU + "; Mul 3,3 3,3 > 3,3", "Silu 3,3 > 3,3", ("Mul",)),
        (SILU + "; Mul 3,3 3,3 > 3,3", "Silu 3,3 > 3,3; Add 3,3 3,3 > 3,3", ("Mul",)),
        (SILU + "; Mul 3,3 3,3 > 3,3", "SwiGlu 3,6 > 3,3", ()),
        (SILU, "Silu 3,3 > 3,3", ()),
        (RMS, "LayerNorm 3,3 > 3,3", ("Pow", "ReduceMean", "Rsqrt")),
        ("Sub 3,3 3,1 > 3,3;" + RMS, "LayerNorm 3,3 > 3,3", ()),
        ("Sub 3,3 3,1 > 3,3;" + RMS, "RmsNorm 3,3 > 3,3", ("Sub",)),
        ("Add 3,3 3,3 > 3,3;" + RMS, "Sub 3,3 3,3 > 3,3; RmsNorm 3,3 > 3,3", ("Add",)),
        (TWO_PRODUCTS, "Concat 4,8 4,8 > 4,16; MatMul 4,16 16,8 > 4,8", ()),
        ("LayerNorm 3,3 > 3,3; Mul 3,3 3 > 3,3; Add 3,3 3 > 3,3", "LayerNorm 3,3 3 3 > 3,3", ()),
        ("LayerNorm 3,3 > 3,3; Mul 3,3 3 > 3,3; Add 3,3 3,3 > 3,3", "LayerNorm 3,3 3 > 3,3", ("Add",)),
        ("Mul 3,3 > 3,3; Add 3,3 3,3 > 3,3", "Axpy 3,3 3,3 > 3,3", ()),
        ("Sqrt 9 > 9; Reciprocal 9 > 9; Mul 9 > 9", "Rsqrt 9 > 9", ()),
        ("Exp 9 > 9; Sub 9 > 9; Select 9b 9 9 > 9", "Softplus 9 > 9", ("Exp", "Sub", "Select")),
        ("Mul 9 9 > 9; Add 9 9 > 9", "Lerp 9 9 9 > 9", ("Mul", "Add")),
        ("Sub 9 9 > 9; Mul 9 9 > 9; Add 9 9 > 9", "Lerp 9 9 9 > 9", ()),
        ("Add 3,3 3,3 > 3,3; Add 3,3 3,3 > 3,3", "ForeachAdd >", ()),
        (ADAM, "FusedAdagrad >", ("Lerp",)),
        ("Sigmoid 9 > 9; Mul 9 9 > 9", "Hardswish 9 > 9", ("Sigmoid",)),
        ("Add 9 > 9; Clamp 9 > 9; Mul 9 9 > 9; Div 9 > 9", "Hardswish 9 > 9", ()),
        ("Exp 9 > 9; Div 9 > 9", "LogSoftmax 9 > 9", ("Exp", "Div")),
        ("Softmax 9 > 9; Log 9 > 9", "LogSoftmax 9 > 9", ()),
        ("Mul 9 9 > 9; Add 9 9 > 9", "Addcdiv 9 9 9 > 9", ("Mul", "Add")),
        ("Div 9 9 > 9; Add 9 9 > 9", "Addcdiv 9 9 9 > 9", ()),
        ("hcom_allReduce_ >", "hcom_broadcast_ >", ("hcom_allReduce_",)),
        ("hcom_allReduce_ >", "hcom_reduceScatter_ >", ("hcom_allReduce_",)),
        ("hcom_allReduce_ >", "hcom_reduceScatter_ >; hcom_allGather_ >", ()),
        ("MatMul 4,8 8,8 > 4,8; hcom_allReduce_ >", "MatmulAllReduce 4,8 8,8 > 4,8", ()),
    ],
)
def test_what_nothing_computes_any_more(before, after, lost):
    assert lost_functions(program(before), program(after), operands_gone=False) == lost


def test_attention_whose_call_drops_out_loses_no_dropout():
    attention = replace(kernel(ATTENTION), name="sdpa (dropout)")
    assert not lost_functions(
        program(SCORES + "Bernoulli 16 > 16;" + VALUES), [attention], operands_gone=False
    )


@pytest.mark.parametrize(("packed", "status"), [(30, "equal"), (20, "unequal")])
def test_a_loop_over_packed_parameters_does_the_same_work(packed, status):
    update = "Lerp 10 10 > 10; Sqrt 10 > 10; Addcdiv 10 10 10 > 10;"
    before, after = program(update * 3), program(update.replace("10", str(packed)))
    assert compare_work(work_of(before), work_of(after)).status == status


@pytest.mark.parametrize(("mask", "is_lost"), [("4,4", False), ("2,1,4", True)])
def test_only_a_mask_with_a_row_for_each_query_may_become_causal(mask, is_lost):
    before = program(
        f"BatchMatMul 2,4,8 2,8,4 > 2,4,4; Add 2,4,4 {mask} > 2,4,4; Softmax 2,4,4 > 2,4,4;"
        "BatchMatMul 2,4,4 2,4,8 > 2,4,8"
    )
    after = replace(kernel("FlashAttentionScore 2,4,8 2,4,8 2,4,8 > 2,4,8"), name="sdpa (causal)")
    assert (compare_work(work_of(before), work_of([after])).status == "unequal") == is_lost


@pytest.mark.parametrize(("second", "is_lost"), [("4,1", False), ("1,4", True)])
def test_a_mean_that_is_read_twice_is_no_lost_input(second, is_lost):
    before = program(f"ReduceMean 4,4 > 4,1; Sub 4,4 4,1 > 4,4; Exp 4,4 > 4,4; Div 4,4 {second} > 4,4")
    assert (
        compare_work(work_of(before), work_of(program("Custom 4,4 > 4,4"))).status == "unequal"
    ) == is_lost


def decode(site, lengths):
    """Attention takes 0.1 us for each key."""
    return made([[*site, vec("Cumsum", n / 10, f"{n},64", "64")] for n in lengths])


@pytest.mark.parametrize(("first", "holds"), [(500, False), (1990, True)])
def test_a_shorter_cache_is_no_gain(first, holds):
    comparison = compare(decode(UNFUSED, range(2000, 2005)), decode(FUSED, range(first, first + 5)))
    assert comparison.holds == holds
    assert ("different-workloads" in [each.code for each in comparison.findings]) != holds


@pytest.mark.parametrize(("masked", "holds"), [("64,256;64,256", True), ("64,256", False)])
def test_an_operand_that_one_rank_lost(tmp_path, masked, holds):
    def step(site, inputs):
        return [*site, vec("Abs", 40, "3", "3"), vec("Maximum", 20, inputs)]

    for arm, site in (("before", UNFUSED), ("after", FUSED)):
        for rank in range(3):
            inputs = masked if (arm, rank) == ("after", 2) else "64,256;64,256"
            folder = write_capture(tmp_path / arm / f"run{rank}", [step(site, inputs)] * 3)
            (folder / f"profiler_info_{rank}.json").write_text("{}")
    assert review_arms(tmp_path / "before", tmp_path / "after").holds == holds


@pytest.mark.parametrize(("gap_us", "holds"), [(1, True), (12, False)])
def test_a_warm_up_step_hides_no_longer_period(gap_us, holds):
    warm_up = [CONTROLS[0].but(us=2000), *UNFUSED[1:]]
    before = made([warm_up, UNFUSED, UNFUSED])
    comparison = compare(before, made([FUSED] * 3, gap_us=gap_us))
    assert (comparison.in_doubt is None and comparison.slower is None) == holds


@pytest.mark.parametrize(("updates", "warned"), [(3, False), (9, True)])
def test_a_costly_step_that_runs_more_often_is_pointed_out(updates, warned):
    def steps(site, count):
        return made([[*site, vec("ApplyAdamW", 100)] if at < count else site for at in range(12)])

    findings = compare(steps(UNFUSED, 3), steps(FUSED, updates)).findings
    assert ("steps-in-other-proportions" in [each.code for each in findings]) == warned


@pytest.mark.parametrize(("rise", "holds"), [(0.016, False), (0.013, True)])
def test_a_rise_that_may_be_two_percent_does_not_pass(rise, holds):
    # The step is 10,020 us, and the fusion saves 8 of them.
    def step(site, extra_us):
        return made([[vec("Exp", 10_000 + extra_us, "9", "9"), *site]] * 3)

    comparison = compare(step([ADD, NORM], 0), step([add_norm(12)], 8 + rise * 10_020))
    assert (comparison.in_doubt is None and comparison.slower is None) == holds


@pytest.mark.parametrize(("wait_us", "holds"), [(10_300, True), (10_600, False)])
def test_a_step_of_waits_moves_as_much_as_any_part(wait_us, holds):
    before, after = made([[*UNFUSED, collective(10_000)]] * 3), made([[*FUSED, collective(wait_us)]] * 3)
    assert compare(before, after).holds == holds


@pytest.mark.parametrize(("operands", "verdict"), [(3, "confirmed"), (2, "needs-evidence")])
def test_a_fused_kernel_that_takes_less_at_one_site_stays_open(operands, verdict):
    def site(size, taken=None):
        if taken:
            return [vec("AddMul", 12, ";".join([size] * taken), size), CONTROLS[size == "64"]]
        pair = [vec(op, 10, f"{size};{size}", size) for op in ("Add", "Mul")]
        return [*pair, CONTROLS[size == "64"]]

    before, after = [*site("64"), *site("96")], [*site("64", 3), *site("96", operands)]
    verdicts = [each.verdict for each in compare(made([before] * 3), made([after] * 3)).reviews]
    assert sorted(verdicts) == ["confirmed", verdict]


@pytest.mark.parametrize(("op", "holds"), [("Cast", False), ("TensorMove", True)])
def test_a_cast_that_runs_twice_beside_a_fusion_is_new_work(op, holds):
    before = [*CONTROLS, vec(op, 3), ADD, NORM]
    after = [*CONTROLS, vec(op, 3), vec(op, 3), add_norm(12)]
    assert compare(made([before] * 3), made([after] * 3)).holds == holds


@pytest.mark.parametrize(("mean_us", "doubted"), [(3000, False), (330, True)])
def test_a_noisy_fall_larger_than_the_rise_of_the_untouched_is_no_slowdown(mean_us, doubted):
    before = made([[*CONTROLS, vec("Cumsum", 1000), ADD.but(us=mean_us * f), NORM] for f in (0.1, 1, 1.9)])
    after = made([[*CONTROLS, vec("Cumsum", 1200), add_norm(12)]] * 3)
    assert ("did not gain" in (compare(before, after).in_doubt or "")) == doubted


def test_a_kernel_beside_a_turn_taking_stream_is_counted_once():
    capture = made(
        [[vec("Relu", 1000, stream=1), vec("Neg", 20, stream=2, alongside=True), vec("Abs", 1000, stream=2)]]
    )
    assert capture.exposed_us.tolist() == pytest.approx([1000, 0, 1000])


@pytest.mark.parametrize("is_first", [True, False])
def test_a_fusion_must_not_run_ahead_of_the_collective_that_it_waited_for(is_first):
    site = [collective(50), add_norm(12)] if is_first else [add_norm(12), collective(50)]
    before, after = ([CONTROLS[0], *each, *CONTROLS[1:]] for each in ([collective(50), ADD, NORM], site))
    [review] = compare(made([before] * 3), made([after] * 3)).reviews
    assert (review.verdict == "confirmed", review.unfuses is None) == (is_first, is_first)
    assert ("before the hcom_allReduce_" in review.reason) != is_first


def test_a_slower_collective_is_no_host_loss():
    comparison = compare(made([[*UNFUSED, collective(50)]] * 3), made([[*FUSED, collective(150)]] * 3))
    assert ("hcom_allReduce_" in comparison.slower, comparison.findings) == (True, ())


@pytest.mark.parametrize(("products", "is_deeper"), [(2, False), (1, True)])
def test_many_changes_at_once_are_another_depth_only_with_other_products(products, is_deeper):
    after = [*CONTROLS, add_norm(12), *[MATMUL] * products]
    findings = compare(made([[*CONTROLS, *UNFUSED, MATMUL, MATMUL]] * 3), made([after] * 3)).findings
    assert ("different-workloads" in [each.code for each in findings]) == is_deeper


@pytest.mark.parametrize(
    ("op", "may_stay"), [("Range > 8l", True), ("Copy 8 > 8", True), ("Cos 8 > 8", False)]
)
def test_what_may_stay_of_a_planned_removal(op, may_stay):
    assert _may_stay(kernel(op)) == may_stay


@pytest.mark.parametrize("is_read_between", [True, False])
def test_a_kernel_whose_result_is_needed_earlier_is_no_part_of_a_later_fusion(is_read_between):
    between = vec("ReduceSum", 40, X if is_read_between else "7", "1")
    pair, own = [vec("Neg", inputs=X), vec("Tanh", inputs=X)], vec("my_kernel", 5, X, X, launch_us=0)
    before, after = [*CONTROLS, vec("Sigmoid", inputs=X), between, *pair], [*CONTROLS, between, own]
    reviews = compare(made([before] * 3), made([after] * 3)).reviews
    found = {each.replaced: each.work == "unequal" for each in reviews}
    apart = {("Sigmoid",): True, ("Neg", "Tanh"): False}
    assert found == (apart if is_read_between else {("Sigmoid", "Neg", "Tanh"): False})


@pytest.mark.parametrize(("packed", "holds"), [("200", True), ("150", False)])
def test_an_optimiser_may_update_packed_weights_in_another_place(packed, holds):
    def update(size):
        return [vec("Sqrt", 10, size, size), vec("Div", 10, f"{size};{size}", size)]

    before, after = [*update("100"), *update("100"), *CONTROLS], [*CONTROLS, *update(packed)]
    reviews = compare(made([before] * 3), made([after] * 3)).reviews
    assert ([each.work for each in reviews] == ["equal"]) == holds


@pytest.mark.parametrize(("op", "is_a_change"), [("InplaceAdd", False), ("Mul", True)])
def test_another_way_to_pass_a_number_is_no_change(op, is_a_change):
    before, after = vec("Add", inputs=f"{X};"), vec(op, inputs=X)
    assert (
        bool(compare(made([[*CONTROLS, before]] * 3), made([[*CONTROLS, after]] * 3)).reviews) == is_a_change
    )
