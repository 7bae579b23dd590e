"""Benefit models against hand arithmetic. `vec` is 10 us: launch 2, vec 2, load 4, store 2."""

import pytest

from pytest_fusionscope.benefit.classes import classify
from pytest_fusionscope.capture.kernels import Pipes

from made_up import cube
from support import X, analysis_of, made, plan, refused, unit, vec

PAIR = [vec("Relu"), vec("Neg")]
FILLER = cube("FlashAttentionScore", 80, "9", "9")


def test_a_pair():
    found = unit(plan([*PAIR, FILLER]), "Relu+Neg")
    # L0: a store and a load. L0+: 20 less Relu's 10 - 2, which is above launch 2 + busiest pipe 4.
    assert found.saved_us == {"L0": (3, 6), "L0+": (6, 12)}
    assert found.benefit_pct == (6, 12)
    # Three steps of 100 us, each with a gap of 1 us before each of its three kernels.
    assert found.step_pct[1] == pytest.approx(100 * 12 / 103)
    assert (found.idle_gap_us, found.memory_bound) == (1, 2)


def test_the_vector_floor():
    busy = [vec(op, vec=0.75) for op in ("Relu", "Neg", "Abs")]
    assert unit(plan(busy), "Relu+Neg+Abs").saved_us["L0+"][1] == 30 - (2 + 3 * 6)


def test_a_load_is_internal_in_proportion_to_its_bytes():
    assert (
        unit(plan([vec("Relu"), vec("Mul", inputs=f"{X};192,256")]), "Relu+Mul").saved_us["L0"][1]
        == 2 + 4 / 4
    )


def test_an_add_that_feeds_a_norm_keeps_its_store():
    found = unit(plan([vec("Add", inputs=f"{X};{X}"), vec("RmsNorm")]), "Add+RmsNorm")
    assert found.saved_us == {"L0": (2, 4), "L0+": (5, 10)}


def test_a_result_that_something_outside_reads_keeps_its_store():
    kernels = [vec("Relu"), vec("ReduceSum", outputs="64"), vec("TopKV2", outputs="8")]
    assert unit(plan(kernels), "Relu+ReduceSum").saved_us["L0"][1] == 4


@pytest.mark.parametrize(("store", "ceiling"), [(0, 10), (0.02, 10 + 1), (0.1, 10 * 1.15)])
def test_a_cube_keeps_its_duration_but_for_a_little_of_its_store(store, ceiling):
    kernels = [cube("MatMul", 50, "64,8;8,256", X, store=store), vec("Relu")]
    assert unit(plan(kernels), "MatMul+Relu").saved_us["L0+"] == pytest.approx((ceiling / 2, ceiling))


@pytest.mark.parametrize(
    ("vec_us", "mac", "load", "store", "name"),
    [
        (4, 0, 4.9, 1, "overhead-bound"),
        (8, 0, 1, 1, "vector-saturated"),
        (5, 0, 6, 1, "mte-saturated"),
        (0, 0, 6, 1, "mte-saturated"),
        (3, 0, 2, 9, "mte-saturated"),
        (1, 8, 7, 1, "cube-bound"),
        (8, 0, 3, 1, "vector-bound"),
    ],
)
def test_classes(vec_us, mac, load, store, name):
    assert classify(Pipes(10, vec_us, mac, load, store)) == name


def test_a_saturated_vector_unit_is_refused():
    chain = [vec(op, vec=0.9, load=0.05) for op in ("Relu", "Neg", "Abs")]
    assert refused(plan(chain)) == {("vector-saturated", "Relu+Neg+Abs")}


def test_impossible_counters_give_no_price():
    found = unit(plan([vec("Relu", vec=9), vec("Neg"), FILLER]), "Relu+Neg")
    assert (found.code, found.benefit_pct, found.saved_us) == ("no-counters", None, {})


@pytest.mark.parametrize(("filler_us", "code"), [(2370, None), (2390, "below-share")])
def test_the_share_threshold(filler_us, code):
    assert unit(plan([*PAIR, FILLER.but(us=filler_us)]), "Relu+Neg").code == code  # 12 us is 0.5% of 2400


@pytest.mark.parametrize(("swing", "code"), [(5, None), (6, "indistinguishable")])
def test_the_noise_floor(swing, code):
    # 1.5 x 1.4826 x the median deviation: 11.1 us and 13.3 us, against a ceiling of 12.
    steps = [[*PAIR, FILLER.but(us=80 + offset)] for offset in (-swing, 0, swing)]
    assert unit(analysis_of(made(steps)), "Relu+Neg").code == code


def test_noise_is_unknown_under_three_repeats():
    assert analysis_of(made([PAIR] * 2)).blocks[0].noise_us is None


# X in fp16 is 32,768 bytes, so a kernel that reads and writes it takes 4 us at this bandwidth.
PEAKS = {"peak_bw_gbps": 16.384, "peak_tflops": 1.0, "model": "L1"}


@pytest.mark.parametrize(
    ("second", "ceiling_us", "unanchored_pct"),
    [
        (vec("Neg"), 6 + 6 - 2, 0),
        (vec("Neg", 4.3, launch_us=2), 6 - 2, 0),  # within 10% of theory
        (vec("Neg", 2.5, launch_us=2), 6 - 2, 20),  # faster than theory
    ],
)
def test_l1(second, ceiling_us, unanchored_pct):
    found = unit(plan([vec("Relu"), second], **PEAKS), "Relu+Neg")
    assert (found.saved_us["L1"][1], found.unanchored_pct, found.bandwidth_floor_us) == pytest.approx(
        (ceiling_us, unanchored_pct, 4)
    )


def test_l1_says_how_much_is_the_cubes_own():
    # The product reads 1,024 + 4,096 bytes and writes 32,768, which takes 2.3125 us.
    found = unit(plan([cube("MatMul", 50, "64,8;8,256", X), vec("Relu")], **PEAKS), "MatMul+Relu")
    assert (found.cube_slack_us, found.saved_us["L1"][1]) == pytest.approx((50 - 2.3125, 50 - 2.3125 + 6))


def test_l1_never_reads_unanchored_as_no_benefit():
    found = unit(plan([vec("Relu", 4.2), vec("Neg", 3)], **PEAKS), "Relu+Neg")
    assert (found.code, found.benefit_pct) == ("unanchored", None)


def test_a_unit_at_its_bandwidth_floor_is_unreachable():
    assert ("at-bandwidth-floor", "Relu+Neg") in refused(
        plan([vec("Relu", 2.1), vec("Neg", 2.1)], **PEAKS | {"model": "L0+"})
    )
