import json
import os
import pkgutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import pytest_fusionscope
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
def outside_data():
    """Finds a folder of the data that the project does not hold, or skips. See docs/development.md."""

    def find(name):
        folder = Path(os.environ.get("FUSIONSCOPE_DATA", PROJECT.parent / "shared")) / name
        if not folder.is_dir():
            pytest.skip(f"no {name}: set FUSIONSCOPE_DATA to the folder that holds it")
        return folder

    return find


@pytest.fixture(scope="session")
def captures(outside_data):
    return outside_data("captures")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def everything_imported():
    """pytester unloads whatever a run imports, and NumPy, pandas and pyarrow cannot be loaded twice."""
    for name in (
        "numpy.ma",
        "pandas",
        "pyarrow.parquet",
        "pyarrow.dataset",
        "pandas.io.parquet",
        "charset_normalizer",
    ):
        import_module(name)
    for module in pkgutil.walk_packages(pytest_fusionscope.__path__, "pytest_fusionscope."):
        with suppress(ModuleNotFoundError):  # the recorder needs torch, which is optional
            import_module(module.name)


@pytest.fixture
def pytester(everything_imported, pytester):
    return pytester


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
    monkeypatch.setenv("FUSIONSCOPE_TRACEBACK", "1")

    def run(*arguments, main=fusionscope.main):
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
