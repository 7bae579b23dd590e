"""Where output goes: report folders, FIFOs, devices, and a stdout that fails."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_fusionscope.cli import planning, scope_gate

from support import DEMO, PROJECT

BASELINE, FUSED = DEMO / "made-up-baseline", DEMO / "made-up-add-norm"
THEORY = ("theory", BASELINE, "--peak-bw-gbps", 1, "--peak-tflops", 1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs FIFOs and /dev/full")


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def shell(arguments, redirection, **options):
    line = [
        "sh",
        "-c",
        f'"$@" {redirection}',
        "sh",
        sys.executable,
        "-m",
        "pytest_fusionscope",
        *map(str, arguments),
    ]
    environment = os.environ | {"PYTHONPATH": str(PROJECT)}
    return subprocess.run(line, stderr=subprocess.PIPE, text=True, env=environment, **options)


@on_linux
def test_a_fifo_is_written_through(command):
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=open("copy", "wb")):
        assert command(*THEORY, "-o", "pipe").status == 0
    command(*THEORY, "-o", "plain")
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    assert Path("copy").read_bytes() == Path("plain").read_bytes()


@on_linux
def test_stdout_by_name_keeps_what_a_log_holds(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    assert shell([*THEORY, "-o", "/dev/stdout"], ">> log", cwd=tmp_path).returncode == 0
    assert (tmp_path / "log").read_text().startswith("earlier\nStep Id,")


@on_linux
@pytest.mark.parametrize("redirection", ["> /dev/full", "--json > /dev/full", ">&-", ""])
def test_a_failing_stdout_is_one_line(redirection):
    reading, writing = os.pipe()
    os.close(reading)
    result = shell(["check-capture", BASELINE], redirection, stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("error: cannot write the output")


@pytest.mark.parametrize("call", ["os.scandir", "pathlib.Path.exists"])
def test_an_unreadable_folder_is_one_line(command, monkeypatch, call):
    def denied(path):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(call, denied)
        result = command("analyze", BASELINE)
    assert (result.status, result.err.count("\n"), "Permission denied" in result.err) == (2, 1, True)


def test_our_own_fault_is_not_a_failed_check(command, monkeypatch):
    monkeypatch.delenv("FUSIONSCOPE_TRACEBACK")
    monkeypatch.setattr(planning, "analyze_in_parallel", lambda *_: 1 / 0)
    result = command("analyze", BASELINE, "--json")
    assert (result.status, "a fault in fusionscope itself" in result.json["error"]) == (2, True)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_late_failure_leaves_every_earlier_report(command, monkeypatch, call):
    command("analyze", BASELINE, "--out", "out")
    earlier, real, calls = contents(), getattr(os, call), []

    def third_fails(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, call, third_fails)
    result = command("analyze", FUSED, "--out", "out")
    assert (result.status, "stale" in result.err, contents()) == (2, True, earlier)


def test_reports_that_a_run_did_not_write_are_called_stale(command):
    assert command("analyze", BASELINE, "--out", "out").err == ""
    Path("level0.csv").write_text("Name,Start Time(us),Duration(us)\nAdd,1.5,1\n")
    for path, status in (("level0.csv", 1), ("nowhere", 2), (DEMO, 0)):
        result = command("analyze", path, "--out", "out")
        assert (result.status, "stale, left from an earlier run: out/fusion_scope.md" in result.err) == (
            status,
            True,
        )
    assert "out/fusion_ranks.json, out/made-up-" in command("analyze", BASELINE, "--out", "out").err
    command("review", BASELINE, FUSED, "--out", "review")
    assert (
        "earlier run: review/fusion_review.json"
        in command("review", BASELINE, "nowhere", "--out", "review").err
    )


def test_an_edited_table_is_copied_and_our_own_is_not(command):
    table = Path("out/fusion_scope.md")
    command("analyze", BASELINE, "--out", "out")
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    assert (command("analyze", FUSED, "--out", "out").err, len(contents())) == ("", 4)
    assert command(table, main=scope_gate.main).status == 0
    for number in (1, 2):
        edited = table.read_bytes() + b"note %d\n" % number
        table.write_bytes(edited)
        assert f"fusion_scope.edited-{number}.md" in command("analyze", FUSED, "--out", "out").err
        assert contents()[f"fusion_scope.edited-{number}.md"] == edited


def test_an_analysis_and_a_review_keep_both_pages_in_either_order(command):
    analysis, review = ("analyze", BASELINE), ("review", BASELINE, FUSED)
    for folder, order in (("one", (analysis, review)), ("other", (review, analysis))):
        for arguments in order:
            command(*arguments, "--out", folder)
    command(*analysis, "--out", "alone")
    assert contents("one") == contents("other")
    assert contents("one")["fusion_scope.html"] == contents("alone")["fusion_scope.html"]
    assert b"Fusion review" in contents("one")["fusion_review.html"]


def test_a_review_writes_each_of_its_files_once(command):
    assert "open out/fusion_review.html" in command("review", BASELINE, FUSED, "--out", "out").out
    assert set(contents()) == {
        "fusion_review.html",
        "fusion_review.md",
        "fusion_review.json",
    }


@pytest.mark.parametrize(("note", "stays"), [("# kernel-defect: A+B -> C", False), ("My own notes", True)])
def test_an_escalation_note_does_not_outlive_its_defect(command, note, stays):
    Path("out").mkdir()
    Path("out/escalation.md").write_text(note)
    command("review", BASELINE, FUSED, "--out", "out")
    assert ("escalation.md" in contents()) == stays
