"""Measure reviews and guards as classifiers, on seeded changes to real steps.

Each pair of arms differs by one good fusion, and by one harmful or harmless change.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from pytest_fusionscope.api import load, review
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
import mutating


def guard_fails(before, after, *, time):
    """With a record that is written on `before`."""
    workspace = Workspace({})
    [old], [new] = workspace.captures(before), workspace.captures(after)
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "record.json")
        Guard(workspace, old).write_record(record)
        return bool(Guard(workspace, new).regressions_since(record, time=time))


def trial(step, change, seed):
    """The review, and whether the timed guard fails."""
    with tempfile.TemporaryDirectory() as scratch:
        before, after, changed = mutating.write_arms(Path(scratch), step, change, seed)
        arms = load(before), load(after)
        old, new = ([each for each in arm if each.root.name == changed] for arm in arms)
        return review(*arms), guard_fails(old, new, time=True)


def measure(steps, each, first_seed):
    counts = defaultdict(Counter)
    for change in (*mutating.COSTS_TIME, *mutating.CHANGES_WORK, *mutating.HARMLESS):
        is_harmful, own = change not in mutating.HARMLESS, counts[change.__name__.replace("_", " ")]
        for seed, name in zip(range(first_seed, first_seed + 10 * each), itertools.cycle(steps)):
            try:
                result, guarded = trial(steps[name], change, seed)
            except mutating.NotApplicable:
                continue
            own.update({"trials": 1, "review fails": not result.holds, "timed guard fails": guarded})
            if result.holds == is_harmful or guarded != is_harmful:
                causes = [each.reason for each in result.reviews if not each.closes] or str(
                    result
                ).splitlines()
                print(
                    f"  {change.__name__}, {name}, seed {seed}: review {result.holds}, "
                    f"guard {not guarded}: {causes[0][:200]}",
                    flush=True,
                )
            if own["trials"] == each:
                break
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captures", nargs="+", type=Path, help="kernel_details.csv files with shapes")
    parser.add_argument("--each", type=int, default=30, help="trials of each change")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    real = {str(path): mutating.first_step(path) for path in args.captures}
    for change, own in measure(real, args.each, args.seed).items():
        print(f"{change:22}", ", ".join(f"{what} {count}" for what, count in own.items()))
