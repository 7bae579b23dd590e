"""A stretch that never repeats is cut where no tensor crosses, and like pieces become repeats of a block."""

import numpy as np
import pytest

from pytest_fusionscope.api import analyze
from pytest_fusionscope.capture import blocks
from pytest_fusionscope.capture.pieces import side_by_side

from made_up import Kernel, cube, write_capture
from support import analysis_of, made, vec

ROWS = (11, 43, 17, 59)


def chain(rows, ops="Exp Neg", us=10, **counters):
    return [vec(op, us, f"{rows},7", f"{rows},7", **counters) for op in ops.split()]


def pooled(*pieces):
    kernels = [kernel for piece in pieces for kernel in piece]
    return [
        (block.rows.tolist(), block.pieces)
        for block in side_by_side(made([kernels]), np.arange(len(kernels)))
    ]


def test_like_chains_at_other_shapes_are_repeats_and_the_rest_lie_side_by_side():
    found = pooled(chain(11), chain(12, "Abs"), chain(13), chain(14), chain(15, "Tanh Abs"), chain(16))
    assert found == [([[0, 1], [3, 4], [5, 6], [9, 10]], (0,)), ([[2, 7, 8]], (0, 1))]


def test_three_of_a_kind_are_left_as_they_are():
    assert pooled(*map(chain, ROWS[:3])) == []


def test_a_tensor_that_is_read_later_ties_all_between():
    assert pooled(*map(chain, (10, *ROWS)), chain(10, "Abs")) == []


@pytest.mark.parametrize(("last_rows", "repeats"), [(14, [4]), (11, [])])
def test_projections_of_one_input_stay_together(last_rows, repeats):
    sizes = zip((11, 12, 13, last_rows), (101, 103, 107, 109), strict=True)
    found = pooled(
        *([cube("MatMulV2", 10, f"{rows},64;64,{width}", f"{rows},{width}")] for rows, width in sizes)
    )
    assert [len(places) for places, _ in found] == repeats


def test_a_kernel_without_shapes_is_tied_to_both_neighbours():
    assert pooled(chain(11), chain(12), [Kernel("Abs", 10)], chain(13), chain(14)) == []


@pytest.mark.parametrize(("last_us", "repeats"), [(14, [4]), (15, [])])
def test_a_group_whose_median_misses_a_tenth_of_its_time_is_not_pooled(last_us, repeats):
    """4 / 44 is under a tenth, and 5 / 45 over."""
    found = pooled(*map(chain, ROWS[:3]), chain(ROWS[3], us=last_us))
    assert [len(places) for places, _ in found] == repeats


def test_a_bias_is_not_pooled_with_a_residual():
    def add(rows, other):
        return [vec("Add", 10, f"{rows},{rows + 100};{other}", f"{rows},{rows + 100}")]

    biases = [add(rows, rows + 100) for rows in ROWS]
    assert pooled(*biases, add(14, "14,114")) == [([[0], [1], [2], [3]], (0,)), ([[4]], (0,))]


def test_the_plan_is_the_same_whether_or_not_it_is_pooled(tmp_path, monkeypatch):
    kernels = [
        kernel for rows in (*ROWS, 13, 31, 23) for kernel in chain(rows, "Abs" if rows == 59 else "Exp Neg")
    ]
    path = write_capture(tmp_path / "run", [kernels])
    [whole] = analyze(path).captures
    monkeypatch.setattr(blocks, "MAX_REMAINDER_KERNELS", 10)
    [in_pieces] = analyze(path).captures
    assert ([block.count for block in whole.blocks], [block.count for block in in_pieces.blocks]) == (
        [1],
        [4, 1],
    )
    for [item] in (whole.plan, in_pieces.plan):
        assert item.rows == [[0, 1], [2, 3], [4, 5], [7, 8], [9, 10], [11, 12]]
    assert in_pieces.total.saved_us == pytest.approx(whole.total.saved_us)


def test_pieces_that_only_lie_side_by_side_are_not_linked(tmp_path, monkeypatch):
    """The first and the last have one size, but more kernels lie between them than a link can span."""
    monkeypatch.setattr(blocks, "MAX_REMAINDER_KERNELS", 10)
    between = [
        vec("Abs", 1, f"{rows},1009", f"{rows},1009")
        for rows in np.random.default_rng(0).permutation(900)[:276] + 1
    ]
    kernels = [*chain(11, "Exp"), *between, *chain(11, "Neg")]
    assert analyze(write_capture(tmp_path / "run", [kernels])).captures[0].plan == ()


@pytest.mark.parametrize(
    ("counters", "repeats"),
    [
        ({"vec": 0.79, "load": 0.05}, [4]),
        ({"vec": 0.81, "load": 0.05}, []),
        ({"vec": 0.6, "load": 0.55}, []),
        ({"counters": False}, []),
    ],
    ids=["the same limit", "saturated", "another pipe is busy", "no counters"],
)
def test_pieces_that_something_else_limits_are_not_alike(counters, repeats):
    usual = [chain(rows, vec=0.6, load=0.05) for rows in ROWS[:3]]
    assert [len(places) for places, _ in pooled(*usual, chain(ROWS[3], **counters))] == repeats


def test_a_saturated_sum_is_not_pooled_with_an_unsaturated_one_of_like_kernels():
    """Cores of 18 and 8 us give vec (18 * 0.95 + 8 * 0.6) / 26 = 0.84, and the other way round 0.71."""

    def piece(rows, first_us):
        busy = chain(rows, "Exp", first_us, vec=0.95, load=0.05)
        return [*busy, *chain(rows, "Neg", 30 - first_us, vec=0.6, load=0.05)]

    found = pooled(*(piece(rows, (20, 10)[at % 2]) for at, rows in enumerate((*ROWS, 13, 31, 23, 71))))
    assert found == [([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]], (0, 2))]


@pytest.mark.parametrize(("sites", "unlisted"), [(1000, 0), (1100, 100)])
def test_the_sites_past_an_items_thousand_heaviest_shapes_are_counted(monkeypatch, sites, unlisted):
    monkeypatch.setattr(blocks, "MAX_REMAINDER_KERNELS", 10)
    sizes = np.random.default_rng(0).permutation(sites) + 2
    kernels = [kernel for rows in sizes for kernel in chain(rows, us=10 if rows < 1002 else 9)]
    [item] = analysis_of(made([kernels])).plan
    assert [(shape.calls, shape.time_us) for shape in item.shapes] == [(1, 20)] * 1000
    assert item.unlisted_calls == unlisted
