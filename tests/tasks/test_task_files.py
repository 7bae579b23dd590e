"""`fusionscope tasks` without a recording, which needs no torch."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import analyze, write_tasks
from pytest_fusionscope.tasks.wrapping import wrapped

from support import DEMO

BASELINE = DEMO / "made-up-baseline"
NORM = Path("tasks/test_call_npu_add_rms_norm.py")


def test_each_item_has_a_task_in_the_plans_order(command):
    tasks = command("tasks", BASELINE, "--json").json["tasks"]
    plan = analyze(BASELINE).captures[0].plan
    assert [(each["title"], each["kind"]) for each in tasks] == [(each.title, each.kind) for each in plan]
    assert sorted(Path(each["file"]) for each in tasks) == sorted(Path("tasks").iterdir())
    assert not any(each["has_reference"] for each in tasks)
    assert all("A recording would supply the reference" in each["reason"] for each in tasks)
    assert write_tasks(BASELINE, "tasks").to_json()["tasks"] == tasks


def test_a_task_has_its_cases_and_the_snippet(command):
    command("tasks", BASELINE)
    text = NORM.read_text()
    # Two sites in each of six layers, which read the two addends and the norm's weight.
    assert "calls=12," in text
    assert len(re.findall(r"x\d=Input\(", text)) == 3
    assert "    # y, _, residual = torch_npu.npu_add_rms_norm(x, residual, weight, eps)" in text
    defined = {node.name for node in ast.parse(text).body if hasattr(node, "name")}
    assert defined >= {"get_inputs", "reference", "candidate", "Model", "get_init_inputs", "test_speed"}


def test_the_reports_name_the_files_that_are_written(command):
    names = [Path(each["file"]).name for each in command("tasks", BASELINE, "--json").json["tasks"]]
    printed = command("analyze", BASELINE, "--verbose", "--out", "report").out
    markdown = Path("report/fusion_plan.md").read_text().replace("\\", "")
    for text in (printed, markdown, Path("report/fusion_scope.html").read_text()):
        assert re.findall(r"test_\w+\.py", text) == names


def test_an_edited_task_is_kept_and_an_untouched_one_is_renewed(command):
    command("tasks", BASELINE)
    mine = NORM.read_text().replace("raise NotImplementedError", "return inputs[0]")
    NORM.write_text(mine)
    again = command("tasks", BASELINE, "--json").json
    assert (again["kept"], again["new_versions"], NORM.read_text()) == ([str(NORM)], [], mine)

    before = {path: path.read_text() for path in Path("tasks").iterdir()}
    changed = command("tasks", BASELINE, "--model", "L0", "--json").json
    assert (changed["new_versions"], NORM.read_text()) == ([f"{NORM}.new"], mine)
    assert any(path.read_text() != text for path, text in before.items())

    Path(f"{NORM}.new").write_text("mine too")
    assert command("tasks", BASELINE, "--model", "L0", "--json").json["new_versions"] == [f"{NORM}.new.new"]
    assert Path(f"{NORM}.new").read_text() == "mine too"


@pytest.mark.parametrize("content", [b"", b"print(1)\n", b"\xff\xfe"])
def test_a_file_that_we_did_not_write_is_kept(command, content):
    NORM.parent.mkdir()
    NORM.write_bytes(content)
    assert f"kept {NORM}" in command("tasks", BASELINE).out
    assert NORM.read_bytes() == content


def test_the_task_of_an_item_that_is_done_is_named_and_stays(command):
    command("tasks", BASELINE)
    Path("tasks/test_mine.py").write_text("")
    assert command("tasks", DEMO / "made-up-add-norm", "--json").json["stale"] == [str(NORM)]
    assert NORM.exists()


def test_of_several_captures_it_says_which_it_took(command):
    assert "of the 3 captures, these are for made-up-matmul-gelu" in command("tasks", DEMO).out


def test_bad_input_is_named(command):
    Path("file").write_text("mine")
    assert "file is a file; name a folder" in command("tasks", BASELINE, "--out", "file").err
    assert command("tasks", "nowhere").status == 2
    assert (Path("file").read_text(), Path("tasks").exists()) == ("mine", False)
    with pytest.raises(FusionscopeError, match="is not a path"):
        write_tasks(BASELINE, None)


@pytest.mark.parametrize("name", ['"""; raise SystemExit; """', "a\\", "a\rraise SystemExit #", "a\u202eb"])
def test_a_kernels_name_stays_text(command, name):
    def statements(capture, out):
        tasks = command("tasks", capture, "--out", out, "--json").json["tasks"]
        [file] = [each["file"] for each in tasks if each["kind"] == "build" and "Slice" in each["title"]]
        assert re.fullmatch(r"[a-z0-9_]+\.py", Path(file).name)
        text = Path(file).read_text("utf-8")
        assert text.replace("\n", "").isprintable()
        tree = ast.parse(text)
        return list(map(type, tree.body)), {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    shutil.copytree(BASELINE, "edited")
    table = Path("edited/kernel_details.csv")
    cell = '"' + f"Slice {name}".replace('"', '""') + '"'
    table.write_bytes(table.read_bytes().replace(b",Slice,Slice,", f",Slice,{cell},".encode()))
    assert statements("edited", "other") == statements(BASELINE, "plain")


def test_it_runs_without_torch(tmp_path):
    code = (
        "import sys; sys.modules['torch'] = None; from pytest_fusionscope.cli import main; exit(main.main())"
    )
    subprocess.run([sys.executable, "-c", code, "tasks", BASELINE, "--out", tmp_path], check=True)
    assert (tmp_path / NORM.name).exists()


@pytest.mark.parametrize(
    "line",
    [
        f"return {', '.join(f'result_{n}' for n in range(20))}",
        f"y = x{'.reshape(-1, 64).transpose(0, 1)' * 5}",
        f"y = f({', '.join(repr('a, (b') for _ in range(20))})",
        f"y = [{'first + ' * 12}second for first, second in pairs]",
        f"y = g({'long_name + ' * 12}1) * x[1:, 2]",
    ],
)
def test_a_long_line_is_broken_and_means_the_same(line):
    code = f"def f():\n    {line}"
    assert wrapped(code).count("\n") > 1
    assert ast.dump(ast.parse(wrapped(code))) == ast.dump(ast.parse(code))


def test_a_real_capture(command, captures):
    tasks = command("tasks", captures / "llm-train-rank0", "--json").json["tasks"]
    assert all(each["file"] for each in tasks if each["kind"] == "build")
    assert all(each["file"] or each["reason"] for each in tasks)
    for path in Path("tasks").iterdir():
        ast.parse(path.read_text())
