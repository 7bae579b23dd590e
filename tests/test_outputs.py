"""Writing files, settings, progress and extension errors."""

import io
import os
import re
from types import SimpleNamespace

import pytest

from pytest_fusionscope import Family, FusionscopeError, Pattern
from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.files import replacing
from pytest_fusionscope.report import terminal

from made_up import write_demo
from support import DEMO

BASELINE = DEMO / "made-up-baseline"


def test_the_demo_captures_are_what_their_generator_writes(tmp_path):
    write_demo(tmp_path)
    written = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*.csv")}
    assert written == {path.relative_to(DEMO): path.read_bytes() for path in DEMO.rglob("*.csv")} != {}


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "report"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report", "earlier")]


def test_a_full_disk_is_an_error_and_loses_nothing(command, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    command("analyze", BASELINE, "--out", "out")
    earlier = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    result = command("analyze", BASELINE, "--out", "out", "--model", "L0")
    assert (result.status, "No space left" in result.err) == (2, True)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == earlier


def test_flags_override_settings(command, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.fusionscope]\nmodel = "L0"')
    models = [
        command("analyze", BASELINE, "--json", *flags).json["captures"][0]["model"]
        for flags in ((), ("--model", "L0+"))
    ]
    assert models == ["L0", "L0+"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("modle = 1", "no setting 'modle'"), ('noise_sigmas = "2"', "must be a number"), ("=", "cannot read")],
)
def test_bad_settings(command, tmp_path, line, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.fusionscope]\n{line}")
    result = command("analyze", BASELINE)
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "_PROGRESS_AFTER_S", 0)
    with terminal.reading_progress(stream) as progress:
        progress("big.csv", 1, 2)
    assert "reading big.csv" in stream.getvalue() if is_terminal else stream.getvalue() == ""


def test_the_entry_point_registers_an_extension(tmp_path, monkeypatch):
    (tmp_path / "my_hooks.py").write_text(
        "from pytest_fusionscope import Family\n"
        "def fusionscope_operator_families():\n"
        "    return [Family('attention', ['MyKernel'])]\n"
    )
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[fusionscope]\nmine = my_hooks\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_catalogue().family("MyKernelV2") == "attention"


@pytest.mark.parametrize(
    ("hook", "value", "cause"),
    [
        ("fusionscope_operator_families", Family("activations", ["X"]), "no family 'activations'"),
        ("fusionscope_patterns", Pattern("p", "Mul (Add"), "malformed sequence"),
        ("fusionscope_patterns", Pattern("p", "Mul Add", "rejoin"), "needs `becomes`"),
        ("fusionscope_capture_readers", "*.bin", "expected CaptureReader"),
    ],
)
def test_a_bad_extension_is_refused_by_name(hook, value, cause):
    with pytest.raises(FusionscopeError, match=f"{hook} in my_plugin.*{re.escape(cause)}"):
        load_catalogue([SimpleNamespace(__name__="my_plugin", **{hook: lambda: [value]})])
