"""Drift, noise and blame among many made-up ranks. A step is 220 us before and 212 after."""

import random

import pytest

from pytest_fusionscope.api import review as review_arms

from made_up import write_capture
from review_kernels import ADD, CONTROLS, NORM, add_norm, at_a_slower_clock, only, slower

UNFUSED, FUSED = [ADD, NORM, *CONTROLS], [add_norm(12), *CONTROLS]
either_way = pytest.mark.parametrize("numbered", [True, False])


@pytest.fixture
def ranks(tmp_path):
    """Each arm is a list with one step for each rank."""

    def review(before, after, numbered=True, **options):
        for arm, steps in (("before", before), ("after", after)):
            for rank, step in enumerate(steps):
                folder = write_capture(tmp_path / arm / f"run{rank}", [step] * 3)
                if numbered:
                    (folder / f"profiler_info_{rank}.json").write_text("{}")
        return review_arms(tmp_path / "before", tmp_path / "after", **options)

    return review


def headline(result):
    return str(result).splitlines()[0]


def codes(result):
    return [finding.code for finding in result.findings]


def exp_takes(us, step=FUSED):
    return [k.but(us=us) if k.op == "Exp" else k for k in step]


@either_way
@pytest.mark.parametrize("factor", [1.2, 2])
def test_a_rank_that_was_slow_before_costs_the_others_nothing(ranks, numbered, factor):
    result = ranks([*[UNFUSED] * 3, slower(UNFUSED, factor)], [FUSED] * 4, numbered)
    assert (only(result).verdict, codes(result), result.drift) == ("confirmed", [], 1)


@pytest.mark.parametrize(("numbered", "verdict"), [(True, "step-loss"), (False, "needs-evidence")])
@pytest.mark.parametrize(("factor", "after_us"), [(1.06, "224.7"), (1.2, "254.4"), (2, "424.0")])
def test_a_rank_that_slowed_as_a_whole_is_named_with_its_own_times(
    ranks, numbered, verdict, factor, after_us
):
    result = ranks([UNFUSED] * 4, [*[FUSED] * 3, slower(FUSED, factor)], numbered)
    assert only(result).verdict == verdict
    assert f"rose from 220.0 to {after_us} us on {'rank 3' if numbered else 'run3'}" in headline(result)


@pytest.mark.parametrize(("factor", "holds"), [(1.015, True), (1.03, False)])
def test_a_rank_may_not_lose_the_gain(ranks, factor, holds):
    """The untouched 200 us grow by 3, which runs do, or by 6, which leaves 218.4 of 220."""
    after = [*[FUSED] * 7, slower([add_norm(12 if holds else 13), *CONTROLS], factor)]
    assert ranks([UNFUSED] * 8, after).holds == holds


@pytest.mark.parametrize(("change", "holds"), [(slower, False), (at_a_slower_clock, True)])
def test_ranks_that_are_all_slower(ranks, change, holds):
    result = ranks([UNFUSED] * 4, [change(FUSED, 1.2)] * 4)
    assert (result.holds, result.drift) == (holds, pytest.approx(1.2))


def test_the_rank_that_rose_most_is_named(ranks):
    reason = only(ranks([UNFUSED] * 4, [exp_takes(us) for us in (55, 40, 70, 55)])).reason
    assert reason.endswith("rose from 220.0 to 242.0 us on rank 2; what grew: Exp (40.0 to 70.0 us a step)")


@pytest.mark.parametrize("controls", [5, 4], ids=["drift known", "drift unknown"])
@pytest.mark.parametrize("seed", range(3))
def test_runs_that_differ_by_a_hundredth_are_no_loss(ranks, controls, seed):
    rng = random.Random(seed)
    before, after = (
        [slower([*site, *CONTROLS[:controls]], rng.uniform(0.99, 1.01)) for _ in range(16)]
        for site in ([ADD, NORM], [add_norm(18.6)])
    )
    result = ranks(before, after)
    assert (only(result).verdict, codes(result)) == ("confirmed", [])


@pytest.mark.parametrize("names", [{}, {"replaced": "Add+RmsNorm", "fused": "AddRmsNorm"}])
def test_the_rank_that_is_still_unfused_is_named(ranks, names):
    result = ranks([UNFUSED] * 4, [FUSED, FUSED, UNFUSED, FUSED], **names)
    assert {(r.verdict, ", on rank 2 (run2)" in r.reason) for r in result.reviews} == {("not-engaged", True)}
    assert "\nstep measured on: run2\n" in str(result)
    assert "  measured on: run0, run1, run3\n" in str(result)


def test_no_rank_is_singled_out_if_all_keep_an_unfused_site(ranks):
    result = ranks([UNFUSED * 2] * 2, [FUSED + UNFUSED] * 2)
    assert only(result).reason.startswith("6 unfused sites still run in the after arm;")


@pytest.mark.parametrize("controls", [5, 4])
def test_the_job_is_as_slow_as_its_slowest_rank(ranks, controls):
    arms = ([*site, *CONTROLS[:controls]] for site in ([ADD, NORM], [add_norm(12)]))
    result = ranks(*([*[step] * 3, slower(step, 1.1)] for step in arms))
    assert headline(result).startswith("the step gained: its period fell")
    assert result.report.step_us == pytest.approx((1.1 * (20 + 40 * controls), 1.1 * (12 + 40 * controls)))


@pytest.mark.parametrize(("exp_us", "holds"), [(60, True), (72, False)])
def test_ranks_may_trade_places(ranks, exp_us, holds):
    """The slowest took 240 us. Another now takes 232, or 244."""
    before = [exp_takes(us, UNFUSED) for us in (40, 40, 60, 60)]
    assert ranks(before, [exp_takes(us) for us in (exp_us, 60, 40, 40)]).holds == holds
