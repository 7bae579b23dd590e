"""Flags, settings and written files, as the commands take them."""

import os
import shutil

import pytest

from support import DEMO

BASELINE = DEMO / "made-up-baseline"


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
    [
        ("modle = 1", "no setting 'modle'"),
        ('noise_sigmas = "2"', "must be a number"),
        ("=", "cannot read"),
        ("model = 'L9'", "one of L0, L0+, L1"),
        ("source = 3", "list of strings"),
        ("peak_tflops = inf", "above 0"),
        ("x = " + "[" * 5000, "cannot read"),
    ],
)
def test_bad_settings(command, tmp_path, line, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.fusionscope]\n{line}")
    result = command("analyze", BASELINE)
    assert (result.status, cause in result.err) == (2, True)


def test_jobs_change_no_result(command, tmp_path):
    shutil.copytree(DEMO, tmp_path / "job")
    (tmp_path / "job" / "kernel_details.csv").write_text("damaged")
    alone, spread = (command("analyze", "job", "--json", "--model", "L0", "--jobs", n) for n in (1, 2))
    assert spread == alone
    assert sorted(each["model"] or "error" for each in spread.json["captures"]) == ["L0", "L0", "L0", "error"]
    assert "--jobs must be 1 or more" in command("analyze", "job", "--jobs", 0).err


def test_a_worker_that_dies_is_an_error_that_names_the_remedy(command, tmp_path):
    shutil.copytree(DEMO, tmp_path / "job")
    (tmp_path / "pyproject.toml").write_text("[tool.fusionscope]\nextensions = ['dies.py']")
    (tmp_path / "dies.py").write_text(
        "import multiprocessing, os\n"
        "def fusionscope_patterns():\n"
        "    if multiprocessing.parent_process():\n"
        "        os._exit(9)\n"
    )
    assert command("analyze", "job", "--jobs", 1).status == 0
    result = command("analyze", "job", "--jobs", 2)
    assert (result.status, "give fewer --jobs" in result.err) == (2, True)
