"""Reviews of made-up arms, with the answers worked out by hand."""

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import review as review_arms
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.review.combinations import predict
from pytest_fusionscope.review.records import record_of

from made_up import collective, cube, layer, write_capture
from review_kernels import (
    ADD,
    CONTROLS,
    GELU,
    MATMUL,
    MORE_CONTROLS,
    NORM,
    add_norm,
    at_a_slower_clock,
    fused_matmul,
    only,
    slower,
)
from support import compare, made, review, vec, workings_of


@pytest.mark.parametrize(
    ("after", "verdict", "actionable_us"),
    [
        (fused_matmul(100, 80), "confirmed", None),
        (fused_matmul(125, 100), "kernel-defect", 15),
        (fused_matmul(140, 80), "epilogue-defect", 20),
        (fused_matmul(120, 80), "structural-limit", None),
        # The same cycles on half the cores: half of its 120 us of mac time is the cost.
        (fused_matmul(120, 120, blocks=10), "epilogue-defect", 60),
        (fused_matmul(120, 80, counters=False), "needs-evidence", None),
        (fused_matmul(120, 80).but(inputs=None, outputs=None), "needs-evidence", None),
        (fused_matmul(122, 83), "needs-evidence", None),
        (fused_matmul(60, 40).but(inputs="32,32;32,256", outputs="32,256"), "unequal-work", None),
    ],
)
def test_verdicts(after, verdict, actionable_us):
    [found] = record_of(review([MATMUL, GELU], [after])).reviews
    assert (found.verdict, found.actionable_us) == (verdict, pytest.approx(actionable_us))


def test_a_review_reports_its_figures():
    found = only(review([MATMUL, GELU, *CONTROLS], [fused_matmul(100, 80), *CONTROLS]))
    assert (found.replaced, found.fused, found.before_us, found.after_us) == (
        ("MatMul", "Gelu"),
        ("FusedMatMul",),
        120,
        100,
    )
    assert (found.predicted_us, found.busy_ratio, found.state) == ((11.5, 23), 1, "验收态")
    assert "524,288 MACs" in found.work_arithmetic  # 64 x 32 x 256
    assert (found.traffic_bytes) == (53248 + 65536, 53248)


def test_members_behind_another_stream_are_hidden():
    def beside(*kernels):
        return [cube("MatMul", 500, "8,8;8,8", "8,8"), *(k.but(stream=2, alongside=True) for k in kernels)]

    assert only(review(beside(ADD, NORM), beside(add_norm(12)))).verdict == "hidden"


@pytest.mark.parametrize(
    ("after_us", "verdict"), [(12, "confirmed"), (15, "needs-evidence"), (20, "structural-limit")]
)
def test_one_step_needs_35_percent(after_us, verdict):
    found = only(review([ADD, NORM], [add_norm(after_us)], steps=1))
    assert (found.verdict, found.state) == (verdict, "[探索]")


def test_one_step_of_many_layers_has_a_noise_but_is_not_accepted():
    found = only(review([ADD, NORM] * 3, [add_norm(17)] * 3, steps=1))
    assert (found.verdict, found.noise_us, found.state) == ("confirmed", 0.4, "[探索]")


def test_a_change_within_the_spread_is_indistinguishable():
    before = made([[ADD.but(us=us), NORM] for us in (8, 10, 12)])  # a standard deviation of 2 us
    outcomes = [only(compare([before], [made([[add_norm(us)]] * 3)])).outcome for us in (16.9, 17.1, 23.1)]
    assert outcomes == ["gain", "indistinguishable", "loss"]


def test_drift_sharpens_the_site_and_leaves_the_step_slower():
    comparison = review([MATMUL, GELU, *CONTROLS], slower([fused_matmul(120, 80), *CONTROLS]))
    found = only(comparison)
    assert (comparison.drift, found.after_us, found.busy_ratio) == pytest.approx((1.15, 120, 1))
    assert (comparison.outcome, comparison.step_us, found.verdict) == ("loss", (320, 368), "step-loss")


def test_a_slower_clock_is_divided_out_of_the_step_too():
    comparison = review([ADD, NORM, *CONTROLS], at_a_slower_clock([add_norm(12), *CONTROLS], 1.15))
    assert (comparison.step_us, comparison.holds) == (pytest.approx((220, 212), rel=1e-3), True)


def test_a_slower_clock_hides_no_slower_kernel():
    after = [add_norm(12), CONTROLS[0].but(us=55), *CONTROLS[1:], *MORE_CONTROLS]
    comparison = review([ADD, NORM, *CONTROLS, *MORE_CONTROLS], at_a_slower_clock(after, 1.15))
    assert "what grew: Exp (40.0 to 55.0 us a step)" in only(comparison).reason


def test_a_quieter_machine_is_no_gain_for_a_site():
    """The untouched kernels scatter, so nothing is divided out. The middle one is a tenth faster."""
    controls = [k.but(us=us) for k, us in zip(CONTROLS, (30, 33, 36, 39, 42), strict=True)]
    outcomes = [
        only(review([ADD, NORM, *CONTROLS], [add_norm(us), *controls])).outcome for us in (18.1, 17.9)
    ]
    assert outcomes == ["indistinguishable", "gain"]


def test_the_control_of_a_b_a_is_the_mean_of_its_baselines(command, tmp_path):
    for name, kernels in {"a1": [ADD, NORM], "a2": [ADD.but(us=12), NORM], "b": [add_norm(12)]}.items():
        write_capture(tmp_path / name, [kernels] * 3)
    [found] = command("review", "a1", "b", "--before", "a2", "--json").json["reviews"]
    assert (found["before_us"], found["verdict"]) == (21, "confirmed")


def test_captures_of_different_variants_are_not_one_arm():
    with pytest.raises(FusionscopeError, match="not repeats"):
        compare([made([[ADD, NORM]]), made([[add_norm(12)]])], [made([[add_norm(12)]])])


@pytest.mark.parametrize("step_ids", [True, False])
@pytest.mark.parametrize("cut", [0, 3])
def test_fewer_steps_or_a_short_first_step_is_no_gain(step_ids, cut):
    before, after = [*CONTROLS, ADD, NORM], [*CONTROLS, add_norm(20)]
    arms = made([before] * 10, step_ids=step_ids), made([after[cut:], *[after] * 7], step_ids=step_ids)
    comparison = compare([arms[0]], [arms[1]])
    assert (comparison.outcome, *comparison.step_us) == (
        "indistinguishable",
        220,
        220,
    )
    assert only(comparison).verdict == "structural-limit"


def test_a_fused_kernel_without_shapes_has_unknown_bytes():
    found = only(review([ADD, NORM], [add_norm(12).but(inputs=None, outputs=None)]))
    assert (found.verdict, found.work, found.traffic_bytes[1]) == ("confirmed", "unverified", None)


@pytest.mark.parametrize("between", [[], CONTROLS], ids=["adjacent", "controls"])
@pytest.mark.parametrize(
    "names", [{}, {"fused": "AddRmsNorm"}, {"fused": "AddRmsNorm", "replaced": "Add+RmsNorm"}]
)
def test_only_some_layers_fused(between, names):
    unfused, fused = [*between, ADD, NORM], [*between, add_norm(12)]
    assert only(review(unfused * 4, [*fused, *unfused, *fused * 2], **names)).verdict == "not-engaged"


def test_only_some_layers_fused_and_no_step_ids():
    unfused, fused = [*CONTROLS, ADD, NORM], [*CONTROLS, add_norm(12)]
    arms = [[made([step] * 4, step_ids=False)] for step in (unfused * 4, fused * 3 + unfused)]
    assert only(compare(*arms)).verdict == "not-engaged"


@pytest.mark.parametrize(
    "names",
    [
        {"fused": "AddRmsNorm"},
        {"replaced": "Add+RmsNorm"},
        {"fused": "AddRmsNorm", "replaced": "Add+RmsNorm"},
    ],
)
def test_no_layer_fused(names):
    assert only(review([ADD, NORM], [ADD, NORM], **names)).verdict == "not-engaged"


NAMED = {"replaced": "Add+RmsNorm", "fused": "AddRmsNorm"}


def test_the_same_work_in_more_calls_is_compared_as_a_whole():
    quarter = add_norm(8, "16,256", vec=1 / 8)
    found = only(review([ADD, NORM, *CONTROLS], [*[quarter] * 4, *CONTROLS], **NAMED))
    assert (found.work, found.before_us, found.after_us, found.outcome) == ("equal", 20, 32, "loss")
    assert (found.busy_ratio, found.epilogue_us) == (1, (16, 28))


def test_two_half_size_outputs_are_not_the_same_work():
    assert only(review([ADD, NORM], [add_norm(6, "32,256")])).verdict == "unequal-work"


def test_sites_left_unfused_do_not_shrink_the_busy_ratio():
    found = only(review([*CONTROLS, ADD, NORM] * 2, [*CONTROLS, add_norm(12), *CONTROLS, ADD, NORM], **NAMED))
    assert (found.verdict, found.after_us, found.busy_ratio) == ("not-engaged", 12, 1)


def test_a_candidate_that_cannot_pay_joins_no_combination():
    saturated = [vec(op, 10, "9", "9", vec=0.9, load=0.05) for op in ("Relu", "Neg")]
    with pytest.raises(FusionscopeError, match=r"Relu\+Neg has no price.*no traffic"):
        predict(workings_of(made([[*saturated, ADD, NORM]] * 3)).blocks, ["Relu+Neg", "Add+RmsNorm"])


def test_a_misspelt_chain_is_an_error():
    with pytest.raises(FusionscopeError, match="does not run in the before arm"):
        review([ADD, NORM], [add_norm(12)], replaced="Add+RmsNrom", fused="AddRmsNorm")


def test_a_fused_kernel_that_split_again_is_a_loss():
    found = only(review([add_norm(12), *CONTROLS], [ADD, NORM, *CONTROLS]))
    assert (found.fused, found.outcome, found.after_us, found.closes) == (
        ("Add", "RmsNorm"),
        "loss",
        20,
        False,
    )


SMALL = "2,256"
SMALL_PAIR = [vec("Add", 10, f"{SMALL};{SMALL}", SMALL), vec("RmsNorm", 10, f"{SMALL};256", SMALL)]


@pytest.mark.parametrize("across_steps", [False, True])
@pytest.mark.parametrize("names", [(), ("Add+RmsNorm", "AddRmsNorm")])
def test_two_shapes_give_two_reviews(across_steps, names):
    arms = [[ADD, NORM], SMALL_PAIR], [[add_norm(12)], [add_norm(30, SMALL)]]
    before, after = (made((parts if across_steps else [parts[0] + parts[1]]) * 4) for parts in arms)
    reviews = compare([before], [after], *names).reviews
    assert [(each.after_us, each.outcome) for each in reviews] == [(12, "gain"), (30, "loss")]


def test_two_different_fusions_side_by_side():
    comparison = review([MATMUL, GELU, *SMALL_PAIR], [fused_matmul(100, 80), add_norm(12, SMALL)])
    assert [each.title for each in comparison.reviews] == [
        "MatMul+Gelu -> FusedMatMul",
        "Add+RmsNorm -> AddRmsNorm",
    ]


def test_members_launched_apart_are_matched_by_position():
    assert only(review([ADD, *CONTROLS, NORM], [*CONTROLS, add_norm(12)])).replaced == ("Add", "RmsNorm")


def test_an_unrelated_kernel_that_vanished_is_not_credited():
    comparison = review([vec("Transpose", 99, "77", "77"), *CONTROLS, ADD, NORM], [*CONTROLS, add_norm(20)])
    assert [(each.title, each.before_us, each.verdict) for each in comparison.reviews] == [
        ("Transpose -> removed", 99, "confirmed"),
        ("Add+RmsNorm -> AddRmsNorm", 20, "structural-limit"),
    ]


def test_fewer_launches_but_more_time_is_no_gain():
    found = only(review([ADD, NORM], [add_norm(40, vec=0.2, load=0.4)]))
    assert (found.outcome, found.verdict, found.busy_ratio, found.load_busy_ratio) == (
        "loss",
        "kernel-defect",
        2,
        2,
    )
    assert "walked twice" in found.suspects[0]


@pytest.mark.parametrize("names", [{}, {"fused": "AddRmsNorm", "replaced": "Add+RmsNorm"}])
def test_transposes_on_each_side_are_charged_to_the_fusion(names):
    transpose = vec("Transpose", 5)
    found = only(
        review([*CONTROLS, ADD, NORM] * 2, [*CONTROLS, transpose, add_norm(12), transpose] * 2, **names)
    )
    assert (found.fused, found.after_us, found.outcome) == (
        ("Transpose", "AddRmsNorm", "Transpose"),
        22,
        "loss",
    )


@pytest.mark.parametrize("names", [{}, {"fused": "MatmulAllReduce", "replaced": "MatMul"}])
@pytest.mark.parametrize(
    "twin",
    [
        collective(50, name="allreduceAivKernel", stream=7),
        collective(45, name="allreduceAicpuKernel", core="AI_CPU", stream=7),
    ],
)
def test_an_absorbed_collective_is_in_the_baseline_once(names, twin):
    before = [MATMUL, collective(50), twin.but(alongside=True), *CONTROLS]
    after = [fused_matmul(120, 80).but(op="MatmulAllReduce"), collective(60, alongside=True), *CONTROLS]
    comparison = review(before, after, **names)
    found = only(comparison)
    assert (found.before_us, found.after_us, found.work, found.verdict) == (150, 120, "equal", "confirmed")
    assert comparison.step_us == (350, 320)


@pytest.mark.parametrize("step_ids", [True, False])
@pytest.mark.parametrize("later_steps", [0, 3])
def test_autotuning_is_not_steady_state(command, tmp_path, step_ids, later_steps):
    after = [*CONTROLS, add_norm(12)]
    write_capture(tmp_path / "before", [[*CONTROLS, ADD, NORM]] * 4, step_ids=step_ids)
    write_capture(
        tmp_path / "after", [after + [add_norm(3, vec=0.5)] * 2000, *[after] * later_steps], step_ids=step_ids
    )
    result = command("review", "before", "after")
    assert (result.status, "not steady state" in result.out, "confirmed" in result.out) == (1, True, False)


def test_autotuning_under_many_names_is_not_steady_state():
    trials = [add_norm(3, vec=0.5, name=f"trial_{index % 50}_kernel") for index in range(1000)]
    comparison = review([*CONTROLS, ADD, NORM], [*CONTROLS, *trials], steps=1)
    assert (comparison.findings[0].code, comparison.holds) == ("not-steady-state", False)


def test_counters_in_one_arm_only_are_unavailable(command, tmp_path):
    write_capture(tmp_path / "before", [[ADD, NORM]] * 3)
    write_capture(tmp_path / "after", [[add_norm(12, counters=False)]] * 3)
    result = command("review", "before", "after")
    assert (result.status, "busy counts: unavailable" in result.out) == (0, True)


def test_fewer_layers_is_unequal_work_even_without_shapes():
    blind = add_norm(12).but(inputs=None, outputs=None)
    comparison = review([*CONTROLS, ADD, NORM] * 4, [*CONTROLS, blind] * 2)
    assert (comparison.outcome, comparison.holds) == ("unknown", False)


def test_a_growing_kv_length_does_not_hide_the_fusion():
    fused = vec("AddRmsNorm", 21, "2048,1024;2048,1024;1024", "2048,1024")
    before = made([layer(kv_length=100 + step) for step in range(6)])
    after = made([layer([fused], kv_length=300 + step) for step in range(5)])
    assert only(compare([before], [after])).verdict == "confirmed"


def test_a_device_gain_can_be_a_host_loss():
    comparison = compare([made([[ADD, NORM]] * 3)], [made([[add_norm(12)]] * 3, gap_us=50)])
    assert (*comparison.step_period_us, comparison.findings[0].code) == (22, 62, "host-loss")
    assert (only(comparison).verdict, comparison.holds) == ("step-loss", False)


def test_the_escalation_note_stands_alone():
    note = escalation_note(review([MATMUL, GELU, *CONTROLS], [fused_matmul(125, 100), *CONTROLS]))
    # mac cycles: 80 us and 100 us, at 1000 MHz on 20 cores.
    for fact in (
        "win back up to **20.0 us a site**",
        "save **15.0 us a site**",
        "524,288 MACs",
        "| mac | 1,600,000 | 2,000,000 | 1.25 |",
        "40.0 -> 25.0 us",
    ):
        assert fact in note
    for heading in ("Controls", "Stream overlap", "Usual suspects"):
        assert f"## {heading}" in note


def sweep(changes):
    shapes = ("4,262144", "8,300000", "9,262144", "4,2048")
    return [vec("SwiGluGrad", 100, shape, shape).but(**changes.get(shape, {})) for shape in shapes]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"4,262144": {"us": 20, "name": "tree"}, "8,300000": {"us": 150}}, []),
        ({"9,262144": {"us": 110}}, ["[9,262144] got slower"]),
        ({"4,2048": {"us": 90, "name": "tree"}}, ["[4,2048] changed kernel: SwiGluGrad became tree"]),
    ],
)
def test_isolation(changes, expected):
    arms = made([sweep({})] * 4), made([sweep(changes)] * 4)
    found = review_arms(*arms, only_in="1 <= T <= 8 and H >= 262144").report.leaks
    assert len(found) == len(expected)
    assert all(text in leak for text, leak in zip(expected, found, strict=True))


def test_isolation_from_the_command_line(command, tmp_path):
    write_capture(tmp_path / "before", [sweep({})] * 3)
    write_capture(tmp_path / "after", [sweep({"9,262144": {"us": 110}, "4,262144": {"us": 50}})] * 3)
    assert command("review", "before", "after", "--only-in", "T <= 9 and H > 2048").status == 0
    assert command("review", "before", "after", "--only-in", "T <= 8 and H > 2048").status == 1
    assert "may hold only" in command("review", "before", "after", "--only-in", "open('x')").err


@pytest.mark.parametrize(("large_after_us", "status"), [(120, 0), (192, 1)])
def test_the_amdahl_check(command, tmp_path, large_after_us, status):
    arms = {
        "b1": [ADD, NORM],
        "a1": [add_norm(12)],
        "b2": slower([ADD, NORM], 10),
        "a2": [add_norm(large_after_us)],
    }
    for name, kernels in arms.items():
        write_capture(tmp_path / name, [kernels] * 3)
    result = command("review", "b1", "a1", "--size", "b2", "a2")
    assert (result.status, "launch overhead" in result.out) == (status, bool(status))


@pytest.mark.parametrize(("together_us", "additive", "residuals"), [(20, True, [12, 8]), (12, False, [4, 0])])
def test_combine(command, tmp_path, together_us, additive, residuals):
    for name, saved_us in {"base": 0, "a": 12, "b": 8, "ab": together_us}.items():
        write_capture(tmp_path / name, [[MATMUL.but(us=100 - saved_us), *CONTROLS]] * 3)
    result = command(
        "combine", "base", "--arm", "A=a", "--arm", "B=b", "--combined", "ab", "--claim-us", 20, "--json"
    )
    figures = result.json
    assert (figures["singles_us"], figures["combined_us"], figures["additive"]) == (
        {"A": 12, "B": 8},
        together_us,
        additive,
    )
    assert (list(figures["residual_us"].values()), result.status) == (residuals, int(not additive))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([add_norm(12)], [ADD, NORM], "not-engaged"),
        ([add_norm(20)], [ADD, NORM], "not-engaged"),
        ([add_norm(12).but(counters=False)], [ADD, NORM], "not-engaged"),
        ([fused_matmul(100, 80)], [MATMUL, GELU], "not-engaged"),
        ([vec("Swish")], [vec("Sigmoid"), vec("Mul", inputs=ADD.inputs)], "not-engaged"),
        ([fused_matmul(100, 80).but(op="matmul_gelu")], [MATMUL, GELU], "not-engaged"),
        ([add_norm(30)], [ADD, NORM], "confirmed"),
        ([add_norm(12)], [ADD, NORM.but(op="my_norm_kernel")], "needs-evidence"),
    ],
)
def test_a_fused_baseline_blames_no_stock_kernel(before, after, verdict):
    found = only(review([*before, *CONTROLS], [*after, *CONTROLS]))
    assert found.verdict == verdict
    said = f"{before[0].op} no longer runs" in found.reason and "swapped" in found.reason
    assert said == (verdict == "not-engaged") and (found.recoverable_us is None or not said)
