"""Made-up kernels take 10 us, and are 1 us apart unless a test says otherwise."""

import pytest
from pytest import approx

from pytest_fusionscope.api import analyze

from made_up import HEADER, capture_rows, collective, cube, write_rows
from support import analysis_of, made, vec

PRODUCT = cube("MatMulV3", 100, "64,64;64,64", "64,64")


def step_of(steps):
    return analysis_of(made(steps)).step


def with_gaps(folder, steps, gaps_us, model_id=None):
    """`gaps_us` adds idle time before the rows that it names."""
    rows, start = [list(row) for row in capture_rows(steps)], HEADER.index("Start Time(us)")
    for index, row in enumerate(rows):
        row[start] = f"{float(row[start]) + sum(us for at, us in gaps_us.items() if at <= index):.3f}"
    extra = [] if model_id is None else [model_id]
    header = [*HEADER, *["Model ID"] * len(extra)]
    write_rows(folder / "kernel_details.csv", [row + extra for row in rows], header)
    return analyze(folder).captures[0].step


def layers(*collectives_us):
    return [*(kernel for us in collectives_us for kernel in (PRODUCT, collective(us))), PRODUCT]


@pytest.mark.parametrize(("slow_us", "waits_us"), [(410, 410), (390, 0)])
def test_a_collective_waits_from_ten_times_its_like(slow_us, waits_us):
    step = step_of([layers(40, 40, slow_us, 40)])
    assert step.peer_wait_us == approx(waits_us)
    assert [(each.kind, each.rows) for each in step.stalls] == ([("wait", (5,))] if waits_us else [])


def test_a_transfer_that_ends_every_step_is_unlike_those_of_the_layers():
    assert not step_of([[*layers(40, 40, 40, 40), collective(15_000)]] * 3).stalls


def test_a_collective_that_states_a_larger_size_is_no_wait():
    large = collective(15_000, inputs="536870912")
    assert not step_of([[*layers(40, 40, 40, 40), large, PRODUCT]] * 3).stalls


@pytest.mark.parametrize(("later_us", "waits_us"), [(5000, 4 * 2 * 5000 / 5), (390, 0)])
def test_one_quick_step_shows_that_the_others_wait(later_us, waits_us):
    step = step_of([layers(40, 40), *[layers(later_us, later_us)] * 4])
    assert step.peer_wait_us == approx(waits_us)


@pytest.mark.parametrize("op", ["MoeDistributeDispatch", "MatmulAllReduce"])
@pytest.mark.parametrize(("tokens", "waits_us"), [(16, 5000), (8192, 0)])
def test_a_kernel_that_communicates_waits_only_beyond_what_its_size_needs(op, tokens, waits_us):
    # 16 rows of 7,168 halves are 0.23 MB, and 8,192 are 117 MB: 0.23 and 117 ms at 1 GB/s.
    step = step_of([[PRODUCT, vec(op, 5000, f"{tokens},7168", f"{tokens},7168", vec=0.01, load=0.01)]] * 3)
    assert step.peer_wait_us == approx(waits_us)


def test_a_prefill_does_not_stand_out_among_decodes():
    def sent(tokens, us):
        return [PRODUCT, vec("MatmulAllReduce", us, f"{tokens},7168", f"{tokens},7168")]

    assert step_of([sent(4096, 900), *[sent(1, 30)] * 4]).peer_wait_us == 0


def test_a_pause_is_not_pooled_with_the_slow_launches_at_its_place(tmp_path):
    gaps_us = {1: 899, 3: 899, 5: 19_999, 7: 899}
    stalls = with_gaps(tmp_path, [[PRODUCT, vec("Relu")] * 8], gaps_us).stalls
    assert [(each.time_us, each.rows) for each in stalls] == [(20_000, (5,)), (2700, (1, 3, 7))]


def test_the_row_of_a_much_longer_gap_is_named(tmp_path):
    [stall] = with_gaps(tmp_path, [[PRODUCT, vec("Relu")] * 2], {1: 1999, 3: 99_999}).stalls
    assert stall.what.endswith("for up to 100 ms before row 3")


def test_one_slow_launch_brings_no_advice_on_tiling():
    slow = PRODUCT.but(us=200_000, launch_us=199_900)
    [top] = analysis_of(made([[slow, PRODUCT, PRODUCT], *[[PRODUCT] * 3] * 3])).top_kernels
    assert top.no_pipe_busy is False


def test_a_large_transfer_after_another_kernel_is_no_wait():
    assert not step_of(
        [[*layers(40, 40, 40, 40), vec("Mul", 10, "9,9", "9,9"), collective(90_000)]] * 3
    ).stalls


def test_buckets_of_unknown_size_in_a_row_are_no_wait():
    assert not step_of([[PRODUCT, *map(collective, (40, 40, 40, 40, 9000))]] * 3).stalls


def test_without_shapes_two_collectives_are_not_known_to_be_alike():
    shapeless = vec("Div", 10, None, None)
    assert not step_of([[k for us in (40, 40, 40, 40, 9000) for k in (shapeless, collective(us))]]).stalls


@pytest.mark.parametrize(
    ("kernels", "waits_us"),
    [
        ([collective(9000), PRODUCT, collective(40)], 9000),
        ([collective(3000), PRODUCT, collective(40)], 0),
        ([collective(9000), PRODUCT], 0),
        ([PRODUCT, collective(9000), vec("Relu"), collective(40)], 0),
    ],
    ids=["opens", "under a hundred times", "nothing to compare with", "sends a result"],
)
def test_a_collective_that_opens_the_step_waits(kernels, waits_us):
    assert step_of([kernels]).peer_wait_us == approx(waits_us)


def test_a_wait_under_compute_stalls_nothing():
    hidden = [vec("Relu", 2000), collective(900, alongside=True)]
    assert not step_of([hidden + [vec("Relu", 2000), collective(40, alongside=True)] * 4]).stalls


def test_the_longest_collective_is_named_with_its_exposed_time():
    longest = step_of(
        [[PRODUCT, collective(300, alongside=True), vec("Relu"), collective(50)]]
    ).longest_collective
    assert (longest.row, longest.exposed_us) == (1, approx(200, abs=12))


@pytest.mark.parametrize(("gap_us", "listed"), [(50, True), (48, False)])
def test_a_gap_that_recurs_at_one_place_is_one_stall(tmp_path, gap_us, listed):
    step = with_gaps(
        tmp_path, [[PRODUCT, vec("Relu"), vec("Neg")] * 2] * 2, dict.fromkeys((1, 4, 7, 10), gap_us)
    )
    found = [(each.kind, each.time_us, each.rows) for each in step.stalls]
    assert found == ([("idle", 102, (1, 4, 7, 10))] if listed else [])


def test_even_launch_gaps_are_no_stall():
    assert not analysis_of(made([[PRODUCT, vec("Relu")]] * 3, gap_us=300)).step.stalls


def test_a_pause_between_steps_counts_for_every_step(tmp_path):
    step = with_gaps(tmp_path, [[PRODUCT, vec("Relu"), vec("Neg")]] * 3, {3: 4999, 6: 4999})
    [stall] = step.stalls
    assert (stall.time_us, stall.rows, step.idle_us) == (5000, (3, 6), approx(5002))
    assert "between steps" in stall.what


def test_a_gap_in_one_step_of_five_is_called_rare(tmp_path):
    [stall] = with_gaps(tmp_path, [[PRODUCT, vec("Relu")]] * 5, {3: 4999}).stalls
    assert stall.time_us == 1000
    assert "1 of the 5 steps" in stall.advice


@pytest.mark.parametrize(("products", "suspected"), [(2, True), (3, False)])
def test_a_step_with_no_layers_may_hide_a_graph(tmp_path, products, suspected):
    kernels = [vec("GatherV2"), *[PRODUCT] * products]
    [stall] = with_gaps(tmp_path, [kernels] * 2, {1: 9000, 1 + len(kernels): 9000}).stalls
    assert ("may have gone unseen" in stall.advice) == suspected


@pytest.mark.parametrize(
    ("model_id", "in_graph"),
    [("47", True), ("0", True), ("4294967295", False), ("4.29E+09", False), ("N/A", False), (None, False)],
)
def test_only_an_eager_step_is_told_to_use_a_graph(tmp_path, model_id, in_graph):
    step = with_gaps(tmp_path, [[PRODUCT, vec("Relu"), vec("Neg")]], {1: 600}, model_id)
    assert step.in_graph == in_graph
    assert ("run it as a graph" in step.stalls[0].advice) != in_graph


def test_a_gap_outside_a_graph_is_not_told_to_use_one(tmp_path):
    rows = [[*row, "47"] for row in capture_rows([[PRODUCT, vec("Relu"), vec("Neg")]])]
    rows[1][-1] = "4294967295"
    start = HEADER.index("Start Time(us)")
    for row in rows[1:]:
        row[start] = f"{float(row[start]) + 600:.3f}"
    write_rows(tmp_path / "kernel_details.csv", rows, [*HEADER, "Model ID"])
    [stall] = analyze(tmp_path).captures[0].step.stalls
    assert ("outside the graph" in stall.advice, "run it as a graph" in stall.advice) == (True, False)


@pytest.mark.parametrize(("core", "found"), [("AI_CPU", [("cpu-fallback", 80, (1, 3))]), (None, [])])
def test_a_kernel_on_the_ai_cpu_is_a_fallback(core, found):
    step = step_of([[PRODUCT, vec("Cast", 80, core=core)]] * 2)
    assert [(each.kind, each.time_us, each.rows) for each in step.stalls] == found


@pytest.mark.parametrize(
    ("folder", "kind", "first_row", "launches", "time_us"),
    [
        ("cases/stalls/one-stalled-all-reduce", "wait", 54, 3, 900_000),
        ("cases/stalls/every-dispatch-waits", "wait", 2, 12, 4 * 15_000),
        ("cases/stalls/graph-kernels-unrecorded", "idle", 1, 6, 22_000),
        ("captures/excerpt-qwen3-moe-decode-graph", "idle", 6, 1, 650),
        ("captures/gpt-train-2023", "wait", 1, 1, 309_000),
        ("captures/gpt-train-2023", "cpu-fallback", 29, 7, None),
    ],
)
def test_the_stalls_of_outside_captures(outside_data, folder, kind, first_row, launches, time_us):
    stall = next(each for each in analyze(outside_data(folder)).captures[0].step.stalls if each.kind == kind)
    assert (stall.rows[0], len(stall.rows)) == (first_row, launches)
    assert time_us is None or stall.time_us == approx(time_us, rel=0.01)
