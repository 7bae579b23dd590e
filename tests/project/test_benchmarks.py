"""The manual's figures name their scripts, which must run as they stand."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("script", ["mutations", "live_reviews", "snippets", "task_coverage"])
def test_a_script_finds_the_fixtures_without_pytest(script):
    done = subprocess.run(
        [sys.executable, BENCHMARKS / f"{script}.py", "--help"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout[:6]) == (0, "usage:"), done.stderr
