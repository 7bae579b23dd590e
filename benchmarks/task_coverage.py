"""Write the tasks of small public models, and check each against the model's own tensors.

    python benchmarks/task_coverage.py [--out DIR] [--traced] [--schema-1] [MODEL ...]

Each model runs in bf16 on the simulated NPU, or with --traced under torch.profiler on this CPU. For every
file it asks whether the reference gives the tensors that the model had at each of its sites, whether its
tests pass, and whether they fail once a result is scaled by 1.1. A build's candidate is its reference.
"""

from __future__ import annotations

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch

from pytest_fusionscope.api import import_vendor
from pytest_fusionscope.api.tasks import task_checks
from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.contracts.oracles import said
from pytest_fusionscope.dataflow.recording.replay import Replay
from pytest_fusionscope.tasks.checks import is_unwritten
from pytest_fusionscope.tasks.program import Program
from pytest_fusionscope.tasks.writing import TaskWriter

from observing import observe

_SINCE_SCHEMA_2 = (
    "constants",
    "lengths",
    "lost",
    "argument",
    "item",
    "value",
    "bounds",
    "needs_gradient",
    "exposed",
)


def to_schema_1(recording: Path) -> None:
    data = json.loads(recording.read_text())
    for operator in data["operators"]:
        for entry in (operator, *operator["inputs"], *filter(None, operator["outputs"])):
            for key in _SINCE_SCHEMA_2:
                entry.pop(key, None)
    recording.write_text(json.dumps(data | {"schema": 1}))


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def against_the_model(reference, writer, variant, observed) -> str:
    """The model's tensors are the copies that `observe` took as it ran. No operator is replayed."""
    held, worst = Replay(observed.operators, (), observed.memory.__getitem__), "same bits"
    for occurrence in variant.occurrences:
        program = Program(writer.recorded.memory, occurrence)
        inputs = [held.value(each.tensor) for each in program.inputs] or [torch.zeros(1)]
        with torch.no_grad():
            results = listed(reference(*inputs))
        for got, tensor in zip(results, program.results.values(), strict=True):
            wanted = held.value(tensor)
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return "other values"
            if torch.equal(got, wanted):
                continue
            is_open = any(
                each.short_name in ("topk", "sort")
                for each in map(observed.operators.__getitem__, program.site)
            )
            if is_open and torch.equal(got.flatten().sort().values, wanted.flatten().sort().values):
                worst = "same but for an order that the model leaves open"
                continue
            if (
                not got.is_floating_point()
                or (got - wanted).norm() > torch.finfo(got.dtype).eps * wanted.norm()
            ):
                return "other values"
            worst = "same but for rounding"
    return worst


def scaled(function, number):
    def wrong(*inputs):
        results = listed(function(*inputs))
        return (
            *results[:number],
            (results[number].double() * 1.1).to(results[number].dtype),
            *results[number + 1 :],
        )

    return wrong


def spoilt_results(task, **options):
    """For each result, whether the test of the values notices that it was scaled."""
    checks, case = task_checks(None, lambda text: None, pytest.skip), task["CASES"][0]
    candidate = task["reference"] if is_unwritten(task["candidate"]) else task["candidate"]
    checks.assert_values(candidate, task["reference"], case, **options)
    for number, result in enumerate(listed(task["reference"](*(each.detach() for each in case.tensors())))):
        if not (result.dtype.is_floating_point and result.double().nan_to_num(0, 0, 0).any()):
            continue
        try:
            checks.assert_values(scaled(candidate, number), task["reference"], case, **options)
            yield False
        except AssertionError:
            yield True


def check(name, observed, folder, counts, **settings) -> None:
    workspace = Workspace({"dataflow": str(observed.recording), "min_step_pct": 0} | settings)
    workings = workspace.workings(*workspace.captures(observed.capture))
    writer = TaskWriter(workings, workspace.configuration, import_vendor)
    for task, pool in zip(writer.write(folder).tasks, writer.pools, strict=True):
        kind = "builds" if task.kind == "build" else "other items"
        counts[kind] += 1
        counts[f"{kind} with a whole task"] += task.reason is None
        if task.file is None:
            print(f"{name}: {task.title}: no task: {task.reason}")
            continue
        for file, variant in zip((task.file, *task.more_files), writer.variants(pool), strict=True):
            counts["files"] += 1
            if lacks := variant.no_reference or variant.no_candidate or variant.no_comparison:
                counts["files that lack something"] += 1
                print(f"{file}: {lacks}")
                continue
            loaded = runpy.run_path(file)
            outcome = against_the_model(loaded["reference"], writer, variant, observed)
            counts[f"references: {outcome}"] += 1
            try:
                noticed = list(spoilt_results(loaded, in_place=True, quantised=variant.is_quantised))
            except Exception as error:
                print(f"{file}: {outcome}; FAILS: {said(error)}")
                counts["files that fail as they are"] += 1
                continue
            counts["scaled results"] += len(noticed)
            counts["scaled results that fail"] += sum(noticed)
            if outcome == "other values" or not all(noticed):
                print(f"{file}: {outcome}, {noticed}")


def main() -> None:
    from small_models import MODELS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS)[:12])
    parser.add_argument("--out", type=Path, help="keep the tasks here")
    parser.add_argument("--traced", action="store_true")
    parser.add_argument(
        "--schema-1", action="store_true", help="take from each recording what schema 2 added"
    )
    options, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch, "tasks")
        for name in options.models:
            observed = observe(MODELS[name](), Path(scratch, name), traced=options.traced)
            if options.schema_1:
                to_schema_1(observed.recording)
            check(name, observed, out / name, counts)
        for what, count in sorted(counts.items()):
            print(f"{what}: {count}", flush=True)
        # Two models may have files of one name.
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "--import-mode=importlib", out], check=False
        )


if __name__ == "__main__":
    main()
