"""What the terminal shows by default, and what it keeps for a flag."""

import re

import pytest

from made_up import demo_steps, write_capture
from support import PROJECT

DEMO = PROJECT / "fixtures" / "demo"
BASELINE = DEMO / "made-up-baseline"
CHINESE = re.compile(r"[\u4e00-\u9fff]")


def height(text):
    return sum(max(1, -(-len(line) // 120)) for line in text.splitlines())


def test_a_real_training_step_fits_one_screen(captures, command):
    out = command("analyze", captures / "llm-train-rank0").out
    assert height(out) <= 45
    assert "314 ms  wait: hcom_batchSendRecv_" in out


@pytest.mark.parametrize("after", ["made-up-add-norm", "made-up-matmul-gelu"])
def test_a_review_of_one_change_fits_twenty_lines(command, after):
    brief, whole = (command("review", BASELINE, DEMO / after, *flags).out for flags in ((), ["--verbose"]))
    assert height(brief) <= 20
    assert ("traffic:" in brief, "traffic:" in whole) == (False, True)
    assert not CHINESE.search(brief + whole)


def test_code_and_units_are_given_on_request(command):
    brief, item, whole = (command("analyze", BASELINE, *flags).out for flags in ((), ("--item", "1"), ["-v"]))
    code = command("analyze", BASELINE, "--json").json["captures"][0]["plan"][0]["snippet"].splitlines()[-1]
    assert [code in each for each in (brief, item, whole)] == [False, True, True]
    assert ["fusion units" in each for each in (brief, item, whole)] == [False, False, True]
    assert "  2. " not in item
    assert not CHINESE.search(brief + item + whole)


@pytest.mark.parametrize("rank", ["0", "5"])
def test_an_item_that_the_plan_lacks(command, rank):
    result = command("analyze", BASELINE, "--item", rank)
    assert (result.status, "has 4 items" in result.err) == (2, True)


@pytest.mark.parametrize(("model_id", "advised"), [("4294967295", True), ("3", False)])
def test_only_an_eager_step_is_told_of_graph_mode(command, tmp_path, model_id, advised):
    file = write_capture(tmp_path / "run", demo_steps(1), gap_us=60) / "kernel_details.csv"
    header, *rows = file.read_text().splitlines()
    file.write_text("\n".join([f"{header},Model ID", *(f"{row},{model_id}" for row in rows)]) + "\n")
    assert ("Graph mode" in command("analyze", file, "--verbose").out) == advised


@pytest.mark.parametrize(
    ("folder", "said", "unsaid"),
    [
        ("cases/stalls/one-stalled-all-reduce", "900 ms a launch, against 40 us", "device-bound"),
        ("cases/stalls/every-dispatch-waits", "15 ms a launch", "tiling|device-bound"),
        ("cases/stalls/graph-kernels-unrecorded", "may have gone unseen", "graph mode|host-bound"),
        ("captures/excerpt-qwen3-moe-decode-graph", "inside a graph", "graph mode|ms of compute"),
        ("captures/gpt-train-2023", "of the other 208 ms", "one phase is"),
    ],
)
def test_what_is_said_of_a_stalled_step(outside_data, command, folder, said, unsaid):
    out = command("analyze", outside_data(folder)).out
    assert said in out
    assert not re.search(unsaid, out, re.IGNORECASE)
