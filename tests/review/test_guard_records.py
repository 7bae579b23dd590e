"""Both schemas of a guard's record. All captures are made up."""

import json

import pytest

from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.record_files import check_record
from pytest_fusionscope.api.workspace import Workspace

from made_up import collective, cube
from review_kernels import ADD, CONTROLS, NORM, add_norm, slower
from support import guard_says, made, vec

# As the first release wrote it for three steps of CONTROLS and an AddRmsNorm of 12 us.
FIRST_SCHEMA = {
    "schema": 1,
    "kind": "guard",
    "capture": "made-up",
    "steps": 3,
    "operators": [
        {"op": op, "calls": 1, "most_calls": 1, "time_us": us, "noise_us": us / 20}
        for op, us in [*((k.op, 40) for k in CONTROLS), ("AddRmsNorm", 12)]
    ],
}
# This schema, which every later release must read too: one step of a Neg and an Abs.
SECOND_SCHEMA = {
    "schema": 2,
    "kind": "guard",
    "backend": "ascend",
    "step_ids": True,
    "kinds_of_step": [
        {
            "kernels": [
                {
                    "op": op,
                    "name": op,
                    "family": "elementwise",
                    "tensors": ['"9"|FLOAT16|ND|"9"|FLOAT16|ND'],
                    "time_us": [10],
                }
                for op in ("Neg", "Abs")
            ],
            "order": "0 1",
            "idle_us": [1],
            "pause_us": [None],
        }
    ],
}
FUSED = [*CONTROLS, add_norm(12)]


def checked(tmp_path, record, step, *, time):
    path = tmp_path / "record.json"
    path.write_text(json.dumps(record))
    return Guard(Workspace({}), made([step] * 3)).regressions_since(path, time=time)


@pytest.mark.parametrize(
    ("step", "time", "said"),
    [
        (FUSED, True, ""),
        ([*CONTROLS, ADD, NORM], False, "calls a step"),
        ([*CONTROLS, add_norm(14)], False, ""),
        ([*CONTROLS, add_norm(14)], True, "AddRmsNorm"),
        (slower(FUSED, 1.02), True, ""),
        (slower(FUSED, 1.04), True, "all of them"),
    ],
)
def test_the_first_schema_checks_calls_and_times(tmp_path, step, time, said):
    found = checked(tmp_path, FIRST_SCHEMA, step, time=time)
    assert said in found if said else not found


@pytest.mark.parametrize(
    ("ops", "passes"), [(["Neg", "Abs"], True), (["neg_abs_kernel"], True), (["Neg"], False)]
)
def test_the_second_schema(tmp_path, ops, passes):
    assert (not checked(tmp_path, SECOND_SCHEMA, [vec(op, 10, "9", "9") for op in ops], time=True)) == passes


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"order": "0 2"}, "order"),
        ({"order": "0, 1"}, "order"),
        ({"idle_us": [-1]}, "idle_us"),
        ({"idle_us": [1e99]}, "idle_us"),
        ({"pause_us": []}, "pause_us"),
        (
            {"kernels": [SECOND_SCHEMA["kinds_of_step"][0]["kernels"][0] | {"tensors": ["9"]}], "order": "0"},
            "kernels[0].tensors",
        ),
        ({"kernels": [{"op": "Neg"}], "order": "0"}, "kernels[0].name"),
    ],
)
def test_a_damaged_record_names_its_field(tmp_path, changes, field):
    path = tmp_path / "record.json"
    path.write_text(
        json.dumps(SECOND_SCHEMA | {"kinds_of_step": [SECOND_SCHEMA["kinds_of_step"][0] | changes]})
    )
    assert (check_record(path)[0].code, check_record(path)[0].column) == (
        "FR001",
        f"kinds_of_step[0].{field}",
    )


def at_length(length, site=(add_norm,)):
    shape = f"{length},256"
    kernels = (
        [add_norm(12, shape)]
        if site
        else [vec("Add", 10, f"{shape};{shape}", shape), vec("RmsNorm", 10, f"{shape};256", shape)]
    )
    return [*kernels, cube("MatMul", length / 10, f"{shape};256,64", f"{length},64")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([500] * 3, [700] * 3),
        (range(500, 560), range(500, 560)),
        (range(500, 560), range(900, 930)),
        ([5000, 64, 64, 64], [64, 64, 4000, 64]),
        ([5000, 64, 64, 64], [64] * 4),
        ([64] * 4, [5000, 64, 64, 64]),
    ],
)
def test_the_default_guard_lets_sizes_vary_and_still_sees_a_lost_fusion(old, new):
    before = made(list(map(at_length, old)))
    assert guard_says(before, made(list(map(at_length, new))), time=False) == ""
    assert guard_says(before, made([at_length(n, n != max(new)) for n in new]), time=False)


def test_the_timed_guard_compares_the_steps_that_the_record_kept():
    steps = list(map(at_length, range(500, 560)))
    assert guard_says(made(steps), made(steps)) == ""
    assert "compute rose" in guard_says(made(steps), made([slower(step, 1.1) for step in steps]))


@pytest.mark.parametrize(
    ("wait_us", "gap_us", "said"), [(100, 1, ""), (160, 1, "hcom_allReduce_"), (100, 9, "idle time")]
)
def test_the_record_holds_the_collectives_and_the_idle_time(wait_us, gap_us, said):
    found = guard_says(
        made([[*FUSED, collective(100)]] * 3), made([[*FUSED, collective(wait_us)]] * 3, gap_us=gap_us)
    )
    assert f"what grew: {said}" in found if said else not found
