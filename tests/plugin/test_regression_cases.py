"""The outside data's regressions that once passed. Its README gives the right answers."""

from shutil import copytree, ignore_patterns

import pytest

from pytest_fusionscope.api import analyze, review
from pytest_fusionscope.cli.main import main

from support import guard_says

ONLY_IN = {"only_in": "T <= 8", "dims": "T,H", "kernel": "SwiGlu*"}


@pytest.fixture(scope="module")
def cases(outside_data):
    return outside_data("cases/regressions")


@pytest.mark.parametrize(
    ("folder", "options", "verdicts", "said"),
    [
        ("uniform-slowdown", {}, ["step-loss"], "the step got slower"),
        ("idle-in-three-steps", {}, ["step-loss"], "what grew: idle time"),
        ("only-in-slower-inside", ONLY_IN, [], "what grew: SwiGlu"),
        ("one-rank-of-four", {}, ["step-loss"], "on rank 3"),
        ("gamma-dropped", {}, ["unequal-work"], "the input bf16 x 4,096 has no match after"),
        ("optimiser-dtype", {}, ["unequal-work"], "became bf16"),
        ("accumulation-removed", {}, ["unequal-work"], "name the kernels with replaced"),
        ("row-lost-in-each-step", {}, ["needs-evidence"], "the step did not change"),
        ("norm-under-another-name", {}, ["not-engaged"], "AddRmsNormQuant no longer runs"),
    ],
)
def test_a_harmful_change_fails_and_its_control_passes(cases, folder, options, verdicts, said):
    result = review(cases / folder / "before", cases / folder / "after", **options)
    assert (result.holds, [each.verdict for each in result.reviews], said in str(result)) == (
        False,
        verdicts,
        True,
    )
    if (cases / folder / "control").exists():
        assert review(cases / folder / "before", cases / folder / "control", **options).holds


@pytest.mark.parametrize(("arm", "holds"), [("after", False), ("control", True)])
def test_one_rank_of_four_without_rank_numbers(cases, tmp_path, arm, holds):
    copytree(cases / "one-rank-of-four", tmp_path / "job", ignore=ignore_patterns("profiler_info*"))
    assert review(tmp_path / "job" / "before", tmp_path / "job" / arm).holds == holds


def test_a_removal_that_is_named(cases):
    assert review(
        *(cases / "accumulation-removed" / arm for arm in ("before", "after")), replaced="Add"
    ).holds


def test_other_profiler_settings_say_nothing_of_the_period(cases):
    result = review(*(cases / "profiler-settings-differ" / arm for arm in ("before", "after")))
    assert ("with_stack" in result.findings[0].message, result.report.period_outcome) == (True, "unknown")
    assert "period" not in str(result).splitlines()[0]


def test_a_damaged_shape_is_unknown(cases):
    assert (
        review(*(cases / "huge-shape" / arm for arm in ("before", "after"))).reviews[0].work == "unverified"
    )


@pytest.mark.parametrize(
    ("folder", "replaced", "fused", "before_us", "least_after_us"),
    [
        ("real-one-call-on-three-streams", "Add+Add+Add", "PYPTO_add_binary_kernel", 10.3, 31.8),
        ("real-twelve-launches-a-call", "BatchMatMulV2", "+".join(["matmul_kernel"] * 12), 5.4, 42.4),
    ],
)
def test_real_losses(cases, folder, replaced, fused, before_us, least_after_us):
    [found] = review(
        cases / folder / "before", cases / folder / "after", replaced=replaced, fused=fused
    ).reviews
    assert (found.outcome, found.before_us) == ("loss", pytest.approx(before_us, abs=0.05))
    assert found.after_us > least_after_us


def test_one_step_has_the_plan_of_five(cases):
    one, five = (analyze(cases / "one-step-against-five" / each).captures[0].plan for each in ("one", "five"))
    assert [item.title for item in one] == [item.title for item in five] != []


@pytest.mark.parametrize("folder", ["guard-uniform-slowdown", "guard-half-the-step", "guard-rare-step"])
def test_only_the_timed_guard_fails(cases, folder):
    arms = cases / folder / "before", cases / folder / "after"
    assert (guard_says(*arms).startswith("the step's compute rose"), guard_says(*arms, time=False)) == (
        True,
        "",
    )


@pytest.mark.parametrize(
    ("folder", "passes"),
    [
        ("init-packed-matmul", False),
        ("init-other-unfused-form", False),
        ("init-fused-in-one-step", False),
        ("init-rmsnorm-absorbed", True),
        ("norm-under-another-name", False),
    ],
)
def test_the_guards_that_init_writes(cases, run, folder, passes):
    assert main(["init", str(cases / folder / "before")]) == 0
    before, after = (
        run(f"--fusion-profile={cases / folder / arm}", "-m", "fusion_guard") for arm in ("before", "after")
    )
    assert (before.ret, after.ret) == (0, int(not passes))
    assert ("AddRmsNormQuant runs, but what it fuses also" in after.stdout.str()) == folder.startswith("norm")
