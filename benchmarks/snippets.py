"""Paste every call and removal of the plan into small public models, and count those that are right.

    python benchmarks/snippets.py [-v] [MODEL ...]

Each model runs on the simulated NPU, in fp32 and in bf16. An item counts as right if all its snippets give
the values of the code that they replace, and the gradients where the model trains.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch

from observing import observe
from pasting import faults
from small_models import MODELS


def with_a_recording(observed, **settings):
    """For each item, its faults."""
    for item in observed.items(**settings):
        yield item, sorted({fault for site in item.site_snippets for fault in faults(site.snippet, observed)})


def without_a_recording(observed, **settings):
    """For each item, its faults when its variables are given the values that the recording has for them.

    None for an item whose sites the recording does not bear out, so that there is no code to compare with.
    """
    recorded = [(item, site) for item in observed.items(**settings) for site in item.site_snippets]
    for item in observed.items(recorded=False, **settings):
        pairs = [
            (site.snippet, like.snippet)
            for site in item.site_snippets
            for other, like in recorded
            if _is_same_change(item, other) and _is_same_site(item, site.rows, like.rows)
        ]
        found = {
            fault
            for snippet, like in pairs
            for fault in faults(
                snippet, observed, bound_like=like, variables=_as_a_user(snippet, like, observed)
            )
        }
        yield item, sorted(found) if pairs else None


def _is_same_change(item, other):
    return item.title == other.title or all(each.title.endswith("the attention") for each in (item, other))


def _is_same_site(item, rows, others):
    """They may differ in the copies that they hold. Packed MatMuls hold none."""
    return rows == others if item.call == "torch.nn.functional.linear" else rows[-1] == others[-1]


def _as_a_user(snippet, like, observed):
    """The variables that the conditions ask for, where the recorded snippet has no use for them."""

    def variables(names):
        given = {"dropout": 0, "ignore_index": -100, "alpha": 1, "beta": 1, "bias_factor": 1}
        given = {name: value for name, value in given.items() if name not in names}
        if "factor" not in names and "scale" in names:
            given["factor"] = 1 + names["scale"]
        if "None if mask is None" in snippet.code:
            given["mask"] = _hidden_keys(names, like)
        # A weight is asked for as nn.Linear holds it.
        transposed = [name for name in names if f"{name}.t()" in like.setup and "packed_weight" in like.setup]
        transposed += ["weight"] * ("weight is [in, out]" in like.code)
        return given | {name: names[name].t() for name in transposed}

    return variables


def _hidden_keys(names, like):
    if "causal" in like.code:
        length = max(names["q"].shape[1:3])
        return torch.ones(length, length, dtype=torch.bool).triu(1)
    if "mask" not in names:
        return None
    return ~names["mask"] if names["mask"].dtype == torch.bool else names["mask"] != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument(
        "-v", action="store_true", help="show the snippet and conditions of what is not right"
    )
    options, counts = parser.parse_args(), Counter()
    for name in options.models:
        for dtype in (torch.float32, torch.bfloat16):
            with tempfile.TemporaryDirectory() as folder:
                observed = observe(MODELS[name](dtype=dtype), Path(folder))
                for check in (with_a_recording, without_a_recording):
                    for item, found in check(observed):
                        outcome = "not borne out" if found is None else "differs" if found else "right"
                        counts[check.__name__.replace("_", " "), outcome] += 1
                        if outcome != "right":
                            print(f"{name}, {dtype}, {check.__name__}: {item.title}: {outcome} {found or ''}")
                        if outcome != "right" and options.v:
                            print(item.row_matrix[0].tolist(), item.snippet, *item.conditions, sep="\n")
    for (check, outcome), count in sorted(counts.items()):
        print(f"{check}: {count} {outcome}")


if __name__ == "__main__":
    main()
