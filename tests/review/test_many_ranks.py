"""Drift, noise and blame among many made-up ranks. A step is 220 us before and 212 after."""

import random

import pytest

from pytest_fusionscope.api import review as review_arms

from made_up import collective, write_capture
from review_kernels import ADD, CONTROLS, NORM, add_norm, only, slower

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
    assert (only(result).verdict, codes(result), result.drift) == ("confirmed", ["rank-drift"], 1)
    assert result.report.step_us == pytest.approx((220 * (3 + factor) / 4, 212 * (3 + factor) / 4))
    assert "own drift divided out" in headline(result)


@either_way
@pytest.mark.parametrize(("factor", "after_us"), [(1.2, "254.4"), (2, "424.0")])
def test_a_rank_that_slowed_as_a_whole_is_named_with_its_own_times(ranks, numbered, factor, after_us):
    result = ranks([UNFUSED] * 4, [*[FUSED] * 3, slower(FUSED, factor)], numbered)
    said = f"rose from 220.0 to {after_us} us on {'rank 3' if numbered else 'run3'}"
    assert (only(result).verdict, said in only(result).reason) == ("needs-evidence", True)
    assert headline(result).startswith(f"the step may have got slower: the step's compute {said}")
    assert "idle" not in str(result).replace("left idle", "")


@pytest.mark.parametrize(
    ("factor", "found", "holds"),
    [(1.015, [], True), (1.03, ["rank-drift"], True), (1.045, ["rank-drift"], False)],
)
def test_a_small_drift_shows_among_steady_ranks(ranks, factor, found, holds):
    """212 x 1.03 is still under 220, and 212 x 1.045 is not."""
    result = ranks([UNFUSED] * 8, [*[FUSED] * 7, slower(FUSED, factor)])
    assert (codes(result), result.holds) == (found, holds)


def test_ranks_that_all_drifted_alike_are_not_apart(ranks):
    result = ranks([UNFUSED] * 4, [slower(FUSED, 1.2)] * 4)
    assert (result.holds, codes(result), result.drift) == (True, [], pytest.approx(1.2))


def test_drift_is_no_idle_time_and_a_divided_figure_says_so(ranks):
    after = [slower(step, 1.2) for step in [*[FUSED] * 3, exp_takes(70)]]
    assert only(ranks([UNFUSED] * 4, after)).reason.endswith(
        "rose from 220.0 to 242.0 us on rank 3 (with its drift of +20.0% divided out); "
        "what grew: Exp (40.0 to 70.0 us a step)"
    )


@pytest.mark.parametrize(("wait_us", "holds"), [(7.6, True), (20, False)])
def test_a_wait_for_a_peers_slower_clock(ranks, wait_us, holds):
    """Rank 1 goes from 220 to 218 x 1.04 = 226.7 us, and rank 0 waits for it."""
    fused = [add_norm(18), *CONTROLS]
    after = [[*fused, collective(2 + wait_us)], [*slower(fused, 1.04), collective(2)]]
    assert ranks([[*UNFUSED, collective(2)]] * 2, after).holds == holds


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


@pytest.mark.parametrize(
    ("others", "exp_us", "holds"),
    [
        # The others agree, so the noise is 0.5% of 220 us, times 1.25 for eight ranks: 1.37 us.
        ([40] * 7, 49.3, True),
        ([40] * 7, 49.5, False),
        # They scatter, so it is 2% times 1.25: 5.5 us.
        ([34, 46, 34, 46, 34, 46, 40], 53.3, True),
        ([34, 46, 34, 46, 34, 46, 40], 53.7, False),
        ([40, 40, 40, 40, 70, 70, 70], 70, False),
    ],
)
def test_how_far_one_rank_may_rise(ranks, others, exp_us, holds):
    result = ranks([UNFUSED] * 8, [exp_takes(us) for us in (*others, exp_us)])
    assert result.holds == holds


@pytest.mark.parametrize("names", [{}, {"replaced": "Add+RmsNorm", "fused": "AddRmsNorm"}])
def test_the_rank_that_is_still_unfused_is_named(ranks, names):
    result = ranks([UNFUSED] * 4, [FUSED, FUSED, UNFUSED, FUSED], **names)
    assert {(r.verdict, ", on rank 2 (run2)" in r.reason) for r in result.reviews} == {("not-engaged", True)}
    assert "\nstep measured on: run2\n" in str(result)
    assert "  measured on: run0, run1, run3\n" in str(result)


def test_no_rank_is_singled_out_if_all_keep_an_unfused_site(ranks):
    result = ranks([UNFUSED * 2] * 2, [FUSED + UNFUSED] * 2)
    assert only(result).reason.startswith("6 unfused sites still run in the after arm;")


@pytest.mark.parametrize(("numbered", "controls"), [(True, 5), (True, 4), (False, 5)])
def test_a_rank_that_is_slow_in_both_arms_is_no_noise(ranks, numbered, controls):
    arms = ([*site, *CONTROLS[:controls]] for site in ([ADD, NORM], [add_norm(12)]))
    result = ranks(*([*[step] * 3, slower(step, 1.1)] for step in arms), numbered)
    assert headline(result).startswith("the step gained: its period fell")
    assert result.report.step_noise_us == pytest.approx(0.005 * (20 + 40 * controls) * 1.025)
    assert "load varies" not in str(result)


def test_ranks_that_trade_places_are_noise(ranks):
    before = [exp_takes(us, UNFUSED) for us in (40, 40, 60, 60)]
    assert ranks(before, [exp_takes(us) for us in (60, 60, 40, 40)]).outcome == "indistinguishable"


def test_a_load_that_is_steady_in_each_capture(ranks):
    before, after = (
        [slower([*site, CONTROLS[0]], load) for load in loads]
        for site, loads in (([ADD, NORM], (0.8, 1.2)), ([add_norm(12)], (1.2, 0.8)))
    )
    assert "the load varies from capture to capture, as Exp shows" in str(ranks(before, after))
