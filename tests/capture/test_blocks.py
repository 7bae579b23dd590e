import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.capture.repeats import find_runs

from made_up import cube, layer
from support import X, analysis_of, chains, made, unit, vec


def shapes(analysis):
    return [(block.kernels, block.count) for block in analysis.blocks]


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=6).flatmap(
        lambda w: st.lists(st.sampled_from([w, [0], [1]]), max_size=14)
    )
)
def test_runs_agree_with_brute_force(pieces):
    tokens = [token for piece in pieces for token in piece]
    spans = {}
    for period in range(len(tokens) // 3, 0, -1):
        for start in range(len(tokens) - period):
            end = start + period
            while end < len(tokens) and tokens[end] == tokens[end - period]:
                end += 1
            if end - start >= 3 * period and (start == 0 or tokens[start - 1] != tokens[start - 1 + period]):
                spans[start, end] = period
    assert {(run.start, run.end): run.period for run in find_runs(np.array(tokens, int), 100)} == spans


def test_the_layer_is_the_block_not_the_microbatch_or_a_cast_pair():
    body = [*[vec("Cast"), vec("Abs")] * 3, *layer()]
    microbatch = [vec("Exp", inputs="7", outputs="7"), *body * 4, vec("Log", inputs="9", outputs="9")]
    assert (19, 12) in shapes(analysis_of(made([microbatch * 3])))


def test_warm_up_and_a_partial_repeat_are_dropped():
    steps = [[vec("Abs", 500)], layer()[5:], layer() * 2, layer() * 2]
    analysis = analysis_of(made(steps, step_ids=[None, 1, 2, 3]))
    assert shapes(analysis) == [(13, 4)]


def test_a_unit_wraps_round_a_block_but_never_a_step():
    body = [
        vec("RmsNorm", inputs=f"{X};256"),
        cube("MatMul", 50, f"{X};256,256", X),
        vec("Add", inputs=f"{X};{X}"),
    ]
    wrapped = unit(analysis_of(made([body * 3] * 2)), "Add+RmsNorm")
    assert wrapped.rows == [[2, 3], [5, 6], [11, 12], [14, 15]]
    assert chains(analysis_of(made([body] * 3))) == ["MatMul+Add"]


def test_a_block_of_vec_kernels_wraps_too():
    body = [
        vec("RmsNorm", inputs=f"{X};256"),
        vec("TopKV2", outputs="64,8"),
        vec("Add", inputs="8,2048;8,2048", outputs=X),
    ]
    assert unit(analysis_of(made([body * 3])), "Add+RmsNorm").rows == [[2, 3], [5, 6]]


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize("step_ids", [True, False])
def test_a_growing_kv_length_keeps_one_block(layers, step_ids):
    steps = [layer(kv_length=100 + step) * layers for step in range(12)]
    analysis = analysis_of(made(steps, step_ids=step_ids))
    assert shapes(analysis) == [(13, 12 * layers)]
    assert "Add+RmsNorm" in chains(analysis)


def test_batch_sizes_that_change_at_random_are_pooled():
    sizes = random.Random(0).sample(range(1, 5000), 30)
    steps = [[cube("MatMul", 50, f"{n},8;8,8", f"{n},8"), vec("Relu", 10, f"{n},8", f"{n},8")] for n in sizes]
    analysis = analysis_of(made(steps))
    assert (shapes(analysis), chains(analysis)) == ([(2, 30)], ["MatMul+Relu"])


def test_layer_widths_are_not_a_growing_length():
    widths = [
        [vec("Relu", 10, f"8,{n}", f"8,{n}"), vec("Neg", 10, f"8,{n}", f"8,{n}")] for n in (128, 256, 384)
    ]
    assert shapes(analysis_of(made([[kernel for pair in widths for kernel in pair]]))) == [(6, 1)]


def test_streams_that_take_turns_are_one():
    assert chains(analysis_of(made([[vec("Relu"), vec("Neg", stream=2)]] * 3))) == ["Relu+Neg"]


@pytest.mark.parametrize(("side_us", "flagged"), [(10, False), (45, True)])
def test_only_the_critical_stream_is_priced(side_us, flagged):
    step = [
        cube("MatMul", 100, "8,8;8,8", "8,8"),
        vec("Relu", side_us, stream=2, alongside=True),
        vec("Neg", side_us, stream=2, alongside=True),
    ]
    capture = made([step] * 3)
    # The two side kernels overlap each other as well, so they cover 45 us, not 90.
    analysis = analysis_of(capture, runner_up_pct=40)
    assert (chains(analysis), analysis.blocks[0].compute_us) == ([], 100)
    assert ("critical-stream-close" in [finding.code for finding in analysis.findings]) == flagged


@pytest.mark.parametrize(("step_ids", "counted"), [(True, 3 * 13 + 5), (False, 3 * 13)])
def test_part_of_a_repeat_at_the_edge_counts_only_where_step_ids_show_that_it_is_whole(step_ids, counted):
    analysis = analysis_of(made([[*layer() * 3, *layer()[:5]]], step_ids=step_ids))
    assert sum(kernels * count for kernels, count in shapes(analysis)) == counted
