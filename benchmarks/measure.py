"""Time whole processes. Each figure is the median of several runs, taken in turn with its rivals'."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def script(name):
    return str(Path(sys.executable).with_name(name))


def run_once(command, cwd):
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"exit {process.returncode}: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1024)  # Linux reports KiB


def compare(title, commands, cwd, runs):
    """Print each command's cost, and its time as a ratio of the first one's."""
    rounds = [[run_once(command, cwd) for command in commands.values()] for _ in range(runs)]
    costs = [Cost(*map(median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]
    print(f"\n{title}")
    for name, cost in zip(commands, costs, strict=True):
        ratio = cost.seconds / costs[0].seconds
        print(f"  {name:34} {cost.seconds:8.3f} s {cost.mebibytes:7.0f} MiB {ratio:7.2f}x", flush=True)
