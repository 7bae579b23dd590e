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
    cpu_seconds: float
    mebibytes: float


def script(name):
    return str(Path(sys.executable).with_name(name))


def run_once(command, cwd):
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    # A review that does not pass has still done all its work.
    if process.returncode not in ((0, 1) if "review" in command else (0,)):
        sys.exit(f"exit {process.returncode}: {' '.join(map(str, command))}")
    # Linux reports KiB.
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def compare(title, commands, cwd, runs, targets=None, *, elapsed=False):
    """Print each command's cost, and its ratios to the first. `targets` bound the CPU or `elapsed` one."""
    rounds = [[run_once(command, cwd) for command in commands.values()] for _ in range(runs)]
    costs = [Cost(*map(median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]
    print(f"\n{title}")
    for name, cost in zip(commands, costs, strict=True):
        ratio, target = cost.cpu_seconds / costs[0].cpu_seconds, (targets or {}).get(name)
        bounded = cost.seconds / costs[0].seconds if elapsed else ratio
        print(
            f"  {name:32} CPU {cost.cpu_seconds:7.2f} s {ratio:6.2f}x   "
            f"elapsed {cost.seconds:7.2f} s {cost.seconds / costs[0].seconds:6.2f}x {cost.mebibytes:7.0f} MiB"
            + (f"   {'within' if bounded <= target else 'OVER'} {target}x" if target else ""),
            flush=True,
        )
