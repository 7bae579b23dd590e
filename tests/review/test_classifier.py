"""Reviews and guards on seeded changes to a made-up step. benchmarks/mutations.py takes real ones."""

import random

import mutating
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fusionscope.api import review

from made_up import collective, demo_steps, write_capture
from review_kernels import ADD, CONTROLS, NORM, add_norm, at_a_slower_clock
from support import guard_says, made, vec


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    [kernels] = demo_steps(0, layers=4, steps=1)
    folder = write_capture(
        tmp_path_factory.mktemp("step"),
        [[*kernels[:-1], collective(300), vec("Neg"), vec("Abs"), kernels[-1]]],
    )
    return mutating.first_step(folder / "kernel_details.csv")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("change", [*mutating.COSTS_TIME, *mutating.CHANGES_WORK, *mutating.HARMLESS])
def test_only_a_harmless_change_passes(tmp_path, step, change, seed):
    before, after, changed = mutating.write_arms(tmp_path, step, change, seed)
    passes = review(before, after).holds, not guard_says(before / changed, after / changed)
    assert passes == (change in mutating.HARMLESS,) * 2


SITES = {
    "the same": [ADD, NORM],
    "fused": [add_norm(12)],
    "fused and slower": [add_norm(30)],
    "fused without its weight": [add_norm(12).but(inputs=ADD.inputs)],
    "no norm": [ADD],
    "one more": [ADD, NORM, vec("Tan", 5, "3", "3")],
}


@settings(max_examples=40)
@given(
    site=st.sampled_from(sorted(SITES)),
    exp_us=st.sampled_from([40, 41, 46, 70]),
    gap_us=st.sampled_from([1, 1, 4]),
    clock=st.sampled_from([1, 1, 1.1]),
    steps=st.integers(1, 6),
    spread=st.sampled_from([0, 0.01, 0.1]),
    seed=st.integers(0, 99),
)
def test_a_review_and_a_guard_agree(site, exp_us, gap_us, clock, steps, spread, seed):
    rng = random.Random(seed)

    def jittered(kernels):
        return [
            [k.but(us=round(k.us * rng.uniform(1 - spread, 1 + spread), 3)) for k in kernels]
            for _ in range(steps)
        ]

    changed = at_a_slower_clock([CONTROLS[0].but(us=exp_us), *CONTROLS[1:], *SITES[site], vec("Cos")], clock)
    before, after = made(jittered([*CONTROLS, ADD, NORM, vec("Cos")])), made(jittered(changed), gap_us=gap_us)
    found = review(before, after).report
    # A review also fails where it finds no change, or cannot tell whether a change gained.
    is_harmed = (
        found.slower
        or found.in_doubt
        or found.outcome == "unknown"
        or any(r.outcome == "loss" for r in found.reviews)
    )
    assert bool(guard_says(before, after)) == bool(is_harmed)
    assert not (found.holds and guard_says(before, after, time=False))
