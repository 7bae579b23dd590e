"""Which kernels make up a change, and what a review says beside its verdicts. All captures are made up."""

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import review as review_arms

from made_up import ADD_RMS_NORM, collective, cube, demo_steps, write_capture
from made_up_traces import MadeUpTrace
from review_kernels import ADD, CONTROLS, MATMUL, NORM, add_norm, only
from support import X, compare, guard_says, made, review, vec

UNFUSED, FUSED = [*CONTROLS, ADD, NORM], [*CONTROLS, add_norm(12)]


def titles(comparison):
    return {each.title: each.verdict for each in comparison.reviews}


@pytest.mark.parametrize(
    ("width", "fused"), [(1024, "SwiGlu"), (1024, "my_kernel"), (256, "SwiGlu"), (256, "my_swiglu_kernel")]
)
def test_a_projection_between_a_swish_and_its_mul(width, fused):
    wide = f"64,{width}"
    gate, down = cube("MatMul", 50, f"{X};256,{width}", wide), cube("MatMul", 50, f"{wide};{width},256", X)
    before = [gate, vec("Swish", 10, wide, wide), gate, vec("Mul", 10, f"{wide};{wide}", wide), down]
    found = only(review(before * 2, [gate, gate, vec(fused, 12, f"{wide};{wide}", wide), down] * 2))
    assert (found.title, found.before_us, found.verdict) == (f"Swish+Mul -> {fused}", 20, "confirmed")


@pytest.mark.parametrize("names", [{}, {"replaced": "MatMul", "fused": "MatmulAllReduce"}])
@pytest.mark.parametrize("second_us", [30, 50, 80])
@pytest.mark.parametrize("streams", [("N/A", "N/A"), (7, 8), ("N/A", 8)])
def test_two_collectives_that_overlap_take_the_time_that_elapsed(names, second_us, streams):
    one, other = collective(50, stream=streams[0]), collective(second_us, stream=streams[1], alongside=True)
    before = [MATMUL, one, other.but(name="hcom_allReduce__2_0"), *CONTROLS]
    found = only(review(before, [MATMUL.but(op="MatmulAllReduce", us=120), *CONTROLS], **names))
    assert found.before_us == pytest.approx(100 + max(50, second_us), abs=0.01)


@pytest.mark.parametrize(("after_us", "found"), [(40.5, {}), (30, {"Exp -> Exp": "confirmed"})])
def test_a_kernel_under_another_name_is_a_change_only_if_its_time_moved(after_us, found):
    assert titles(review(CONTROLS, [CONTROLS[0].but(name="exp_tiled", us=after_us), *CONTROLS[1:]])) == found


@pytest.mark.parametrize(
    ("old", "new", "is_a_change"),
    [
        ("MatMulV2", "MatMulV3", False),
        ("my_gelu_kernel", "my_gelu_kernel_v2", False),
        ("my_gelu_kernel", "my_relu_kernel", True),
        ("Gelu", "my_gelu_kernel", True),
    ],
)
def test_another_type_with_the_same_operands(old, new, is_a_change):
    arms = ([MATMUL.but(op=op) if "MatMul" in op else vec(op), *CONTROLS] for op in (old, new))
    before, after = (made([step] * 3) for step in arms)
    assert bool(compare(before, after).reviews) == bool(guard_says(before, after, time=False)) == is_a_change


@pytest.mark.parametrize(
    ("after", "title"),
    [
        ([vec("Tan", 1, "3", "3"), *FUSED], "nothing -> Tan"),
        ([*CONTROLS, CONTROLS[-1].but(us=1), add_norm(12)], "nothing -> Erf"),
        ([*CONTROLS, add_norm(6), add_norm(6)], "nothing -> AddRmsNorm"),
    ],
)
def test_new_work_is_a_loss_that_no_gain_hides(after, title):
    comparison = review(UNFUSED, after)
    assert (titles(comparison)[title], comparison.holds) == ("step-loss", False)


def test_new_work_that_the_user_names():
    after = [vec("Tril", 1, "3", "3"), *FUSED]
    assert review(UNFUSED, after, replaced="Add+RmsNorm", fused="Tril+AddRmsNorm").holds
    assert not review(UNFUSED, after, replaced="Add+RmsNorm", fused="AddRmsNorm").holds


@pytest.mark.parametrize(
    "names",
    [
        {"replaced": "Add+RmsNorm"},
        {"fused": "AddRmsNorm"},
        {"replaced": "Add+RmsNorm", "fused": "AddRmsNorm"},
    ],
)
def test_names_hide_no_harm_elsewhere(names):
    accumulation = vec("Add", 5, "77;77", "77")
    assert titles(review([accumulation, *UNFUSED], FUSED, **names))["Add -> removed"] == "unequal-work"


def test_a_fusion_that_came_apart_beside_a_new_one():
    small = "2,256"
    parts = [vec("Neg", 2, small, small), vec("Abs", 2, small, small)]
    comparison = review([*UNFUSED, vec("neg_abs_kernel", 3, small, small)], [*FUSED, *parts])
    assert list(titles(comparison).values()) == ["confirmed", "not-engaged"]


def test_tables_that_are_hoisted_as_the_plan_says():
    def hoisted(step):
        kernels = [k for k in step if k.inputs != "2048,32"]
        return [*step[1:5], *kernels]

    comparison = compare(made(demo_steps(1)), made(list(map(hoisted, demo_steps(2)))))
    assert (titles(comparison), only(comparison).sites) == (
        {"Cos+Cast+Sin+Cast -> removed": "confirmed"},
        (5, 0),
    )


def test_the_operators_and_the_first_lines():
    after = [CONTROLS[0].but(us=70), *FUSED[1:]]
    result = review_arms(made([UNFUSED] * 3), made([after] * 3))
    assert result.to_json()["operators"][:4] == [
        {"op": "Exp", "calls": [1, 1], "time_us": [40, 70]},
        {"op": "AddRmsNorm", "calls": [0, 1], "time_us": [0, 12]},
        {"op": "Add", "calls": [1, 0], "time_us": [10, 0]},
        {"op": "RmsNorm", "calls": [1, 0], "time_us": [10, 0]},
    ]
    assert str(result).splitlines()[0].endswith("what grew: Exp (40.0 to 70.0 us a step)")
    assert (result.guard, result.report.next_items) == (None, ())


def test_a_review_that_passes_says_what_is_left():
    result = review_arms(made(demo_steps(1)), made(demo_steps(2, add_norm=[ADD_RMS_NORM])))
    assert "left to do: Compute the Cos and Sin tables once" in str(result)
    assert not any("add_rms_norm" in item.title for item in result.report.next_items)
    assert (
        "= 50,331,648; after 12 calls x 4,194,304 output elements = 50,331,648"
        in only(result).work_arithmetic
    )


@pytest.mark.parametrize(("peak_gbps", "is_said"), [(10, True), (11, False)])
def test_a_gain_that_needs_more_than_the_peak_bandwidth(peak_gbps, is_said):
    """It moves 4 x 32,768 + 512 bytes in 12 us, which is 10.97 GB/s."""
    result = review_arms(made([UNFUSED] * 3), made([FUSED] * 3), peak_bw_gbps=peak_gbps, peak_tflops=1)
    assert ("above the peak" in str(result)) == is_said


@pytest.mark.parametrize(("gap_us", "holds"), [(21, True), (26, False)])
def test_a_long_steady_wait_hides_no_idle_time(gap_us, holds):
    """There are eight gaps of 20 us before, and seven after."""
    before = made([[*UNFUSED, collective(4000)]] * 3, gap_us=20)
    assert compare(before, made([[*FUSED, collective(4000)]] * 3, gap_us=gap_us * 1.1)).holds == holds


def test_an_eager_warm_up_is_not_a_graph_runs_step():
    def generated(step):
        fused = (
            vec(f"triton_poi_fused_add_rms_norm_{4 * step + at}", 12, f"{X};{X};256", f"{X};{X}")
            for at in range(4)
        )
        return [MATMUL, *(kernel for each in fused for kernel in (each, *CONTROLS))]

    eager = [MATMUL, *[ADD, NORM, *CONTROLS] * 4]
    found = only(
        compare(made([eager] * 8, step_ids=False), made([eager, *map(generated, range(8))], step_ids=False))
    )
    assert (found.before_us, found.after_us, found.verdict) == (20, 12, "confirmed")


def attention_trace(path, *, is_causal=None, silu_us=30, **header):
    """Written out with a mask, unless `is_causal` is given."""
    trace, heads, scores = MadeUpTrace(), [1, 2, 16, 4], [2, 16, 16]

    def step():
        if is_causal is None:
            trace.operator("aten::bmm", [[2, 16, 4], [2, 4, 16]], ("gemm", 30))
            trace.operator("aten::add", [scores, [16, 16], "1"], ("add", 20))
            trace.operator("aten::_softmax", [scores, "-1", "False"], ("softmax", 20))
            trace.operator("aten::bmm", [scores, [2, 16, 4]], ("gemm", 30))
        else:
            flags = ["0.", str(is_causal), "False"]
            trace.operator(
                "aten::_scaled_dot_product_flash_attention", [heads, heads, heads, *flags], ("flash", 40)
            )
        trace.operator("aten::silu", [[77]], ("silu", silu_us))

    for number in range(4):
        trace.step(number, step)
    return trace.write(path / "step.pt.trace.json", **header)


@pytest.mark.parametrize(("is_causal", "verdict"), [(True, "confirmed"), (False, "unequal-work")])
def test_a_trace_shows_whether_attention_still_has_its_mask(tmp_path, is_causal, verdict):
    arms = attention_trace(tmp_path / "before"), attention_trace(tmp_path / "after", is_causal=is_causal)
    found = only(review_arms(*arms))
    assert (found.before_us, found.after_us, found.verdict, found.busy) == (100, 40, verdict, "unavailable")
    assert bool(guard_says(*arms, time=False)) != is_causal


def test_attention_that_is_no_longer_causal(tmp_path):
    arms = (
        attention_trace(tmp_path / "before", is_causal=True),
        attention_trace(tmp_path / "after", is_causal=False),
    )
    assert "only one side's attention is causal" in guard_says(*arms, time=False)


def test_a_trace_has_a_rank_and_settings(tmp_path):
    for arm, is_causal in (("before", None), ("after", True)):
        for rank in range(2):
            header = {
                "distributedInfo": {"rank": rank},
                "record_shapes": 1,
                "with_stack": int(arm == "before"),
            }
            silu_us = 100 if (arm, rank) == ("after", 1) else 30
            attention_trace(tmp_path / arm / str(rank), is_causal=is_causal, silu_us=silu_us, **header)
    result = review_arms(tmp_path / "before", tmp_path / "after")
    assert "from 130.0 to 140.0 us on rank 1" in only(result).reason
    assert "with_stack is True before and False after" in result.findings[0].message


def test_two_backends_are_not_compared(tmp_path):
    arms = write_capture(tmp_path / "before", [UNFUSED] * 3), attention_trace(tmp_path / "after")
    with pytest.raises(FusionscopeError, match="backend ascend and step from cuda"):
        review_arms(*arms)
    with pytest.raises(FusionscopeError, match="keep a record for each"):
        guard_says(*arms)
