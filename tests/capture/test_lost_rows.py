"""A capture that lost rows, or that names each generated kernel anew, has a regular capture's blocks."""

import random

import pytest

from made_up import layer, write_capture
from support import analysis_of, made, vec, workings_of

STEP = [vec("Cast"), *layer() * 6, *[vec("Relu", inputs="8", outputs="8")] * 5, vec("Tanh")]


def shape_of(analysis):
    return [
        (block.kernels, block.count, [(u.chain, u.count, u.saved_us) for u in block.units])
        for block in analysis.blocks
    ]


def warnings_of(analysis):
    return [finding.message for finding in analysis.findings if finding.code == "rows-lost"]


@pytest.mark.parametrize("seed", range(4))
def test_random_losses_leave_the_blocks_as_they_were(seed):
    chance = random.Random(seed).random
    steps = [[kernel for kernel in STEP if chance() > 0.015] for _ in range(12)]
    analysis = analysis_of(made(steps))
    whole = analysis_of(made([STEP] * 12))
    assert shape_of(analysis) == shape_of(whole)
    assert whole.plan
    assert {each.title: each.likely_us for each in analysis.plan} == pytest.approx(
        {each.title: each.likely_us for each in whole.plan}
    )
    [message] = warnings_of(analysis)
    assert message.startswith(f"{12 * len(STEP) - sum(map(len, steps))} kernels")


def test_reports_cite_recorded_rows_only(command, tmp_path):
    add = next(at for at, kernel in enumerate(STEP) if kernel.op == "Add")
    steps = [STEP, STEP[:add] + STEP[add + 1 :], STEP, STEP]
    [report] = command("analyze", write_capture(tmp_path / "run", steps), "--json").json["captures"]
    kernels = [kernel for step in steps for kernel in step]
    assert (report["rows"], report["compute_us"]) == (len(kernels), sum(kernel.us for kernel in kernels))
    [sites] = [u["rows"] for b in report["blocks"] for u in b["units"] if u["members"] == ["Add", "RmsNorm"]]
    assert {tuple(kernels[row].op for row in site) for site in sites} == {("Add", "RmsNorm")}
    [whole] = [u for u in analysis_of(made([STEP] * 4)).units if u.chain == "Add+RmsNorm"]
    assert len({row for site in sites for row in site}) == 2 * (len(whole.rows) - 1)


@pytest.mark.parametrize(
    "steps",
    [
        [STEP, STEP, STEP[:20] + STEP[22:]] * 3,
        [STEP, STEP, STEP, STEP[:-2]],
        [STEP[1:], STEP, STEP, STEP],
        [STEP, STEP, STEP, [*STEP[:20], vec("Exp"), *STEP[20:]]],
        [STEP, STEP, STEP[:20] + STEP[40:], STEP],
        [[*STEP, vec("Exp", us=5000)], STEP, [*STEP, vec("Exp", us=5000)]],
        [STEP[:-1] + STEP[-2:-1] * turns + STEP[-1:] for turns in (3, 0, 3, 1, 3, 2, 3, 3)],
    ],
    ids=[
        "a branch",
        "cut off",
        "begun late",
        "an extra kernel",
        "too many",
        "a long kernel",
        "a loop that ends early",
    ],
)
def test_steps_that_really_differ_are_left_alone(steps):
    workings = workings_of(made(steps))
    assert (warnings_of(workings.analysis), workings.capture.rows) == ([], sum(map(len, steps)))


def test_steps_that_each_lost_one_kernel_are_mended():
    analysis = analysis_of(made([STEP[:at] + STEP[at + 1 :] for at in (5, 23, 47, 60)]))
    assert shape_of(analysis) == shape_of(analysis_of(made([STEP] * 4)))


@pytest.mark.parametrize(("strides", "is_warned"), [((5, 7, 9, 11, 17), True), ((5, 5, 5, 7, 7), False)])
def test_losses_too_many_to_mend_are_warned_of(strides, is_warned):
    steps = [[kernel for at, kernel in enumerate(STEP, 1) if at % stride] for stride in strides]
    assert [finding.code for finding in analysis_of(made(steps)).findings] == ["steps-differ"] * is_warned


@pytest.mark.parametrize(("name", "repeats"), [("triton_poi_fused_{}", 6), ("kernel{}x", 1)])
def test_serial_numbers_in_names_hide_no_repeat(name, repeats):
    step = [kernel for number in range(6) for kernel in (vec(name.format(number)), *layer())]
    assert [block.count for block in analysis_of(made([step])).blocks] == [repeats]
