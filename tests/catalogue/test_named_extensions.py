"""The setting `extensions` gives pytest, the commands and the API one catalogue."""

import json
import sys

import pytest

from pytest_fusionscope.api import analyze
from pytest_fusionscope.cli import scope_gate

from made_up import write_capture
from support import CASES, vec

HOOKS = """
from pathlib import Path

from pytest_fusionscope import Pattern

with Path(__file__).with_name("imports.log").open("a") as log:
    log.write("imported\\n")


def fusionscope_patterns():
    return [Pattern("mine", "Erfc Tan", operator="my_ops.erfc_tan")]
"""


def project(folder, named, file="hooks.py", text=HOOKS):
    (folder / "pyproject.toml").write_text(f"[tool.fusionscope]\nextensions = {json.dumps(named)}")
    (folder / file).write_text(text)
    return write_capture(folder / "run", [[vec("Erfc"), vec("Tan")]] * 3)


def operators(report):
    blocks = (block for capture in report["captures"] for block in capture["blocks"])
    return [unit["operator"] for block in blocks for unit in block["units"]]


@pytest.mark.parametrize(("named", "operator"), [(["hooks.py"], "my_ops.erfc_tan"), ([], None)])
def test_a_command_and_the_api_load_a_file_from_any_subfolder(
    tmp_path, command, monkeypatch, named, operator
):
    monkeypatch.chdir(project(tmp_path, named))
    assert operators(command("analyze", ".", "--json").json) == [operator]
    assert operators(analyze(".").to_json()) == [operator]


def test_a_module_is_named_as_in_an_import(tmp_path, command, monkeypatch):
    run = project(tmp_path, "teams_hooks", "teams_hooks.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert operators(command("analyze", run, "--json").json) == ["my_ops.erfc_tan"]


def test_a_file_may_import_its_neighbour_and_print(tmp_path, command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "hooks_neighbour.py").write_text(HOOKS)
    run = project(tmp_path, ["hooks.py"], text="from hooks_neighbour import *\nprint('loading')")
    assert operators(command("analyze", run, "--json").json) == ["my_ops.erfc_tan"]


@pytest.mark.parametrize("spelt", [str, lambda path: [str(path)], lambda path: [path]])
def test_the_keyword_takes_a_file_too(tmp_path, spelt):
    run = project(tmp_path, [])
    assert operators(analyze(run, extensions=spelt(tmp_path / "hooks.py")).to_json()) == ["my_ops.erfc_tan"]


def test_each_worker_loads_it(tmp_path, command):
    project(tmp_path, ["hooks.py"]).rename(tmp_path / "other")
    project(tmp_path, ["hooks.py"])
    assert operators(command("analyze", ".", "--jobs", 2, "--json").json) == ["my_ops.erfc_tan"] * 2


@pytest.mark.parametrize("file", ["hooks.py", "conftest.py"])
def test_pytest_runs_it_once(pytester, file):
    project(pytester.path, [file], file)
    assert pytester.runpytest("--fusion-profile=run", "--fusion-out=out").ret == 0
    assert operators(json.loads((pytester.path / "out/fusion_scope.json").read_text())) == ["my_ops.erfc_tan"]
    assert (pytester.path / "imports.log").read_text() == "imported\n"


def test_the_gate_does_not_run_it(tmp_path, command):
    project(tmp_path, ["hooks.py"])
    assert command(CASES / "accept/clean.md", main=scope_gate.main).status == 0
    assert not (tmp_path / "imports.log").exists()


@pytest.mark.parametrize(
    ("named", "text", "cause"),
    [
        ("absent.py", "", "absent.py, which cannot be loaded: FileNotFoundError"),
        ("no_such_module", "", "No module named 'no_such_module'"),
        ("hooks.py", "def (", "SyntaxError"),
        ("hooks.py", "raise SystemExit(0)", "cannot be loaded: SystemExit"),
        ("hooks.py", "x = 1", "defines no fusionscope hook"),
        ("hooks.py", "def fusionscope_pattern(): pass", "did you mean fusionscope_patterns"),
    ],
)
def test_what_cannot_be_loaded_is_named_each_time(tmp_path, command, named, text, cause):
    run = project(tmp_path, [named], text=text)
    for result in (command("analyze", run), command("analyze", run)):
        assert (result.status, cause in result.err) == (2, True), result.err
