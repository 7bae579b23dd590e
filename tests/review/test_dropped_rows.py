"""Rows that the profiler dropped are no change in the code, and a real change still is."""

import pytest

from pytest_fusionscope.api import review

from made_up import ADD_RMS_NORM, HEADER, capture_rows, demo_steps, write_rows
from review_kernels import ADD, CONTROLS, NORM, add_norm, only
from support import made, vec

BASELINE, FUSED = demo_steps(1), demo_steps(2, add_norm=[ADD_RMS_NORM])


def less(steps, *places):
    """One place for each step, or None."""
    return [[k for at, k in enumerate(step) if at != lost] for step, lost in zip(steps, places, strict=True)]


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("lossy", [0, 1])
def test_a_capture_less_three_rows_is_the_same_code(lossy):
    arms = [made(BASELINE), made(BASELINE)]
    arms[lossy] = made(less(BASELINE, 18, 20, 36))
    result = review(*arms)
    assert (result.reviews, codes(result)) == ((), ["rows-lost"])
    assert result.findings[0].message.startswith("made-up: 3 kernels")


def test_a_fusion_less_three_rows_is_confirmed():
    assert FUSED[2][60].op == "AddRmsNorm"
    result = review(made(BASELINE), made(less(FUSED, 18, 32, 60)))
    found = only(result)
    assert (result.holds, found.work, found.sites, found.state) == (True, "equal", (12, 12), "验收态")
    assert (found.before_us, found.after_us) == pytest.approx((18 + 16, 21), rel=0.005)


@pytest.mark.parametrize("also_lost", [(None, None, None), (5, 40, 70)])
def test_a_kernel_that_every_step_lacks_is_a_change(also_lost):
    found = only(review(made(BASELINE), made(less(less(BASELINE, 18, 18, 18), *also_lost))))
    assert (found.title, found.verdict) == ("Cos -> removed", "unequal-work")


def with_holes(folder, steps, places, **options):
    """The kernel at each step's place runs, but its row is not written."""
    marked = [
        [k.but(name="lost") if at == place else k for at, k in enumerate(step)]
        for step, place in zip(steps, places, strict=True)
    ]
    rows = (row for row in capture_rows(marked, **options) if row[HEADER.index("Name")] != "lost")
    return write_rows(folder / "kernel_details.csv", rows).parent


@pytest.mark.parametrize(
    ("places", "step_ids"), [((18,), True), ((19,), True), ((19, 19, 19), True), ((18, 19, 36), False)]
)
def test_a_hole_confirms_nothing(tmp_path, places, step_ids):
    steps = BASELINE[: len(places)]
    result = review(made(steps, step_ids=step_ids), with_holes(tmp_path, steps, places, step_ids=step_ids))
    assert {(each.verdict, "lost their rows" in each.reason) for each in result.reviews} == {
        ("needs-evidence", True)
    }
    assert not str(result).startswith("the step gained")


def test_rows_that_two_steps_lose_in_turn_are_no_change(tmp_path):
    result = review(made(BASELINE[:2]), with_holes(tmp_path, BASELINE[:2], (18, 20)))
    assert (result.reviews, codes(result)) == ((), ["steps-differ"])


def test_a_filled_in_time_is_no_repeat():
    rest = [*CONTROLS, *(vec("Neg", 5, str(size), str(size)) for size in range(20, 40))]
    after = made(less([[*rest, add_norm(12), *CONTROLS]] * 3, None, 25, None))
    found = only(review(made([[*rest, ADD, NORM, *CONTROLS]] * 3), after))
    assert (found.after_us, found.state) == (12, "[探索]")


def test_steps_too_damaged_to_fill_are_warned_of_and_confirm_nothing():
    """Each step lacks a Sin. Two lack the same one, so no majority shows where it belongs."""
    result = review(
        made(BASELINE), made(less(less(less(BASELINE, 94, None, None), 71, 20, 20), 12, None, None))
    )
    assert (codes(result), "confirmed" in {each.verdict for each in result.reviews}) == (
        ["incomplete-steps"],
        False,
    )


LAYERS = [vec("Exp", 10, str(size), str(size)) for size in range(50, 80)]


def at_size(step, size):
    return [k.but(inputs=f"{size},{k.inputs}", outputs=f"{size},{k.outputs}") for k in step]


@pytest.mark.parametrize(("size", "code"), [(512, "steps-differ"), (1, "rows-lost")])
def test_a_short_step_at_its_own_shapes_is_kept(size, code):
    def steps(site):
        whole = [*site, *LAYERS, vec("Tanh")]
        return made([at_size(whole[:-1], size), *[at_size(whole, 1)] * 4])

    result = review(steps([vec("Neg"), vec("Abs")]), steps([vec("NegAbs", 12)]))
    assert (result.report.repeats, set(codes(result))) == ((5, 5), {code})


@pytest.mark.parametrize(
    ("last", "layers", "code"),
    [
        ("ApplyAdamW", 1, "steps-differ"),
        ("ApplyAdamW", 4, "steps-differ"),
        ("Sin", 1, "incomplete-steps"),  # too large a share of the rows to fill in
        ("Sin", 4, "rows-lost"),
    ],
)
def test_a_step_without_the_optimiser_has_lost_no_rows(last, layers, code):
    before, after = (
        [vec("Sin", 1), *CONTROLS, *site, *LAYERS * layers] for site in ([ADD, NORM], [add_norm(12)])
    )
    ending = [vec(last, 1)] * 3
    result = review(made([before, before + ending, before]), made([after + ending, after, after + ending]))
    assert code in codes(result)
    assert not {"incomplete-steps", "rows-lost"} & {*codes(result)} - {code}


@pytest.mark.parametrize(("us", "is_filled"), [(10, True), (40, False)])
def test_a_long_kernel_that_left_no_gap_is_not_filled_in(us, is_filled):
    """Of a step of 300 us, 5% is 15 us."""
    whole = [*LAYERS[:15], vec("TransData", us), *LAYERS[15:]]
    result = review(made([whole, LAYERS, whole]), made([whole] * 3))
    assert ("rows-lost" in codes(result), result.report.repeats) == (is_filled, (3, 3))
