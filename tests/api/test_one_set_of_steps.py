"""An analysis, a review and a guard see the same steps in a capture."""

import json
from shutil import copytree
from typing import NamedTuple

import pytest

from pytest_fusionscope.api import analyze, load, review
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Workspace

from made_up import HEADER, capture_rows, collective, cube, write_rows
from review_kernels import ADD, CONTROLS, NORM, add_norm
from support import X, made, vec

ABOUT_STEPS = {"rows-lost", "incomplete-steps", "steps-differ", "steps-inferred", "steps-unknown"}
LAYER = [ADD, NORM, *CONTROLS]
EMBEDDING, HEAD = vec("GatherV2", 30, "900,256;64"), cube("MatMul", 50, f"{X};256,900", "64,900")
# 30 + 6 x 220 + 50 = 1,400 us, in 44 kernels.
STEP = [EMBEDDING, *LAYER * 6, HEAD]
UPDATING = [*STEP, vec("ApplyAdamW", 100)]


def less(step, place):
    """The kernel at this place runs, but its row is not written."""
    return [*step[:place], step[place].but(name="lost"), *step[place + 1 :]]


def written(folder, steps, **options):
    rows = (row for row in capture_rows(steps, **options) if row[HEADER.index("Name")] != "lost")
    return write_rows(folder / "kernel_details.csv", rows).parent


def at_length(length):
    """The same weights at another number of tokens. It takes 60 us."""
    return [cube("MatMul", 50, f"{length},8;8,16", f"{length},16"), vec("Relu", 10, f"{length},16")]


def of_width(width):
    return [cube("MatMul", 50, f"4,{width};{width},{2 * width}", f"4,{2 * width}"), vec("Relu", 10, "4")]


def decodes(layers):
    """Five steps, at 60 us a layer."""
    return [[vec("Abs", 50, f"{length},8"), vec("Relu")] * layers for length in range(100, 105)]


class Seen(NamedTuple):
    steps: int
    compute_us: float
    codes: set[str]


def codes_of(findings):
    return {finding["code"] for finding in findings} & ABOUT_STEPS


def by_analysis(folder):
    [capture] = analyze(folder).to_json()["captures"]
    return Seen(capture["step"]["count"], capture["step"]["compute_us"], codes_of(capture["findings"]))


def by_review(folder, twin):
    result = review(folder, twin).to_json()
    assert result["reviews"] == []
    return Seen(result["repeats"][0], result["step_us"][0], codes_of(result["findings"]))


def record_of(folder, path):
    [capture] = load(folder)
    guard = Guard(Workspace({}), capture)
    guard.write_record(path)
    assert guard.regressions_since(path, time=True) == ""
    return json.loads(path.read_bytes())


def by_guard(folder, path):
    record = record_of(folder, path)
    steps = sum(len(kind["idle_us"]) for kind in record["kinds_of_step"])
    kernels = (
        each
        for kind in record["kinds_of_step"]
        for each in kind["kernels"]
        if each["family"] != "communication"
    )
    return steps, sum(sum(each["time_us"]) for each in kernels) / steps


CASES = {
    "ids": ([STEP] * 6, True, Seen(6, 1400, set())),
    "warm-up": ([LAYER, *[STEP] * 3], [None, 1, 2, 3], Seen(3, 1400, set())),
    "a cut last step": ([*[STEP] * 3, STEP[:20]], True, Seen(3, 1400, {"incomplete-steps"})),
    "a cut first step": ([STEP[20:], *[STEP] * 3], True, Seen(3, 1400, {"incomplete-steps"})),
    "lost rows": ([less(STEP, at) for at in (3, 12, 28, 37)], True, Seen(4, 1400, {"rows-lost"})),
    "each step lost an Add": ([less(STEP, at) for at in (1, 8, 15, 22)], True, Seen(4, 1400, {"rows-lost"})),
    "the last step lost the like of its last kernel": (
        [[*STEP, NORM], [*STEP, NORM], less([*STEP, NORM], 9)],
        True,
        Seen(3, 1410, {"rows-lost"}),
    ),
    "a lost collective": (
        [[*STEP[:9], *[collective(5)] * launches, *STEP[9:]] for launches in (1, 1, 0, 1)],
        True,
        Seen(3, 1400, {"incomplete-steps"}),
    ),
    "no ids": ([STEP] * 6, False, Seen(6, 1400, {"steps-inferred"})),
    "no ids, and a cut step": ([*[STEP] * 6, STEP[:20]], False, Seen(6, 1400, {"steps-inferred"})),
    "no ids, and a warm-up": ([[vec("Tril")] * 2, *[STEP] * 5], False, Seen(5, 1400, {"steps-inferred"})),
    "no ids, and new lengths": (
        list(map(at_length, (70, 9, 300, 41))),
        False,
        Seen(4, 60, {"steps-inferred"}),
    ),
    "the layers of one step": ([STEP], False, Seen(1, 1400, {"steps-unknown"})),
    "layers and a head": ([STEP[1:]], False, Seen(1, 1370, {"steps-unknown"})),
    "an embedding and layers": ([STEP[:-1]], False, Seen(1, 1350, {"steps-unknown"})),
    "layers that widen": (list(map(of_width, (8, 16, 32, 64))), False, Seen(1, 240, {"steps-unknown"})),
    "a cache that grows in each repeat": (decodes(layers=1), False, Seen(5, 60, {"steps-inferred"})),
    "a cache that grows in every third": (decodes(layers=3), False, Seen(1, 900, {"steps-unknown"})),
    "no ids, and two steps": ([STEP] * 2, False, Seen(1, 2800, set())),
}


@pytest.mark.parametrize(("steps", "step_ids", "expected"), CASES.values(), ids=CASES)
def test_all_three_see_the_same_steps(tmp_path, steps, step_ids, expected):
    folder, twin = (written(tmp_path / name, steps, step_ids=step_ids) for name in ("one", "twin"))
    assert by_analysis(folder) == expected
    assert by_review(folder, twin) == expected
    assert by_guard(folder, tmp_path / "record.json") == expected[:2]


def test_two_kinds_of_step(tmp_path):
    """A mean is over both kinds. A guard records each."""
    steps = [STEP, STEP, STEP, UPDATING] * 2
    folder, twin = (written(tmp_path / name, steps) for name in ("one", "twin"))
    assert by_analysis(folder) == by_review(folder, twin) == Seen(8, 1425, set())
    record = record_of(folder, tmp_path / "record.json")
    kinds = [(len(kind["idle_us"]), len(kind["order"].split())) for kind in record["kinds_of_step"]]
    assert kinds == [(6, 44), (2, 45)]


def test_no_time_of_a_step_that_is_left_out_is_idle_time(tmp_path):
    """A step has 45 kernels with 1 us before each, and a collective of 5 us."""
    folder, twin = (written(tmp_path / name, CASES["a lost collective"][0]) for name in ("one", "twin"))
    [capture] = analyze(folder).to_json()["captures"]
    assert (capture["step"]["idle_us"], capture["step"]["period_us"]) == (45, 1450)
    assert review(folder, twin).to_json()["step_period_us"] == [1450, 1450]


@pytest.mark.parametrize(("pause_us", "wraps"), [(0, True), (50, False)])
def test_without_ids_only_a_pause_keeps_a_chain_within_its_step(tmp_path, pause_us, wraps):
    pause = less([vec("Abs", pause_us)], 0) if pause_us else []
    step = [NORM, vec("TopKV2", outputs="64,8"), ADD.but(inputs="8,2048;8,2048"), *pause]
    [capture] = analyze(written(tmp_path, [step] * 4, step_ids=False)).to_json()["captures"]
    chains = [unit["members"] for block in capture["blocks"] for unit in block["units"]]
    assert (capture["step"]["count"], ["Add", "RmsNorm"] in chains) == (4, wraps)


def test_one_kernel_again_and_again_is_not_cut_into_steps(tmp_path):
    """A call may launch it any number of times."""
    folder = written(tmp_path, [[ADD]] * 30, step_ids=False)
    assert by_analysis(folder) == Seen(1, 300, {"steps-unknown"})


@pytest.mark.parametrize(
    ("repeats", "steps", "step_us"),
    [((8, 8), (1, 1), (30 + 8 * 220, 30 + 8 * 212)), ((8, 6), (8, 6), (220, 212))],
    ids=["as many, as layers are", "fewer, so they are steps"],
)
def test_the_other_arm_shows_whether_repeats_are_steps(repeats, steps, step_us):
    before = made([[EMBEDDING, *LAYER * repeats[0]]], step_ids=False)
    after = made([[EMBEDDING, *[add_norm(12), *CONTROLS] * repeats[1]]], step_ids=False)
    result = review(before, after).to_json()
    assert (tuple(result["repeats"]), tuple(result["step_us"])) == (steps, step_us)
    assert [found["verdict"] for found in result["reviews"]] == ["confirmed"]


def regressions(tmp_path, operators, step, **options):
    """Against a record with these calls a step and most calls."""
    entries = [{"op": op, "calls": calls, "most_calls": most} for op, (calls, most) in operators.items()]
    path = tmp_path / "record.json"
    path.write_text(json.dumps({"schema": 1, "kind": "guard", "steps": 6, "operators": entries}))
    return Guard(Workspace({}), made([step], **options)).regressions_since(path, time=False)


@pytest.mark.parametrize(("layer", "moved"), [(LAYER, False), ([*LAYER, ADD], True)])
def test_a_record_that_counts_in_repeats_is_checked_in_repeats(tmp_path, layer, moved):
    operators = {kernel.op: (1, 1) for kernel in LAYER} | {"GatherV2": (0, 1), "MatMul": (0, 1)}
    assert bool(regressions(tmp_path, operators, [EMBEDDING, *layer * 6, HEAD], step_ids=False)) == moved


@pytest.mark.parametrize(
    ("recorded", "launched", "moved"),
    [
        ("cpp_fused_add_1 cpp_fused_add_2", "cpp_fused_add_1 cpp_fused_add_2", False),
        ("cpp_fused_add_1 cpp_fused_add_2", "cpp_fused_add_7 cpp_fused_add_9", False),
        ("cpp_fused_add_1 cpp_fused_add_2", "cpp_fused_add_1", True),
        ("gemm_128", "gemm_256", True),
    ],
)
def test_only_a_compilers_numbers_are_no_part_of_a_recorded_name(tmp_path, recorded, launched, moved):
    operators = dict.fromkeys(recorded.split(), (1, 1))
    assert bool(regressions(tmp_path, operators, list(map(vec, launched.split())))) == moved


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("mlp-gelu/mindstudio_profiler_output", 5),
        ("rmsnorm-level0-unfused", 10),
        ("rmsnorm-level0-fused", 10),
        ("swiglu-prefill-unfused", 5),
        ("swiglu-decode-fused-cann", 5),
        ("llm-train-rank0", 1),
        ("llm-train-head200", 1),
        ("excerpt-310b-resnet-level0", 1),
    ],
)
def test_real_captures(captures, tmp_path, name, steps):
    twin = tmp_path / "twin"
    copytree(captures / name, twin)
    analysed, reviewed = by_analysis(captures / name), by_review(captures / name, twin)
    assert (analysed.steps, reviewed.steps, by_guard(twin, tmp_path / "record.json")[0]) == (steps,) * 3
    assert analysed.codes == reviewed.codes


def test_a_real_run_has_one_step_and_one_plan_with_ids_and_without(captures):
    run = captures / "mlp-gelu"
    [with_ids], [without] = (
        analyze(path).to_json()["captures"] for path in (run, next(run.rglob("op_summary*")))
    )
    assert (with_ids["step"]["numbered"], without["step"]["numbered"]) == (True, False)
    assert without["step"]["period_us"] == pytest.approx(with_ids["step"]["period_us"], rel=0.001)
    assert [item["rows"] for item in without["plan"]] == [item["rows"] for item in with_ids["plan"]]


def test_ids_that_begin_again_are_further_steps(tmp_path):
    [capture] = analyze(written(tmp_path, [STEP] * 6, step_ids=[1, 2, 3] * 2)).captures
    assert (capture.step.count, capture.step.compute_us) == (6, 1400)
    assert "step-ids-restart" in [finding.code for finding in capture.findings]


def test_a_row_that_runs_late_begins_no_new_round(tmp_path):
    steps = [STEP[:-1], STEP[:1], STEP[-1:], STEP[1:], STEP]
    [capture] = analyze(written(tmp_path, steps, step_ids=[1, 2, 1, 2, 3])).captures
    assert (capture.step.count, capture.step.compute_us) == (3, 1400)


@pytest.mark.parametrize("cut", [2, 11, 30])
def test_a_capture_without_ids_that_starts_within_a_step_loses_no_site(tmp_path, cut):
    [capture] = analyze(written(tmp_path, [STEP[cut:], *[STEP] * 4], step_ids=False)).captures
    [item] = [item for item in capture.plan if item.operator == "AddRmsNorm"]
    assert (capture.step.count, item.sites) == (4, 4 * 6)
