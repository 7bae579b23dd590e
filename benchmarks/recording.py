"""What a recording costs, and what it gains, on models whose dataflow is known.

    python benchmarks/recording.py FOLDER [--runs N]

FOLDER is that of recognition.py. Its models.py has `one_step(name)`, which yields a call that runs one step
of the subfolder's model on fake tensors. Each ratio is of CPU times, the median of runs taken in turn.
"""

from __future__ import annotations

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

from pytest_fusionscope.api import analyze, record_dataflow

from large_captures import repeated
from measure import compare, script
from recognition import score

ROWS = 100_000


def step_ratio(one_step, name: str, path: Path, runs: int) -> float:
    def timed(call) -> float:
        began = time.process_time()
        call()
        return time.process_time() - began

    with one_step(name) as step:

        def recorded():
            with record_dataflow(path):
                step()

        # The first step fills the fake tensors' cache, and leaves gradients that later steps add to.
        step()
        plain, slower = zip(*((timed(step), timed(recorded)) for _ in range(runs)), strict=True)
    with one_step(name) as step, record_dataflow(path):
        step()
    return median(slower) / median(plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    one_step = runpy.run_path(str(options.folder / "models.py"))["one_step"]
    models = [path.parent for path in sorted(options.folder.glob("*/links.json"))]
    with tempfile.TemporaryDirectory() as scratch:
        for model in models:
            path = Path(scratch, f"{model.name}.json")
            ratio = step_ratio(one_step, model.name, path, options.runs)
            items, false, shares = score(model, path)
            print(
                f"{model.name}: a recorded step takes {ratio:.2f}x (3x at most), "
                f"{analyze(model, dataflow=path).captures[0].aligned_pct:.1f}% aligned, "
                f"{len(false)} of {len(items)} items false"
                + "".join(f", {name} {share:.0%}" for name, share in shares.items())
            )
        largest = max(models, key=lambda model: (model / "kernel_details.csv").stat().st_size)
        repeated(largest / "kernel_details.csv", Path(scratch, "large"), ROWS)
        plain = [script("fusionscope"), "analyze", "large"]
        commands = {"analyze": plain, "with a recording": [*plain, "--dataflow", f"{largest.name}.json"]}
        compare(f"{largest.name}, {ROWS:,} rows", commands, scratch, options.runs, {"with a recording": 1.5})


if __name__ == "__main__":
    main()
