"""Numbers, line breaks and exports that a reader could take for something else, and files past a limit."""

import csv
import gzip
import io
import json
import os
import sqlite3
from contextlib import closing

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.backends.ascend.files import csv_reader
from pytest_fusionscope.capture.json_depth import DepthLimited

from made_up import EPOCH_NS, HEADER, capture_rows, layer, write_capture, write_rows
from support import load, made, vec

PEAKS = ("--peak-bw-gbps", 1600, "--peak-tflops", 300)


def read(tmp_path, durations, ratios, column="aiv_vec_ratio"):
    rows = [
        ["Add", f"{at}000.5\t", *cells] for at, cells in enumerate(zip(durations, ratios, strict=True), 1)
    ]
    header = ["Name", "Start Time(us)", "Duration(us)", column]
    table = load(write_rows(tmp_path / "x.csv", rows, header)).table
    return [values.tolist() for values in table.numbers.values()]


@pytest.mark.parametrize(
    ("durations", "ratios", "expected"),
    [
        (["1,892", "30"], ["0.5", "0"], [[1892, 30], [0.5, 0]]),
        (["1,892", "30"], ["0,5", "0"], [[1.892, 30], [0.5, 0]]),
        (["1,892", "30,5"], ["0", "0"], [[1.892, 30.5], [0, 0]]),
        (["1,892", "30.5"], ["0", "0"], [[1892, 30.5], [0, 0]]),
        (["1.892", "30,5"], ["0,5", "0"], [[1892, 30.5], [0.5, 0]]),
        (["1.892", "30"], ["5.2%", "100 %"], [[1.892, 30], [0.052, 1]]),
        (["1,892", "30"], ["5,2\u00a0%", "0,25"], [[1.892, 30], [0.052, 0.25]]),
    ],
)
def test_the_file_decides_what_a_comma_is(tmp_path, durations, ratios, expected):
    assert read(tmp_path, durations, ratios) == expected


@pytest.mark.parametrize(
    ("durations", "ratios", "cause"),
    [
        (["30", "1,892"], ["0", "0"], "'1,892' may hold a decimal mark or grouped thousands"),
        (["30", "1.892"], ["0,5", "0"], "'1.892' may hold a decimal mark or grouped thousands"),
        (["30", "5%"], ["0", "0"], "'5%' is not a number"),
    ],
)
def test_a_number_that_nothing_explains_is_refused(tmp_path, durations, ratios, cause):
    with pytest.raises(FusionscopeError, match=rf"data row 1, column 'Duration\(us\)': {cause}"):
        read(tmp_path, durations, ratios)


def test_utilisation_is_in_percent_already(tmp_path):
    assert read(tmp_path, ["1"], ["85.5%"], "cube_utilization(%)") == [[1], [85.5]]


@pytest.mark.parametrize("chunk_bytes", [700, 2**20])
@pytest.mark.parametrize("blank", [[], [[" "]]])
def test_a_cell_may_hold_line_breaks(command, tmp_path, monkeypatch, chunk_bytes, blank):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", chunk_bytes)
    note = 'slow,\n\n"look"\r\n' + "here\n" * 20
    rows = [[*row, note] for row in capture_rows([[vec("Relu")] * 30])]
    only_a_note = [""] * len(HEADER) + ["see above"]
    path = write_rows(tmp_path / "x.csv", [*rows[:9], *blank, only_a_note, *rows[9:]], [*HEADER, "Note"])
    assert command("theory", path, *PEAKS, "-o", "t.csv").status == 0
    with open("t.csv", newline="", encoding="utf-8") as file:
        assert [row["Note"] for row in csv.DictReader(file)] == [note] * 30


def test_a_quote_that_never_closes_hides_no_rows(tmp_path):
    (tmp_path / "x.csv").write_text('Name,Start Time(us),Duration(us),Note\nAdd,1.5,1,"odd\nMul,3.5,1,\n')
    with pytest.raises(FusionscopeError, match="a quote is never closed"):
        load(tmp_path / "x.csv")


def test_blank_step_ids_are_warm_up_only_before_the_first_step():
    one, two = [vec("Relu")], [vec("Neg")] * 2
    capture = made([two, one, two, one, two], step_ids=[None, 1, None, 2, None])
    assert capture.frame["step"].fillna(0).tolist() == [0, 0, 1, 1, 1, 2, 2, 2]
    assert [finding.message[:11] for finding in capture.findings] == ["4 of 8 rows"]
    assert not made([two, one], step_ids=[None, 1]).findings


@pytest.mark.parametrize(("mac", "advice"), [("0.5", "310B"), ("N/A", "Collect again")])
def test_a_310b_is_not_told_to_collect_again(tmp_path, mac, advice):
    header = ["Name", "Start Time(us)", "Duration(us)", "vec_ratio", "mac_ratio", "mte2_ratio", "mte3_ratio"]
    message = (
        load(write_rows(tmp_path / "x.csv", [["Add", 1.5, 2, "N/A", mac, 0.5, 0.2]], header))
        .findings[0]
        .message
    )
    assert [each for each in ("310B", "Collect again") if each in message] == [advice]


@pytest.mark.parametrize(
    ("chip", "advice"),
    [("Ascend310P", "CSV export"), ("Ascend910A", "CSV export"), ("Ascend910B", "Collect again")],
)
def test_some_chips_keep_no_counters_in_the_database(tmp_path, chip, advice):
    with closing(sqlite3.connect(tmp_path / "msprof_1.db")) as db:
        db.executescript(f"""
            CREATE TABLE NPU_INFO AS SELECT 0 id, '{chip}' name;
            CREATE TABLE STRING_IDS AS SELECT 1 id, 'Add' value;
            CREATE TABLE COMPUTE_TASK_INFO AS SELECT 1 name, 0 globalTaskId;
            CREATE TABLE TASK AS SELECT 5 startNs, 9 endNs, 0 deviceId, 0 connectionId,
                0 globalTaskId, 1 streamId;
        """)
    message = load(tmp_path).findings[0].message
    assert [each for each in ("CSV export", "Collect again") if each in message] == [advice]


@pytest.fixture
def with_trace(command, tmp_path):
    def findings(text):
        folder = write_capture(tmp_path / "run", [layer()] * 3)
        (folder / "trace_view.json").write_text(text)
        return [
            each["message"] for each in command("analyze", folder, "--json").json["captures"][0]["findings"]
        ]

    return findings


def test_mindspores_flow_ids_are_decimal_strings(with_trace):
    start = f"{EPOCH_NS // 1000 + 1}.123"
    flow = {"cat": "async_npu", "id": start, "pid": 1, "tid": 1, "ts": start}
    assert with_trace(json.dumps([flow | {"ph": "s"}, flow | {"ph": "f"}])) == []
    assert "malformed" in with_trace(json.dumps([flow | {"ph": "f", "ts": "1e999999"}]))[0]


def test_a_deep_trace_is_refused(with_trace):
    assert "nested past the limit of 64" in with_trace("[" * 40_000)[0]


@pytest.mark.parametrize("size", [1, 3, 999])
def test_brackets_in_strings_are_no_nesting(size):
    def drain(value):
        stream = DepthLimited(io.BytesIO(value.encode()), "t")
        return b"".join(iter(lambda: stream.read(size), b"")).decode()

    text = json.dumps(["\\", '"' + "[" * 99, "]" * 99])
    assert drain("[" * 63 + text) == "[" * 63 + text
    with pytest.raises(FusionscopeError, match="limit"):
        drain(text + "[" * 65)


@pytest.mark.parametrize("name", ["kernel_details.csv", "kernel_details.csv.gz", "msprof_1.db"])
def test_a_git_lfs_pointer(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(FusionscopeError, match="Git LFS pointer"):
        load(tmp_path)


def test_a_gzip_that_unpacks_too_far(tmp_path):
    path = tmp_path / "kernel_details.csv.gz"
    path.write_bytes(
        gzip.compress(b"Name,Start Time(us),Duration(us)\n") + gzip.compress(b"\n" * 2**22) * 500
    )
    with pytest.raises(FusionscopeError, match="limit of 200 times its size"):
        load(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_a_fifo_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "kernel_details.csv")
    with pytest.raises(FusionscopeError, match="not a regular file"):
        load(tmp_path)


@pytest.mark.parametrize(("calls", "status"), [(2, 0), (12, 2)])
def test_a_source_whose_calls_fan_out(command, tmp_path, calls, status):
    helpers = (f"def f{n}(x):\n    return [{f'f{n + 1}(x), ' * calls}]\n" for n in range(6))
    (tmp_path / "model.py").write_text("".join(helpers) + "def f6(x):\n    return x\n")
    result = command("analyze", write_capture(tmp_path / "run", [layer()] * 3), "--source", "model.py")
    assert (result.status, "limit of 50,000 expressions" in result.err) == (status, bool(status))
