"""Score the advice on captures whose dataflow is known.

    python benchmarks/recognition.py FOLDER [--list]

Each subfolder holds kernel_details.csv, links.json (every true [writer, reader] pair of data rows) and
functions.txt (the function that launched each row). An item is a unit, or a ready-made operator that fits.

- An item is false if any site's kernels do not hang together, through results or a shared input, or if a
  path leaves the site and comes back.
- An operator's share is the time of its function's kernels that lies in items which name the right
  ready-made operator, over all the time of those kernels. It is averaged over the captures that have it.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from pytest_fusionscope.api import analyze

# The functions of each operator, and the ready-made operators that are right for it.
OPERATORS = {
    "RMSNorm": (r"RMSNorm\.(forward|_norm)|T5LayerNorm\.forward", r"RmsNorm"),
    "GELU": (r"(New|Fast|Quick)GELUActivation\.forward", r"Gelu|FusedMatMul"),
    "attention": (r"eager_attention_forward", r"Attention"),
    "RoPE": (r"apply_rotary_(pos_)?emb|rotate_half|rotate_every_two", r"Rotary|Rope"),
}
BACKWARD = " (backward)"


class Truth:
    def __init__(self, folder: Path) -> None:
        self.writers: dict[int, set[int]] = defaultdict(set)
        for writer, reader in json.loads((folder / "links.json").read_text()):
            self.writers[reader].add(writer)
        self.functions = (folder / "functions.txt").read_text().split("\n")
        with (folder / "kernel_details.csv").open(newline="") as file:
            self.durations_us = [float(row["Duration(us)"]) for row in csv.DictReader(file)]

    def is_real(self, site: list[int]) -> bool:
        touched = {row: {row, *self.writers[row]} for row in site}
        joined = touched.pop(site[0])
        while linked := [row for row, rows in touched.items() if rows & joined]:
            joined = joined.union(*map(touched.pop, linked))
        inside, downstream = set(site), set()
        for row in range(min(site), max(site) + 1):
            if row in inside and self.writers[row] & downstream:
                return False
            if row not in inside and self.writers[row] & (inside | downstream):
                downstream.add(row)
        return not touched


def items_of(folder: Path, recording: Path | None = None) -> list[dict]:
    """With a recording, the plan's items are scored too."""
    [capture] = analyze(folder / "kernel_details.csv", dataflow=recording).to_json()["captures"]
    units = [unit for block in capture["blocks"] for unit in block["units"]]
    operators = [each for block in capture["blocks"] for each in block["operators"] if each["operator"]]
    return units + [each for each in operators if not each["unit"]] + (capture["plan"] if recording else [])


def score(folder: Path, recording: Path | None = None) -> tuple[list[dict], list[dict], dict[str, float]]:
    """All items, the false ones with only their false sites, and each operator's share."""
    truth, items = Truth(folder), items_of(folder, recording)
    checked = (item | {"rows": [site for site in item["rows"] if not truth.is_real(site)]} for item in items)
    shares = {}
    for name, (function, operator) in OPERATORS.items():
        right = [item for item in items if re.search(operator, item["operator"] or "")]
        named = {row for item in right for site in item["rows"] for row in site}
        for suffix in ("", BACKWARD):
            times_us = {
                row: truth.durations_us[row]
                for row, text in enumerate(truth.functions)
                if re.search(function, text) and text.endswith(BACKWARD) == bool(suffix)
            }
            if times_us:
                shares[name + suffix] = sum(times_us[row] for row in named & times_us.keys()) / sum(
                    times_us.values()
                )
    return items, [item for item in checked if item["rows"]], shares


def score_all(root: Path) -> tuple[float, dict[str, float]]:
    """The share of items that are false, and each operator's mean share."""
    scores = [score(path.parent) for path in sorted(root.glob("*/links.json"))]
    names = sorted({name for _, _, shares in scores for name in shares})
    means = {name: fmean(shares[name] for _, _, shares in scores if name in shares) for name in names}
    return sum(len(false) for _, false, _ in scores) / sum(len(items) for items, _, _ in scores), means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="list each false item")
    options = parser.parse_args()
    if not (found := sorted(options.folder.glob("*/links.json"))):
        parser.error(f"no subfolder of {options.folder} holds a links.json")
    for path in found:
        items, false, shares = score(path.parent)
        listed = "".join(f", {name} {share:.0%}" for name, share in shares.items())
        print(f"{path.parent.name}: {len(false)} of {len(items)} items false{listed}")
        for item in false if options.list else ():
            print(f"  {'+'.join(item['members'])} at {item['rows'][0]}")
    false_share, means = score_all(options.folder)
    print(f"all: {false_share:.1%} false" + "".join(f", {name} {share:.0%}" for name, share in means.items()))


if __name__ == "__main__":
    main()
