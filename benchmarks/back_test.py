"""Score the benefit models on before/after pairs that others measured.

    python benchmarks/back_test.py FOLDER [--list]

FOLDER holds pairs/ (with index.tsv) and captures/. A pair's prediction is the review's, or the plan's
where the review has none for the same kernels. A fused kernel that came out slower counts as a miss.
A pair with no figure is not scored. L1 needs the device's peaks, which no pair records.
"""

from __future__ import annotations

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pytest_fusionscope.api import analyze, review

ROUGH = "durations"
CAPTURED = [
    ("swiglu-prefill-unfused", "swiglu-prefill-fused-cann", {}),
    ("swiglu-prefill-unfused-run2", "swiglu-prefill-fused-triton", {}),
    ("swiglu-decode-unfused", "swiglu-decode-fused-cann", {}),
    ("swiglu-decode-unfused-run2", "swiglu-decode-fused-triton", {}),
    ("rmsnorm-level0-unfused", "rmsnorm-level0-fused", {}),
    ("add4-b1-unfused", "add4-b1-fused", {"replaced": "Add+Add+Add", "fused": "add_kernel"}),
]


class Trial(NamedTuple):
    """Microseconds a site."""

    name: str
    measured: float
    low: float
    high: float
    likely: float
    by: str


class Score(NamedTuple):
    pairs: int
    held: int
    # The largest top of a range, over its bottom.
    widest: float
    median_error_pct: float
    above_the_top: int


def trials(folder: Path, model: str) -> Iterator[Trial]:
    with (folder / "pairs" / "index.tsv").open(encoding="utf-8", newline="") as file:
        listed = list(csv.DictReader(file, delimiter="\t"))
    for row in listed:
        pair = folder / "pairs" / row["name"]
        found = review(pair / "before", pair / "after", model=model).to_json()["reviews"][0]
        if "+".join(found["replaced"]) == row["members"] and found["predicted_us"]:
            yield _reviewed(row["name"], float(row["saved_us"]), found)
            continue
        [capture] = analyze(pair / "before", model=model).captures
        # What follows packed MatMuls stays, so it is no member of their item.
        chains = (row["members"], row["members"].rsplit("+", 1)[0])
        for item in (item for item in capture.plan if "+".join(item.members) in chains):
            sites = item.sites / capture.step.count
            figures = (time / sites for time in (*item.saved_us, item.likely_us))
            yield Trial(row["name"], float(row["saved_us"]), *figures, item.estimated_by)
    for before, after, named in CAPTURED:
        arms = (folder / "captures" / name for name in (before, after))
        [found] = review(*arms, model=model, **named).to_json()["reviews"]
        yield _reviewed(after, found["before_us"] - found["after_us"], found)


def _reviewed(name: str, measured: float, found: dict) -> Trial:
    return Trial(name, measured, *found["predicted_us"], found["likely_us"], found["estimated_by"])


def score(tried: list[Trial]) -> Score:
    return Score(
        len(tried),
        sum(each.low <= each.measured <= each.high for each in tried),
        round(max(each.high / each.low for each in tried if each.low), 2),
        100 * median(abs(each.likely - each.measured) / abs(each.measured) for each in tried),
        sum(each.measured > each.high for each in tried),
    )


def by_model(folder: Path) -> dict[str, list[Trial]]:
    """The default is L0+, and durations where a pair has no counters."""
    default = list(trials(folder, "L0+"))
    return {
        "default": default,
        "L0+": [each for each in default if each.by != ROUGH],
        "L0": [each for each in trials(folder, "L0") if each.by != ROUGH],
        ROUGH: list(trials(folder, ROUGH)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="show each pair under the default")
    args = parser.parse_args()
    tried = by_model(args.folder)
    for each in tried["default"] if args.list else ():
        print(
            f"{each.name:30}{each.measured:10.2f} in {each.low:.2f}-{each.high:.2f}, "
            f"likely {each.likely:.2f}, {each.by}"
        )
    print(
        "| Model | Pairs | Held | Top over bottom | Median error | Above the top |\n|---|---|---|---|---|---|"
    )
    for model, own in tried.items():
        s = score(own)
        print(
            f"| {model} | {s.pairs} | {s.held} | {s.widest:.1f} | {s.median_error_pct:.0f}% | "
            f"{s.above_the_top} |"
        )


if __name__ == "__main__":
    main()
