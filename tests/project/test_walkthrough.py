"""The README and the walkthrough, followed as a reader would. Each command must print what they show."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import DEMO, PROJECT

# A file to save, or commands with their output. A line of three dots stands for any lines.
BLOCK = re.compile(r"Save this as `(\S+)`:\n\n```python\n(.*?)```|```console\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the pages use a POSIX shell")


def run(command, folder):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    result = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert (result.returncode, result.stderr) == (command.endswith("# exits 1"), ""), result.stdout
    return result.stdout


def test_each_command_prints_what_the_walkthrough_shows(tmp_path):
    folder, followed = tmp_path / "clone", 0
    shutil.copytree(DEMO, folder / "fixtures" / "demo")
    for file, code, console in BLOCK.findall((PROJECT / "docs/walkthrough.md").read_text("utf-8")):
        if file:
            (folder / file).write_text(code)
        for command, shown in COMMAND.findall(console):
            followed += 1
            if command.startswith("cd "):
                folder = (folder / command.removeprefix("cd ")).resolve()
                continue
            lines = (r"(.*\n)*?" if line == "..." else re.escape(f"{line}\n") for line in shown.splitlines())
            printed = run(command, folder)
            assert re.fullmatch("".join(lines), printed), f"{command} printed:\n{printed}"
    assert followed == 15


@pytest.mark.parametrize(("name", "tests"), [("README.md", 3), ("README.zh.md", 2)])
def test_the_example_tests_pass(tmp_path, name, tests):
    for capture, folder in (("baseline", "unfused"), ("add-norm", "fused")):
        shutil.copytree(DEMO / f"made-up-{capture}", tmp_path / "profiles" / folder)
    [code] = re.findall(r"```python\n(import pytest.*?)```", (PROJECT / name).read_text("utf-8"), re.DOTALL)
    (tmp_path / "test_example.py").write_text(code, encoding="utf-8")
    assert f" {tests} passed" in run("pytest --fusion-profile=profiles -m 'not fusion_builtin'", tmp_path)
