"""Make each of the plan's calls in a public model on this CPU, and put its saving beside its estimate.

A change is timed without the profiler, in steps that alternate with unchanged ones, so that both meet the
same load on the machine. Run it with LD_PRELOAD=libtcmalloc_minimal.so.4. Under glibc's allocator, the faults
of new pages move a step by more than most changes do, and the profiler makes that worse.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import quantiles

from pytest_fusionscope.api import analyze, collect

from live_models import MODELS


def milliseconds(step):
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def saved_ms(unchanged, changed, pairs):
    """The three quartiles."""
    for _ in range(3):  # compiled code is built here
        changed()
    return quantiles([milliseconds(unchanged) - milliseconds(changed) for _ in range(pairs)])


def measure(name, folder, pairs):
    unchanged = MODELS[name]()
    [capture] = analyze(collect(unchanged.step, folder, steps=9, warmup=20)).captures
    print(f"\n{name}: a step of {capture.step.period_us / 1000:.0f} ms, {capture.aligned_pct:.1f}% aligned")
    for finding in capture.findings:
        print(f"  {finding.code}")
    for rank, item in enumerate(capture.plan, 1):
        if unchanged.edits.pop(item.operator, None):
            changed = MODELS[name]()
            changed.edits[item.operator]()
            lower, saved, upper = saved_ms(unchanged.step, changed.step, pairs)
            low, high = (end / 1000 for end in item.saved_us)
            print(
                f"  {rank}. {item.operator:26} estimated {low:6.1f} to {high:6.1f} ms, likely "
                f"{item.likely_us / 1000:6.1f}; measured {saved:6.1f} ({lower:.1f} to {upper:.1f}), "
                f"{'inside' if low <= saved <= high else 'OUTSIDE'}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pairs", type=int, default=25)
    args = parser.parse_args()
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(model, Path(scratch), args.pairs)
