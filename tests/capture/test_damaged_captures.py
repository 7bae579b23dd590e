"""Rows listed twice, a file cut in its last cell, cut steps and gaps in the step ids. All are made up."""

import pytest

from pytest_fusionscope.api import review

from made_up import capture_rows, collective, write_rows
from review_kernels import ADD, CONTROLS, MATMUL, NORM, add_norm
from support import analysis_of, load, made, vec

# 220 us of compute, and 7 gaps of 1 us.
STEP = [ADD, NORM, *CONTROLS]


def codes(result):
    return [finding.code for finding in result.findings]


def from_rows(folder, rows):
    return load(write_rows(folder / "kernel_details.csv", rows))


@pytest.mark.parametrize("again", [slice(None), slice(3, 4)])
def test_a_task_listed_twice_counts_once(tmp_path, again):
    rows = list(capture_rows([[*STEP, collective(50)]] * 3))
    capture = from_rows(tmp_path, rows + rows[again])
    assert (capture.rows, capture.compute_us, codes(capture)) == (24, 660, ["duplicate-rows"])
    assert capture.table.row.tolist() == list(range(24))


def test_a_repeated_collective_and_a_twin_on_another_stream_are_no_duplicates(tmp_path):
    rows = list(capture_rows([[*STEP, collective(50)]]))
    capture = from_rows(tmp_path, [*rows, rows[-1], [*rows[0][:2], 2, *rows[0][3:]]])
    assert (capture.rows, capture.compute_us, capture.repeated.sum(), codes(capture)) == (10, 230, 1, [])


PADDED = ["0.250", "0.125", "N/A", "0.300", "0.333", "0.125"]


@pytest.mark.parametrize(
    ("above", "last", "is_warned"),
    [
        (PADDED, "0.12", True),
        (PADDED, "0.", True),
        (PADDED, "0", True),
        (PADDED, "", True),
        (PADDED, "0.127", False),
        (PADDED, "N/A", False),
        (PADDED, "0.12\n", False),
        ([*PADDED[1:], "0"], "0", False),
        (["0.251", "0.125", "0.301", "0.333", "0.125", "0.127"], "0.12", False),
    ],
)
def test_a_last_cell_is_cut_only_if_it_breaks_its_columns_form(tmp_path, above, last, is_warned):
    cells = [*above, last.strip()]
    rows = [[*row[:-1], cell] for row, cell in zip(capture_rows([STEP]), cells, strict=True)]
    path = write_rows(tmp_path / "kernel_details.csv", rows)
    path.write_text(path.read_text()[: None if last.endswith("\n") else -1])
    assert codes(load(path)) == ["last-cell-cut"] * is_warned


def at_rows(count):
    return [kernel.but(outputs=f"{count},256") for kernel in STEP]


@pytest.mark.parametrize(
    ("steps", "whole"),
    [
        ([STEP, STEP, STEP[:2]], 2),
        ([STEP, STEP, STEP[:-1]], 2),
        ([STEP, STEP[:3]], 1),
        ([STEP[4:], STEP, STEP], 2),
        ([STEP[4:], STEP, STEP[:2]], 1),
        ([at_rows(900), at_rows(100), at_rows(500)[:3]], 2),
    ],
)
def test_a_cut_step_is_left_out(steps, whole):
    analysis = analysis_of(made(steps))
    assert (analysis.step.count, analysis.step.compute_us) == (whole, pytest.approx(220))
    assert codes(analysis) == ["incomplete-steps"] * (len(steps) - whole)
    assert analysis.rows == sum(map(len, steps))


UPDATED = [*STEP, vec("ApplyAdamW", 30)]


@pytest.mark.parametrize(
    ("steps", "is_in_doubt"),
    [
        ([STEP, UPDATED], False),
        ([STEP, UPDATED, STEP], False),
        ([at_rows(900), at_rows(1), at_rows(1)], False),
        ([[vec("Tril"), *at_rows(900)], at_rows(1)], False),
        ([UPDATED, STEP], True),
        ([[*at_rows(900), ADD], at_rows(1)], True),
    ],
)
def test_a_step_of_another_kind_is_kept(steps, is_in_doubt):
    analysis = analysis_of(made(steps))
    assert (analysis.step.count, codes(analysis)) == (len(steps), ["steps-differ"] * is_in_doubt)


def test_a_cut_step_beside_steps_that_each_lost_a_row(tmp_path):
    rows = list(capture_rows([STEP * 6] * 4))[: 3 * 42 + 20]
    analysis = analysis_of(from_rows(tmp_path, [r for at, r in enumerate(rows) if at not in (3, 51, 99)]))
    assert (analysis.step.count, analysis.step.compute_us) == (3, pytest.approx(6 * 220))
    assert codes(analysis) == ["rows-lost", "incomplete-steps"]


def only_steps(folder, kept, step=STEP):
    """Of five steps, with 100 us between any two kernels."""
    return from_rows(folder, [row for row in capture_rows([step] * 5, gap_us=100) if row[0] in kept])


@pytest.mark.parametrize(
    ("kept", "idle_us"),
    # A step spans 220 + 600 us. Without consecutive steps, the pause between two is unknown.
    [((1, 2, 3), 700), ((1, 2, 5), 700), ((1, 3, 5), 600)],
)
def test_no_idle_time_is_taken_across_missing_steps(tmp_path, kept, idle_us):
    analysis = analysis_of(only_steps(tmp_path, kept))
    assert (analysis.step.idle_us, analysis.step.period_us) == pytest.approx((idle_us, 220 + idle_us))
    assert analysis.step.count * analysis.step.own_period_us == pytest.approx(3 * (220 + idle_us))
    assert codes(analysis) == ["steps-missing"] * (kept != (1, 2, 3))


@pytest.mark.parametrize(("kept", "periods"), [((1, 2, 5), (920, 812)), ((1, 3, 5), (None, None))])
def test_no_period_is_taken_across_missing_steps(tmp_path, kept, periods):
    after = only_steps(tmp_path / "after", range(6), [add_norm(12), *CONTROLS])
    result = review(only_steps(tmp_path / "before", kept), after)
    assert (result.report.step_period_us, result.holds) == (periods, True)


def test_a_pause_that_only_one_arm_shows_is_no_loss(tmp_path):
    before = only_steps(tmp_path / "before", (1, 3, 5), [ADD, NORM.but(us=11), MATMUL])
    assert review(before, only_steps(tmp_path / "after", range(6), [ADD, NORM, MATMUL])).report.sound
