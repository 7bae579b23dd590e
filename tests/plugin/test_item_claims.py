from dataclasses import replace
from functools import partial

import pytest

from pytest_fusionscope.api import analyze
from pytest_fusionscope.cli.main import main

from made_up import collective, write_capture
from programs import WALL
from support import vec

# A step of 100 us. The item saves 6 to 12 us on the device, and a gap of 40 us on the host.
PAIR = [vec("Relu"), vec("Neg")]
# An optimiser's loop over parameters, which is priced from durations whatever the counters say.
LOOP = [vec("GeluGrad"), *(vec("Sqrt", inputs=str(size), outputs=str(size)) for size in range(8, 48, 8))]


def under_a_collective(collective_us):
    return [WALL, collective(collective_us), *(each.but(alongside=True) for each in PAIR), WALL]


@pytest.fixture
def claim(pytester, run):
    def outcome(name, assertion, kernels=PAIR, *flags, gap_us=40):
        write_capture(pytester.path / "run", [kernels] * 3, gap_us=gap_us)
        pytester.makepyfile(
            f"import pytest\n@pytest.mark.fusion_item({name!r})\n"
            f"def test_it(fusion_item): fusion_item.{assertion}"
        )
        return run("--fusion-profile=run", "-m", "not fusion_builtin", *flags)

    return outcome


@pytest.mark.parametrize(
    ("assertion", "holds"),
    [
        ("assert_recommended('build')", True),
        ("assert_recommended('call')", False),
        ("assert_benefit(5.9)", True),
        ("assert_benefit(6.1)", False),
        ("assert_claim_within_bound(11.9)", True),
        ("assert_claim_within_bound(12.1)", False),
        ("assert_claim_within_bound(51.9, with_host=True)", True),
        ("assert_claim_within_bound(52.1, with_host=True)", False),
    ],
)
def test_assertions(claim, assertion, holds):
    claim("relu + neg", assertion).assert_outcomes(passed=holds, failed=not holds)


def test_an_absent_item_fails_and_the_plan_is_listed(claim):
    result = claim("Relu+Abs", "assert_recommended()")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["E*AssertionError: Relu+Abs is absent from the plan of run", "*Write one kernel for Relu + Neg*"]
    )


def test_rough_figures_settle_no_claim(claim):
    blind = [replace(kernel, counters=False) for kernel in PAIR]
    result = claim("Relu+Neg", "assert_benefit(1)", blind, "--fusion-structure-only")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*rough, and settle no claim*"])


@pytest.mark.parametrize("assertion", ["assert_benefit(0.01)", "assert_claim_within_bound(0.01)"])
def test_a_figure_from_durations_settles_a_claim_only_if_that_model_is_chosen(claim, assertion):
    claim("_foreach_sqrt", assertion, LOOP).stdout.fnmatch_lines(["E*rest on durations alone*"])
    claim("_foreach_sqrt", assertion, LOOP, "--fusion-model=durations").assert_outcomes(passed=1)


def test_an_item_under_an_awaited_collective_has_a_ceiling_but_no_floor(claim):
    claim, hidden = partial(claim, gap_us=1), under_a_collective(500)
    claim("Relu+Neg", "assert_benefit(0.01)", hidden).stdout.fnmatch_lines(["E*may gain nothing"])
    claim("Relu+Neg", "assert_claim_within_bound(0.01)", hidden).assert_outcomes(passed=1)
    claim("Relu+Neg", "assert_benefit(0.01)", under_a_collective(5)).assert_outcomes(passed=1)


@pytest.mark.parametrize("kernels", [LOOP, under_a_collective(500)], ids=["loop", "hidden"])
def test_init_writes_no_floor_that_would_fail(pytester, run, kernels):
    write_capture(pytester.path / "run", [kernels] * 3)
    assert main(["init", "run"]) == 0
    run("--fusion-profile=run", "-m", "fusion_item").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("assertion", "headline"),
    [
        ("assert_recommended('call')", "is in the plan as build, not as call"),
        ("assert_benefit(7)", "may save only 6.00% of the step, not 7%"),
        ("assert_claim_within_bound(60, with_host=True)", "saves at most 52.00% of the step, not 60%"),
    ],
)
def test_a_failure_names_its_cause_first(claim, assertion, headline):
    claim("Relu+Neg", assertion).stdout.fnmatch_lines([f"E*AssertionError: Relu+Neg {headline}"])


def test_init_claims_an_item_a_fifth_below_its_low_end(pytester, run):
    write_capture(pytester.path / "run", [[vec("Relu"), vec("Neg")]] * 3, gap_us=60)
    assert main(["init", "run"]) == 0
    # 6 us of a step of 140 is 4.286%, and four fifths of that is 3.428%.
    assert (
        '@pytest.mark.fusion_item("Relu+Neg")\n'
        "def test_build_relu_neg(fusion_item):\n"
        '    fusion_item.assert_recommended("build")\n'
        "    fusion_item.assert_benefit(at_least=3.42)\n"
    ) in (pytester.path / "test_fusion_claims.py").read_text()
    run("--fusion-profile=run", "-m", "fusion_item").assert_outcomes(passed=1)


def test_init_claims_no_rough_figure(pytester, run):
    write_capture(pytester.path / "run", [[replace(kernel, counters=False) for kernel in PAIR]] * 3)
    assert main(["init", "run", "--structure-only"]) == 0
    assert "assert_benefit" not in (pytester.path / "test_fusion_claims.py").read_text()
    run("--fusion-profile=run", "--fusion-structure-only", "-m", "fusion_item").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "name", ["llm-train-rank0", "alexnet-train-l1-rank0", "excerpt-qwen3-moe-decode-graph"]
)
def test_init_claims_every_item_of_a_real_plan(pytester, run, captures, name):
    [capture] = analyze(captures / name).captures
    assert main(["init", str(captures / name)]) == 0
    run(f"--fusion-profile={captures / name}", "-m", "fusion_item").assert_outcomes(passed=len(capture.plan))
