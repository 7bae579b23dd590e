"""Noise, loads that vary, ranks, removals, and the step's last word. All captures are made up."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.api import review as review_arms

from made_up import collective, cube, write_capture
from review_kernels import ADD, CONTROLS, GELU, MATMUL, NORM, add_norm, fused_matmul, only, slower
from support import X, made, review, vec


def jittered(steps, spread, seed):
    rng = random.Random(seed)
    return [[k.but(us=k.us * rng.uniform(1 - spread, 1 + spread)) for k in step] for step in steps]


def compared(before, after, **options):
    return review_arms(made(before), made(after), **options)


@pytest.mark.parametrize(
    ("steps", "after_us", "verdict"),
    [(1000, 18, "confirmed"), (4, 18, "needs-evidence"), (1000, 20, "structural-limit")],
)
def test_more_steps_shrink_the_noise(steps, after_us, verdict):
    arms = jittered([[ADD, NORM]] * steps, 0.4, 1), jittered([[add_norm(after_us)]] * steps, 0.4, 2)
    assert only(compared(*arms)).verdict == verdict


def test_no_number_of_steps_shrinks_it_below_what_runs_move():
    arms = jittered([[ADD, NORM]] * 1000, 0.1, 1), jittered([[add_norm(19.7)]] * 1000, 0.1, 2)
    found = only(compared(*arms))
    assert (found.outcome, found.noise_us) == ("indistinguishable", pytest.approx(0.02 * 20, rel=0.02))


def test_a_flat_result_under_a_noise_above_the_prediction_stays_open():
    before = [[ADD.but(us=us), NORM] for us in (2, 10, 18)]  # 1.5 x 8 us, against 5 to 10 predicted
    found = only(compared(before, [[add_norm(20)]] * 3))
    assert (found.noise_us, found.verdict) == (pytest.approx(12), "needs-evidence")


@pytest.mark.parametrize(
    ("after_us", "verdict"), [(16, "needs-evidence"), (19.5, "needs-evidence"), (20, "kernel-defect")]
)
def test_a_faster_kernel_is_no_defect_under_unknown_noise(after_us, verdict):
    assert only(review([ADD, NORM], [add_norm(after_us, vec=0.5)], steps=1)).verdict == verdict


LOADS = (0.7, 1.3, 0.9, 1.1, 0.8, 1.2)
DOWN = cube("GroupedMatmul", 60, "9,9;9,9", "9,9")


@pytest.mark.parametrize(("witness", "verdict"), [(LOADS, "confirmed"), ([1] * 6, "needs-evidence")])
def test_a_load_that_an_untouched_kernel_shares_is_not_noise(witness, verdict):
    before, after = (
        [[*slower(site, load), DOWN.but(us=60 * seen)] for load, seen in zip(LOADS, witness, strict=True)]
        for site in ([MATMUL, GELU], [fused_matmul(100, 80)])
    )
    assert only(compared(before, after)).verdict == verdict


def test_a_witness_that_got_slower_is_no_heavier_load():
    before = [slower([MATMUL, GELU, DOWN], load) for load in LOADS]
    after = [slower([fused_matmul(120, 80), DOWN.but(us=75)], load) for load in LOADS]
    assert only(compared(before, after)).outcome == "indistinguishable"


def at_length(length, fused, given=None, share=0.6):
    """A site of 0.02 us a row, and a product of 0.1 us a row."""
    shape = f"{length},256"
    site = [
        vec("Add", length / 100, f"{shape};{shape}", shape),
        vec("RmsNorm", length / 100, f"{shape};256", shape),
    ]
    site = [add_norm(share * length / 50, f"{given or length},256", vec=0.3)] if fused else site
    return [*site, cube("MatMul", length / 10, f"{shape};256,64", f"{length},64")]


LENGTHS = random.Random(0).choices(range(1000, 3000), k=300)


@pytest.mark.parametrize("step_ids", [True, False])
def test_a_new_length_at_each_step_is_one_fusion(step_ids):
    before = made([at_length(length, False) for length in LENGTHS], step_ids=step_ids)
    after = made([at_length(length, True) for length in LENGTHS[::-1]], step_ids=step_ids)
    found, mean = only(review_arms(before, after)), sum(LENGTHS) / len(LENGTHS)
    assert (found.verdict, found.work, found.shape) == (
        "confirmed",
        "equal",
        "float16[*,256] float16[*,256] to float16[*,256]",
    )
    assert (found.before_us, found.after_us) == pytest.approx((mean / 50, 0.6 * mean / 50), rel=0.001)
    assert len(found.shapes) == len(set(LENGTHS))


def test_a_kernel_that_cuts_only_the_longest_input_short():
    after = [at_length(length, True, given=min(length, max(LENGTHS) - 1)) for length in LENGTHS]
    assert only(compared([at_length(length, False) for length in LENGTHS], after)).verdict == "unequal-work"


def test_shorter_inputs_are_no_gain():
    result = compared(
        [at_length(n, False) for n in (2000, 2100, 2200)],
        [at_length(n, True, share=1) for n in (1000, 1100, 1200)],
    )
    assert (result.outcome, result.holds) == ("unknown", False)


def test_steps_are_weighted_as_the_before_arm_runs_them():
    before = [at_length(length, False) for length in [5000, *[1000] * 7]]
    after = [at_length(length, True) for length in [*[1000] * 3, 5000]]
    result = compared(before, after)
    assert result.report.step_us == pytest.approx((0.12 * 12000 / 8, 0.112 * 12000 / 8))
    assert [each.before_us for each in result.reviews] == [20, 100]


def test_a_prefill_in_one_arm_only_is_left_out():
    result = compared([at_length(n, False) for n in [5000, *[1000] * 4]], [at_length(1000, True)] * 4)
    assert (only(result).before_us, result.holds, result.findings[0].code) == (20, True, "unpaired-steps")


def test_a_route_for_small_inputs_alone():
    before = [at_length(n, False) for n in [5000, *[1000] * 4]]
    result = compared(before, [before[0], *[at_length(1000, True)] * 4], only_in="T <= 1000", dims="T,H")
    assert (only(result).verdict, result.holds) == ("confirmed", True)


def test_a_fusion_that_some_steps_bypass():
    unfused, fused = [ADD, NORM, *CONTROLS], [add_norm(12), *CONTROLS]
    assert only(compared([unfused] * 8, [fused] * 6 + [unfused, fused])).verdict == "not-engaged"


@pytest.mark.parametrize("start", range(7))
def test_a_capture_without_step_ids_may_start_anywhere(start):
    before = made([[ADD, NORM, *CONTROLS[:3], MATMUL, GELU, *CONTROLS[3:]]] * 6, step_ids=False)
    step = [add_norm(12), *CONTROLS[:3], fused_matmul(100, 80), *CONTROLS[3:]]
    result = review_arms(before, made([step[start:], *[step] * 6], step_ids=False))
    assert [(each.before_us, each.after_us) for each in result.reviews] == [(20, 12), (120, 100)]


@given(
    st.integers(0, 4), st.floats(9, 200), st.sampled_from([6, 12, 19, 20]), st.booleans(), st.integers(0, 99)
)
def test_a_step_that_got_slower_never_holds(where, extra_us, fused_us, on_the_host, seed):
    """The step was 220 us, so 9 us is 4%."""
    grown = 20 - fused_us + extra_us
    controls = [k.but(us=k.us + grown * (at == where and not on_the_host)) for at, k in enumerate(CONTROLS)]
    before = made(jittered([[ADD, NORM, *CONTROLS]] * 5, 0.01, seed))
    after = made(
        jittered([[add_norm(fused_us), *controls]] * 5, 0.01, seed + 1),
        gap_us=(7 + grown) / 6 if on_the_host else 1,
    )
    assert not review_arms(before, after).holds


@given(st.floats(2, 19), st.integers(3, 12), st.sampled_from([0, 0.01, 0.2]), st.integers(0, 99))
def test_swapping_the_arms_turns_a_gain_into_a_loss(fused_us, steps, spread, seed):
    one = made(jittered([[ADD, NORM, *CONTROLS]] * steps, spread, seed))
    other = made(jittered([[add_norm(fused_us), *CONTROLS]] * steps, spread, seed + 1))
    forth, back = review_arms(one, other), review_arms(other, one)
    assert only(forth).outcome == "gain" or spread == 0.2
    assert only(forth).outcome != "gain" or (only(back).outcome, back.holds) == ("loss", False)


@pytest.mark.parametrize(
    ("neighbour_us", "verdict"), [(44, "confirmed"), (48, "needs-evidence"), (50, "step-loss")]
)
def test_a_neighbour_may_take_a_part_of_the_gain_back(neighbour_us, verdict):
    after = [add_norm(12), CONTROLS[0].but(us=neighbour_us), *CONTROLS[1:]]
    assert only(review([ADD, NORM, *CONTROLS], after)).verdict == verdict


def test_another_reviews_loss_is_not_this_ones():
    found = review(
        [ADD, NORM, *CONTROLS, MATMUL, GELU], [add_norm(12), *CONTROLS, fused_matmul(160, 80)]
    ).reviews
    assert [each.verdict for each in found] == ["confirmed", "epilogue-defect"]


def test_a_longer_wait_for_a_collective_is_named():
    found = only(review([ADD, NORM, collective(100)], [add_norm(12), collective(160)]))
    assert (found.verdict, "hcom_allReduce_ (100.0 to 160.0" in found.reason) == ("step-loss", True)


def test_a_step_that_is_slow_every_third_time():
    fast = [add_norm(12), *CONTROLS]
    after = [fast, fast, [fast[0], CONTROLS[0].but(us=400), *CONTROLS[1:]]] * 20
    assert only(compared([[ADD, NORM, *CONTROLS]] * 60, after)).verdict == "step-loss"


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.02, "confirmed"), (1.2, "step-loss"), (1.6, "needs-evidence")]
)
def test_everything_is_slower(factor, verdict):
    assert only(review([ADD, NORM, *CONTROLS], slower([add_norm(12), *CONTROLS], factor))).verdict == verdict


@pytest.mark.parametrize(
    ("kernel", "replaced", "verdict"),
    [
        (vec("Transpose", 30), None, "confirmed"),
        (vec("Cast", 30, out_dtype="FLOAT"), None, "confirmed"),
        (vec("Cast", 30, out_dtype="INT8"), None, "unequal-work"),
        (vec("BNInfer", 30), None, "unequal-work"),  # it follows no convolution, so the plan lists no fold
        (vec("RotaryMul", 30), None, "unequal-work"),
        (vec("RotaryMul", 30), "RotaryMul", "confirmed"),
        (MATMUL, None, "unequal-work"),
        (MATMUL, "MatMul", "confirmed"),
    ],
)
def test_removals(kernel, replaced, verdict):
    found = only(review([kernel, *CONTROLS], CONTROLS, replaced=replaced))
    assert (found.verdict, found.before_us, found.after_us) == (verdict, kernel.us, 0)


@pytest.mark.parametrize("names", [{}, {"replaced": "Add+RmsNorm", "fused": "AddRmsNorm"}])
@pytest.mark.parametrize("between", [[], CONTROLS])
def test_a_product_dropped_beside_a_good_fusion(names, between):
    assert not review(
        [ADD, NORM, *between, cube("MatMul", 100, f"{X};256,256", X)], [add_norm(12), *between], **names
    ).holds


def test_kernels_that_the_compiler_renumbered_are_untouched():
    def step(number, site):
        return [*site, vec("Add", name=f"Add_8Cast_{number}"), MATMUL.but(name=f"MatMul_{number}_to_v3")]

    assert (
        only(review(step(23, [vec("Neg"), GELU]), step(22, [vec("NegGelu")]))).title == "Neg+Gelu -> NegGelu"
    )


def write_ranks(folder, steps):
    for rank, step in steps.items():
        (write_capture(folder / f"run{rank}", [step] * 3) / f"profiler_info_{rank}.json").write_text("{}")


BEFORE = {0: [ADD, NORM, *CONTROLS], 1: [ADD, NORM, *CONTROLS], 2: [ADD, NORM, MATMUL]}
AFTER = {0: [add_norm(12), *CONTROLS], 1: [add_norm(12), *CONTROLS], 2: [add_norm(12), MATMUL]}


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({}, 0, "stage: run2"),
        ({2: [add_norm(30), MATMUL]}, 1, "epilogue-defect"),
        ({1: [add_norm(12), CONTROLS[0].but(us=60), *CONTROLS[1:]]}, 1, "on rank 1"),
        ({1: BEFORE[1]}, 1, "not-engaged"),
        ({1: None}, 2, "rank 1 (run1) is missing from the after arm"),
    ],
)
def test_ranks(command, tmp_path, changes, status, said):
    write_ranks(tmp_path / "before", BEFORE)
    write_ranks(tmp_path / "after", {rank: step for rank, step in (AFTER | changes).items() if step})
    result = command("review", "before", "after")
    assert (result.status, said in result.out + result.err) == (status, True)


@pytest.mark.parametrize(
    ("leftover", "status"),
    [
        ("run9/profiler_info_9.json", 2),
        ("PROF_9/device_1/x", 2),
        ("PROF_9/host/x", 0),
        ("run0/PROF_9/device_1/x", 0),
    ],
)
def test_a_run_without_a_table(command, tmp_path, leftover, status):
    write_ranks(tmp_path / "job", BEFORE)
    (tmp_path / "job" / leftover).parent.mkdir(parents=True)
    (tmp_path / "job" / leftover).touch()
    assert command("check-capture", "job").status == status


def test_a_void_comparison_fails_under_only_in():
    assert not compared([CONTROLS * 2] * 3, [CONTROLS] * 3, only_in="T >= 1").holds


def test_a_kernels_name_cannot_forge_a_line():
    text = str(compared([[ADD, NORM]] * 3, [[add_norm(12).but(op="A\x1b[31m\n::error::x")]] * 3))
    assert ("\x1b" in text, "\n::error" in text) == (False, False)


def test_rows_that_the_profiler_lost_are_no_fusions():
    rng = random.Random(0)
    layers = [[vec(op, 40, str(size), str(size)) for size in range(50, 90)] for op in ("Exp", "Log")]

    def steps(site):
        return [
            [
                *(k for k in layers[0] if rng.random() > 0.05),
                *CONTROLS,
                *site,
                *CONTROLS,
                *(k for k in layers[1] if rng.random() > 0.05),
            ]
            for _ in range(12)
        ]

    found = only(compared(steps([ADD, NORM]), steps([add_norm(12)])))
    assert (found.before_us, found.after_us, found.work) == (20, 12, "equal")


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ([MATMUL, GELU], MATMUL.but(name="MatMul_3Relu_4"), "Gelu"),
        ([MATMUL, GELU], MATMUL.but(name="MatMul_3Gelu_4"), None),
        ([vec("Muls"), ADD, NORM], add_norm(12), "Muls"),
        ([vec("Exp"), ADD, NORM], add_norm(12), "Exp"),
        ([vec("Adds"), ADD, NORM], add_norm(12), "Adds"),
        ([vec("Cast"), ADD, NORM], add_norm(12), None),
        ([ADD, NORM], add_norm(12).but(op="AddLayerNorm"), "RmsNorm"),
        ([GELU, vec("Mul", inputs=f"{X};{X}")], vec("SwiGlu", inputs="64,512"), "Gelu"),
        ([GELU, vec("Mul", inputs=f"{X};{X}")], vec("GeGluV2", inputs="64,512"), None),
        ([NORM, ADD, NORM], add_norm(12), "RmsNorm"),
    ],
)
def test_a_stock_operator_does_only_what_its_name_says(before, after, lost):
    found = only(review(before, [after]))
    assert (found.verdict, found.work) == (
        ("needs-evidence", "unverified") if lost else ("confirmed", "equal")
    )
    assert not lost or f"computes {lost}" in found.reason


@pytest.mark.parametrize(
    ("removed", "verdict"), [([ADD], "unequal-work"), ([vec("ZerosLike"), ADD], "confirmed")]
)
def test_only_an_add_of_zeros_can_simply_go(removed, verdict):
    assert only(review([*removed, *CONTROLS], CONTROLS)).verdict == verdict


UNFUSED, FUSED = [ADD, NORM, *CONTROLS], [add_norm(12), *CONTROLS]


def with_exp(step, us):
    return [k.but(us=us) if k.op == "Exp" else k for k in step]


@pytest.mark.parametrize(
    ("steps", "exp_us", "verdict"), [(5, 70, "step-loss"), (3, 70, "needs-evidence"), (5, 40, "confirmed")]
)
def test_one_hiccup_hides_no_slower_step(steps, exp_us, verdict):
    before = [with_exp(UNFUSED, 600), *[UNFUSED] * (steps - 1)]
    assert only(compared(before, [with_exp(FUSED, exp_us)] * steps)).verdict == verdict


@pytest.mark.parametrize(("slow", "verdict"), [(4, "needs-evidence"), (1, "confirmed")])
def test_a_fused_kernel_that_is_slow_at_intervals(slow, verdict):
    found = only(compared([UNFUSED] * 20, [[add_norm(200), *CONTROLS]] * slow + [FUSED] * (20 - slow)))
    assert (found.verdict, "AddRmsNorm itself" in found.reason) == (verdict, slow > 1)


@pytest.mark.parametrize(("was", "now", "holds"), [(1, 1, True), (1, 0, False), (0, 1, False)])
def test_work_of_every_fourth_step(was, now, holds):
    optimiser = [vec("ApplyAdamW", 300, "99", "99")]
    arms = ([*[step] * 3, step + optimiser * runs] * 3 for step, runs in ((UNFUSED, was), (FUSED, now)))
    assert compared(*arms).holds == holds


@pytest.mark.parametrize(("share", "holds"), [(0.6, True), (12, False)])
def test_a_prefill_of_another_length_hides_no_loss(share, holds):
    before = [at_length(n, False) for n in [5000, *[1000] * 4]]
    assert compared(before, [at_length(4990, True, share=share), *[at_length(1000, True)] * 4]).holds == holds


def test_a_decomposition_in_every_layer_is_no_autotuning():
    parts = [vec(op, 5) for op in ("Neg", "Abs", "Tan", "Cos", "Ceil", "Floor", "Sign")]
    assert only(review([GELU, MATMUL] * 100, [*parts, MATMUL] * 100, steps=1)).outcome == "loss"


def test_a_kernel_without_counters_in_a_capture_that_has_them():
    found = only(review([ADD, NORM, *CONTROLS], [add_norm(30, counters=False, core="AI_CPU"), *CONTROLS]))
    assert "AddRmsNorm in the after arm has no pipe counters" in found.reason


def eight_ranks(folder, usual, odd, numbered):
    write_ranks(folder, dict.fromkeys(range(8), usual) | {5: odd})
    for info in [] if numbered else list(folder.glob("*/profiler_info_*")):
        info.unlink()
    return folder


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize(("odd_us", "holds"), [(26.4, False), (20, False), (17, True)])
def test_one_slow_rank_is_named(tmp_path, numbered, odd_us, holds):
    result = review_arms(
        eight_ranks(tmp_path / "before", UNFUSED, UNFUSED, numbered),
        eight_ranks(tmp_path / "after", FUSED, [add_norm(odd_us), *CONTROLS], numbered),
    )
    name = "rank 5" if numbered else "run5"
    [finding] = result.findings
    assert (result.holds, finding.code) == (holds, "slow-rank")
    assert finding.message.startswith(
        f"on {name}, AddRmsNorm takes {odd_us:.1f} us a site, against 12.0 on the others and 20.0 before"
    )
    assert holds or (name in only(result).reason and "AddRmsNorm" in only(result).reason)


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [(UNFUSED, [add_norm(14), *CONTROLS]), (slower(UNFUSED, 2.2), slower(FUSED, 2.2))],
    ids=["a little slower", "as slow before"],
)
def test_a_rank_that_does_not_stand_out(tmp_path, numbered, before, after):
    result = review_arms(
        eight_ranks(tmp_path / "before", UNFUSED, before, numbered),
        eight_ranks(tmp_path / "after", FUSED, after, numbered),
    )
    assert (only(result).outcome, result.findings) in {("gain", ()), ("indistinguishable", ())}


@pytest.mark.parametrize(("numbered", "verdict"), [(True, "step-loss"), (False, "needs-evidence")])
def test_what_grew_is_that_ranks_own(tmp_path, numbered, verdict):
    found = only(
        review_arms(
            eight_ranks(tmp_path / "before", UNFUSED, UNFUSED, numbered),
            eight_ranks(tmp_path / "after", FUSED, with_exp(FUSED, 70), numbered),
        )
    )
    assert (found.verdict, "what grew: Exp (40.0 to 70.0 us a step)" in found.reason) == (verdict, True)
