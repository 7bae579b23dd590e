import pkgutil
from importlib import import_module

import pytest

import pytest_fusionscope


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
        import_module(module.name)


@pytest.fixture
def run(pytester, everything_imported):
    """In this process, except under xdist, whose runs are about processes."""

    def run_pytest(*arguments):
        arguments = ("-p", "no:hypothesispytest", *arguments)
        if "-n" in arguments:
            return pytester.runpytest_subprocess(*arguments, timeout=120)
        return pytester.runpytest_inprocess(*arguments)

    return run_pytest
