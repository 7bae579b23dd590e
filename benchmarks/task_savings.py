"""Put the saving that a task measures on this CPU beside the saving of the same change in the whole model.

    LD_PRELOAD=libtcmalloc_minimal.so.4 python benchmarks/task_savings.py [--models NAME ...] [--pairs N]

The models and their edits are those of live.py. It uses one thread, and both sides read the process's CPU
time, since on a shared machine a long step is interrupted far more often than a short task.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import pytest
import torch

from pytest_fusionscope.api import analyze, collect, write_tasks
from pytest_fusionscope.api.tasks import task_checks
from pytest_fusionscope.tasks.timing import median_interval

from live import milliseconds
from live_models import MODELS


def saved_by_the_task(files):
    """In milliseconds. A slower candidate fails its test, and that figure is wanted too."""
    checks, total = task_checks("cpu", lambda text: None, pytest.skip), 0.0
    for task in map(runpy.run_path, files):
        total += checks.measure(task["candidate"], task["reference"], task["CASES"])["candidate"].saved_us
    return total / 1000


def saved_in_the_model(unchanged, changed, pairs):
    for _ in range(3):
        changed(), unchanged()
    differences = []
    for number in range(pairs):
        order = (unchanged, changed) if number % 2 else (changed, unchanged)
        times = {step: milliseconds(step) for step in order}
        differences.append(times[unchanged] - times[changed])
    return median(differences), *median_interval(differences)


def measure(name, folder, pairs):
    unchanged = MODELS[name]()
    profile = collect(unchanged.step, folder / "profile", steps=5, warmup=5)
    [capture] = analyze(profile).captures
    print(f"{name}: a step of {capture.step.period_us / 1000:.0f} ms", flush=True)
    for item, task in zip(capture.plan, write_tasks(profile, folder / "tasks").tasks, strict=True):
        if unchanged.edits.pop(item.operator, None):
            changed = MODELS[name]()
            changed.edits[item.operator]()
            alone = saved_by_the_task([task.file, *task.more_files])
            whole, low, high = saved_in_the_model(unchanged.step, changed.step, pairs)
            print(
                f"  {item.operator:26} plan {item.likely_us / 1000:6.1f} ms, task {alone:6.1f}, "
                f"model {whole:6.1f} ({low:.1f} to {high:.1f}), task against model {alone / whole - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--pairs", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    time.perf_counter = time.process_time
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, Path(scratch), args.pairs)
