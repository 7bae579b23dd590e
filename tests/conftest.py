import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from pytest_fusionscope.cli import main as fusionscope

from support import PROJECT

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=60,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def captures():
    """Real captures, which the project does not hold. See docs/development.md."""
    folder = Path(os.environ.get("FUSIONSCOPE_CAPTURES", PROJECT.parent / "shared" / "captures"))
    if not (folder / "index.tsv").is_file():
        pytest.skip("no real captures: set FUSIONSCOPE_CAPTURES to their folder")
    return folder


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        parsed = json.loads(self.out)
        assert parsed["schema"] == 1
        return parsed


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a command's `main` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, main=fusionscope.main):
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
