"""Each threshold decides a made-up case, and decides it the other way when it is doubled."""

import pytest

from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.base import verdicts
from pytest_fusionscope.review import judging, thresholds

from made_up import collective, cube
from review_kernels import (
    ADD,
    CONTROLS,
    GELU,
    MATMUL,
    MORE_CONTROLS,
    NORM,
    add_norm,
    fused_matmul,
    only,
    slower,
)
from support import compare, guard_says, made, review, vec

UNFUSED, FUSED = [ADD, NORM, *CONTROLS], [add_norm(12), *CONTROLS]
DOWN = cube("GroupedMatmul", 60, "9,9;9,9", "9,9")


def others(count):
    return [vec("Neg", 1, str(size), str(size)) for size in range(300, 300 + count)]


def an_operator_that_is_7_percent_slower_fails():
    """That is 2.8 us of 200, which whole runs may move by."""
    return bool(guard_says(made([CONTROLS] * 3), made([[CONTROLS[0].but(us=42.8), *CONTROLS[1:]]] * 3)))


def a_period_that_is_7_percent_longer_fails_under_any_noise():
    return not review([*UNFUSED, collective(1000)], [*FUSED, collective(1100)], steps=1).holds


def a_step_eight_deviations_off_sets_no_noise():
    before = made([[ADD.but(us=us), NORM] for us in (9, 10, 11, 10, 17)])
    return only(compare(before, made([[add_norm(12)]] * 5))).noise_us < 2


def a_flat_swap_stays_open_under_a_noise_of_15_percent():
    before = made([[GELU.but(us=us)] for us in (18, 20, 22)])
    return only(compare(before, made([[GELU.but(op="my_kernel")]] * 3))).verdict == "needs-evidence"


def witnessed(loads, seen):
    before, after = (
        made([[*slower(site, load), DOWN.but(us=60 * own)] for load, own in zip(loads, seen, strict=True)])
        for site in ([MATMUL, GELU], [fused_matmul(100, 80)])
    )
    return any("the load varies" in note for note in only(compare(before, after)).notes)


def four_steps_show_a_witness():
    return witnessed(*[(0.7, 1.3, 0.9, 1.1)] * 2)


def a_kernel_that_explains_half_the_spread_is_no_witness():
    loads = (0.7, 1.3, 0.9, 1.1, 0.8, 1.2)
    return not witnessed(loads, [load**0.5 for load in loads])


def five_kinds_show_a_drift():
    return review(CONTROLS, slower(CONTROLS)).drift is not None


def a_third_that_stays_behind_is_no_drift():
    return review([*CONTROLS, *MORE_CONTROLS[:2]], [*slower(CONTROLS), *MORE_CONTROLS[:2]]).drift is None


def a_drift_of_a_third_voids_the_comparison():
    return review(UNFUSED, slower(FUSED, 4 / 3)).outcome == "unknown"


def at_length(length, is_fused):
    shape = f"{length},256"
    site = [vec("Add", 10, f"{shape};{shape}", shape), vec("RmsNorm", 10, f"{shape};256", shape)]
    return [
        *([add_norm(12, shape)] if is_fused else site),
        cube("MatMul", 50, f"{shape};256,64", f"{length},64"),
    ]


def of_lengths(old, new):
    return compare(made([at_length(n, False) for n in old]), made([at_length(n, True) for n in new]))


def three_steps_in_twenty_get_their_own_review():
    lengths = [*[100] * 3, *range(200, 217)]
    return len(of_lengths(lengths, lengths).reviews) == 2


def twelve_loads_in_common_are_enough():
    return of_lengths(range(100, 140), range(128, 168)).holds


def seven_hundred_launches_are_autotuning():
    comparison = review(UNFUSED, [*[add_norm(3, vec=0.5)] * 700, *CONTROLS], steps=1)
    return [finding.code for finding in comparison.findings] == ["not-steady-state"]


def a_kernel_a_hundred_places_off_is_no_member():
    return len(review([ADD, *others(100), NORM], [*others(100), add_norm(12)]).reviews) == 2


def sites_of_seven_hundred_cuts_stay_one():
    """They are 38 kernels before and 19 after."""
    before = [vec(op, 10, str(size), str(size)) for size in range(300, 319) for op in ("Neg", "Abs")]
    after = [vec(f"kernel_{size}", 12, str(size), str(size)) for size in range(300, 319)]
    return len(review(before, after).reviews) == 1


def a_site_that_sticks_out_by_a_third_is_not_hidden():
    def beside(kernel):
        return [cube("MatMul", 14, "8,8;8,8", "8,8"), kernel.but(stream=2, alongside=True), *CONTROLS]

    return only(review(beside(GELU), beside(GELU.but(op="my_kernel", us=20)))).verdict != "hidden"


def a_record_of_thirty_steps_keeps_twenty():
    return len(Guard(Workspace({}), made([FUSED] * 30)).record().kinds_of_step[0].idle_us) == 20


def a_new_input_of_3_percent_is_noted():
    return only(review([vec("Neg"), GELU], [vec("my_kernel", 10, "64,256;500")])).work == "unverified"


CASES = {
    "PART_MOVES": an_operator_that_is_7_percent_slower_fails,
    "PERIOD_THAT_MATTERS": a_period_that_is_7_percent_longer_fails_under_any_noise,
    "HICCUP_DEVIATIONS": a_step_eight_deviations_off_sets_no_noise,
    "WORTH_SEEING": a_flat_swap_stays_open_under_a_noise_of_15_percent,
    "WITNESS_STEPS": four_steps_show_a_witness,
    "WITNESS_LEAVES": a_kernel_that_explains_half_the_spread_is_no_witness,
    "DRIFT_KINDS": five_kinds_show_a_drift,
    "DRIFT_DISSENT": a_third_that_stays_behind_is_no_drift,
    "MOST_DRIFT": a_drift_of_a_third_voids_the_comparison,
    "COMMON_SHARE": three_steps_in_twenty_get_their_own_review,
    "ENOUGH_LOADS": twelve_loads_in_common_are_enough,
    "BURST_LAUNCHES": seven_hundred_launches_are_autotuning,
    "SITE_REACH": a_kernel_a_hundred_places_off_is_no_member,
    "MOST_CUTS": sites_of_seven_hundred_cuts_stay_one,
    "HIDDEN_EXPOSURE": a_site_that_sticks_out_by_a_third_is_not_hidden,
    "RECORDED_STEPS": a_record_of_thirty_steps_keeps_twenty,
    "SAME_AMOUNT": a_new_input_of_3_percent_is_noted,
}


@pytest.mark.parametrize("name", [name for name in vars(thresholds) if name.isupper()])
def test_doubling_it_changes_the_answer(monkeypatch, name):
    assert CASES[name]()
    monkeypatch.setattr(thresholds, name, 2 * getattr(thresholds, name))
    assert not CASES[name]()


def test_a_busy_count_of_double_is_higher_under_any_noise(monkeypatch):
    before = made([[ADD.but(vec=vec), NORM.but(vec=vec)] for vec in (0.02, 0.25, 0.48)])
    after = made([[add_norm(30, vec=8 / 30)]] * 3)
    assert only(compare(before, after)).verdict == "kernel-defect"
    monkeypatch.setattr(judging, "SURELY_HIGHER", 2 * verdicts.SURELY_HIGHER)
    assert only(compare(before, after)).verdict == "epilogue-defect"
