"""Review real traces of public models on this CPU: reruns, and the changes that the plan advises.

Each trace is collected in a process of its own, as two runs of a CI job are. Like live.py, it needs
LD_PRELOAD=libtcmalloc_minimal.so.4.
"""

import argparse
import multiprocessing
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

from mutations import guard_fails

from pytest_fusionscope.api import analyze, collect, review

from live_models import MODELS

NAMES = ("gpt2", "llama", "bert, training")


def _collect(name, folder, operators):
    model = MODELS[name]()
    for operator in operators:
        model.edits[operator]()
    collect(model.step, folder, steps=7, warmup=5)


def collected(name, folder, operators=()):
    if not (folder / "fusion_collected.json").exists():
        child = multiprocessing.get_context("spawn").Process(target=_collect, args=(name, folder, operators))
        child.start()
        child.join()
    return folder


def reruns(name, folder, pairs):
    counts = Counter()
    for before, after in pairwise(collected(name, folder / f"run{run}") for run in range(pairs + 1)):
        result = review(before, after)
        counts["pairs"] += 1
        counts["a fusion is reported"] += bool(result.reviews)
        counts["the default guard fails"] += guard_fails(before, after, time=False)
        counts["the timed guard fails"] += guard_fails(before, after, time=True)
        counts["the step is called slower"] += str(result).startswith("the step got slower")
    return counts


def advised(name, folder):
    before = collected(name, folder / "run0")
    [capture] = analyze(before).captures
    operators = [item.operator for item in capture.plan if item.operator in MODELS[name]().edits]
    result = review(before, collected(name, folder / "changed", tuple(dict.fromkeys(operators))))
    print(f"\n{name}, with {', '.join(dict.fromkeys(operators))}: {str(result).splitlines()[0]}")
    for each in result.reviews:
        saved_ms = (each.before_us - each.after_us) * max(each.sites) / 1000
        print(f"  {each.verdict}, {each.work} work, {saved_ms:.1f} ms a step: {each.title[-90:]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7, help="of reruns, for each model")
    parser.add_argument("--keep", type=Path, help="a folder for the traces, which a later run uses again")
    args, totals = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for model in NAMES:
            home = (args.keep or Path(scratch)) / model.split(",")[0]
            advised(model, home)
            totals.update(reruns(model, home, args.pairs))
    print("\nReruns of unchanged code")
    for what, count in totals.items():
        print(f"  {what}: {count}")
