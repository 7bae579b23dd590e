"""The gate on a usual file, beside importing its parser; and on files past its budgets."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import compare, script

DEMO = Path(__file__).parents[1] / "fixtures" / "demo" / "made-up-baseline"
OVERSIZED = {
    "sparse table": "|a" * 2500 + "\n" + "|-" * 2500 + "\n" + "a\n" * 5000,
    "brackets": "[" * 400_000,
    "8 MB": "x" * 8_000_000,
}

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([script("fusionscope"), "analyze", DEMO, "--out", folder], check=True, capture_output=True)
    commands = {
        "import markdown_it": [sys.executable, "-c", "import markdown_it"],
        "check-fusion-scope": [script("check-fusion-scope"), "fusion_scope.md"],
    }
    compare("a usual file", commands, folder, runs=21)
    for name, text in OVERSIZED.items():
        Path(folder, "big.md").write_text(text)
        began = time.perf_counter()
        status = subprocess.run(
            [script("check-fusion-scope"), "big.md"], cwd=folder, capture_output=True
        ).returncode
        print(f"  {name}: exit {status} in {time.perf_counter() - began:.2f} s")
