"""Folders, exports, devices and qualification."""

import sqlite3
from contextlib import closing

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import load as load_all

from made_up import HEADER, capture_rows, collective, cube, write_capture, write_rows
from support import X, analysis_of, chains, load, made, unit, vec

RENAMED = {
    "Name": "Op Name",
    "Type": "OP Type",
    "Accelerator Core": "Task Type",
    "Start Time(us)": "Task Start Time(us)",
    "Duration(us)": "Task Duration(us)",
}
SUMMARY_HEADER = [RENAMED.get(title, title) for title in HEADER[1:]]
PAIR = [vec("Relu"), vec("Neg")]


def write_summary(path, rows):
    return write_rows(path, [row[1:] for row in rows], SUMMARY_HEADER)


def found(path):
    return {capture.id: capture.rows for capture in load_all(path)}


@pytest.mark.parametrize(
    "newest",
    [
        ("op_summary_slice_0_20260202000000.csv", "op_summary_slice_1_20260202000000.csv"),
        ("op_summary_20260202000000.csv", "op_summary_slice_1_20260202000009.csv"),
    ],
)
def test_slices_of_the_newest_export_are_joined(tmp_path, newest):
    rows = list(capture_rows([PAIR * 3]))
    folder = tmp_path / "PROF_1" / "mindstudio_profiler_output"
    write_summary(folder / "op_summary_20260101000000.csv", rows[:1])
    write_summary(folder / newest[0], rows[:4])
    write_summary(folder / newest[1], rows[4:])
    assert found(tmp_path) == {"PROF_1": 6}


def test_a_missing_slice_is_an_error(tmp_path):
    for number in (0, 2):
        write_summary(tmp_path / f"op_summary_slice_{number}_20260101000000.csv", capture_rows([PAIR]))
    with pytest.raises(FusionscopeError, match="slice 1 of this export is missing"):
        found(tmp_path)


@pytest.mark.parametrize(
    ("present", "named", "rows", "warns"),
    [((0, 1), (0, 1), 4, False), ((0, 1), (1,), 4, False), ((1, 2), (1, 2), 4, True), ((1,), (1,), 2, True)],
)
def test_the_capture_check_takes_a_slice_for_its_whole_export(tmp_path, command, present, named, rows, warns):
    def path(number, stamp="20260101000000"):
        return tmp_path / f"op_summary_slice_{number}_{stamp}.csv"

    table = list(capture_rows([PAIR * 3]))
    for number in present:
        write_summary(path(number), table[2 * number : 2 * number + 2])
    write_summary(path(0, "20260202000000"), table)  # a later export
    [capture] = command("check-capture", *map(path, named), "--json").json["captures"]
    codes = [finding["code"] for finding in capture["findings"]]
    assert (capture["rows"], "slice-missing" in codes) == (rows, warns)


def test_ranks_and_devices_are_separate_captures(tmp_path):
    for rank in (10, 2):
        write_capture(tmp_path / f"rank{rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT", [PAIR])
    both = [*capture_rows([PAIR], device=0), *capture_rows([PAIR * 2], device=3)]
    write_summary(tmp_path / "PROF_1" / "mindstudio_profiler_output" / "op_summary_20260101000000.csv", both)
    assert list(found(tmp_path).items()) == [
        ("PROF_1/device_0", 2),
        ("PROF_1/device_3", 4),
        ("rank2_ascend_pt", 2),
        ("rank10_ascend_pt", 2),
    ]


def test_old_exports_join_iterations_as_steps(tmp_path):
    rows = list(capture_rows([PAIR] * 3))
    for iteration in range(3):
        write_summary(
            tmp_path / "device_0" / "summary" / f"op_summary_0_{iteration + 1}.csv", rows[2 * iteration :][:2]
        )
    assert load(tmp_path).frame["step"].tolist() == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("columns", [9, len(HEADER)], ids=["lacks ratios", "has other ratios"])
def test_the_op_summary_beside_it_supplies_the_ratios(tmp_path, columns):
    stale = capture_rows([[kernel.but(load=0.1) for kernel in PAIR]] * 3)
    details = write_rows(
        tmp_path / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv",
        [r[:columns] for r in stale],
        HEADER[:columns],
    )
    summary = tmp_path / "PROF_1" / "mindstudio_profiler_output" / "op_summary_20260101000000.csv"
    write_summary(summary, list(capture_rows([PAIR] * 3))[::-1])
    for path in (tmp_path, details):
        # Relu's store of 2 us and Neg's load of 4 us.
        assert unit(analysis_of(load(path)), "Relu+Neg").saved_us["L0"] == (3, 6)


@pytest.mark.parametrize(
    ("folder", "cause"), [("", "no capture found"), ("PROF_1", "not parsed yet"), ("a/" * 40, "nested")]
)
def test_folders_without_a_capture(tmp_path, folder, cause):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    with pytest.raises(FusionscopeError, match=cause):
        found(tmp_path)


@pytest.mark.parametrize("name", ["analyze", "check-capture"])
def test_one_unreadable_run_hides_no_other(command, tmp_path, name):
    write_capture(tmp_path / "b", [PAIR])
    (write_capture(tmp_path / "a", [PAIR]) / "kernel_details.csv").write_text("")
    result = command(name, ".", "--json")
    bad, good = result.json["captures"]
    assert (result.status, bad["rows"], "empty" in bad["error"], good["rows"]) == (2, None, True, 2)


def test_a_link_loop_is_not_followed(tmp_path):
    (write_capture(tmp_path / "run", [PAIR]) / "again").symlink_to(tmp_path)
    assert found(tmp_path) == {"run": 2}


@pytest.mark.parametrize(
    ("kernel", "code"),
    [
        (vec("Relu", counters=False), "no-pipe-ratios"),
        (vec("Relu", vec="N/A"), "no-pipe-ratios"),
        (vec("Relu", vec=0, load=0, store=0), "zero-pipe-ratios"),
        (vec("Relu", vec=70), "no-pipe-ratios"),
    ],
)
def test_qualification_fails_closed(command, tmp_path, kernel, code):
    write_capture(tmp_path / "run", [[kernel] * 3])
    result = command("analyze", "run", "--json", "--out", "out")
    [capture] = result.json["captures"]
    assert (result.status, capture["findings"][0]["code"], capture["blocks"]) == (1, code, [])
    assert "--aic-metrics=PipeUtilization" in capture["findings"][0]["message"]
    assert not (tmp_path / "out" / "fusion_scope.md").exists()


def test_unified_cores_tell_cubes_by_family(tmp_path):
    kernels = [cube("MatMulV2", 50, "64,32;32,256", X), vec("Relu", core="AI_CORE")]
    header = [
        *HEADER[:15],
        "aicore_time(us)",
        "total_cycles",
        "vec_ratio",
        "mac_ratio",
        "mte2_ratio",
        "mte3_ratio",
    ]
    rows = [
        [*row[:15], k.us, 1000, k.vec, k.mac, k.load, k.store]
        for row, k in zip(capture_rows([kernels] * 3), kernels * 3, strict=True)
    ]
    analysis = analysis_of(load(write_rows(tmp_path / "x.csv", rows, header)))
    assert (chains(analysis), analysis.units[0].saved_us["L0+"]) == (["MatMulV2+Relu"], (5.75, 11.5))


def test_a_collectives_twins_are_communication():
    twins = [
        collective(100, name="allreduceAivKernel", stream=7, alongside=True),
        collective(90, name="allreduceAicpuKernel", core="AI_CPU", stream=8, alongside=True),
    ]
    capture = made([[*PAIR, collective(100), *twins]])
    assert (capture.rows, capture.compute_us, capture.repeated.sum()) == (5, 20, 2)


def write_database(path, executions, ratios):
    """One task, replayed as a graph replays it."""
    strings = ["Relu", "AI_VECTOR_CORE", "aiv_vec_ratio", "aiv_total_time"]
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            """CREATE TABLE STRING_IDS(id, value); CREATE TABLE TASK_PMU_INFO(globalTaskId, name, value);
            CREATE TABLE TASK(startNs, endNs, deviceId, connectionId, globalTaskId, streamId);
            CREATE TABLE COMPUTE_TASK_INFO(name, globalTaskId, blockNum, blockDim, taskType, opType);
            INSERT INTO COMPUTE_TASK_INFO VALUES(0, 5, 40, 999, 1, 0);"""
        )
        db.executemany("INSERT INTO STRING_IDS VALUES(?, ?)", enumerate(strings))
        db.executemany("INSERT INTO TASK VALUES(?, ?, 0, 1, 5, 2)", executions)
        db.executemany("INSERT INTO TASK_PMU_INFO VALUES(5, 2, ?)", [(ratio,) for ratio in ratios])
        db.executemany("INSERT INTO TASK_PMU_INFO VALUES(5, 3, ?)", [(1500,)] * len(executions))
    return path


def test_database_replays_pair_values_with_starts(tmp_path):
    path = write_database(tmp_path / "msprof_1.db", [(9001, 12001), (1001, 3001)], [0.1, 0.2])
    before = path.read_bytes()
    frame = load(tmp_path).frame
    assert frame[["duration_us", "aiv_vec_ratio", "aiv_time_us", "block_dim"]].values.tolist() == [
        [2, 0.1, 1.5, 40],
        [3, 0.2, 1.5, 40],
    ]
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_database_counts_that_disagree_are_unknown(tmp_path):
    write_database(tmp_path / "msprof_1.db", [(1001, 3001), (9001, 12001)], [0.1])
    assert load(tmp_path).frame["aiv_vec_ratio"].isna().all()


def test_a_damaged_database(tmp_path):
    (tmp_path / "msprof_1.db").write_text("not a database")
    with pytest.raises(FusionscopeError, match="not a readable profiler database"):
        load(tmp_path)
