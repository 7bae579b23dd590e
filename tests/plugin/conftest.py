import pytest


@pytest.fixture
def run(pytester):
    """In this process, except under xdist, whose runs are about processes."""

    def run_pytest(*arguments):
        arguments = ("-p", "no:hypothesispytest", *arguments)
        if "-n" in arguments:
            return pytester.runpytest_subprocess(*arguments, timeout=120)
        return pytester.runpytest_inprocess(*arguments)

    return run_pytest
