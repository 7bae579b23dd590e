"""Record a few lines of torch, and analyse the made-up capture that a test writes out for them."""

import json

import pytest

from pytest_fusionscope.api import record_dataflow

from programs import WALL, written
from support import plan

torch = pytest.importorskip("torch")


def half(*shape, **options):
    return torch.zeros(*shape, dtype=torch.float16, device="meta", **options)


def record(step, path="fusion_dataflow.json"):
    with record_dataflow(path):
        step()
    with open(path) as file:
        return json.load(file)


def analysed(step, write, **settings):
    """`write` launches the kernels of `step`. Without a step there is no recording."""
    if step:
        record(step, "step.json")
    return plan([*written(write).kernels, WALL], dataflow=step and "step.json", min_step_pct=0, **settings)


def titled(analysis, words):
    return [item for item in analysis.plan.items if words in item.title]
