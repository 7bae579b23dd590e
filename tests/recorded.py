"""Record a few lines of torch, and analyse the made-up capture that a test writes out for them."""

import json

import pytest

from pytest_fusionscope.api import record_dataflow

from programs import WALL, written
from support import made, workings_of

torch = pytest.importorskip("torch")


def half(*shape, **options):
    return torch.zeros(*shape, dtype=torch.float16, device="meta", **options)


def record(step, path="fusion_dataflow.json"):
    with record_dataflow(path):
        step()
    with open(path) as file:
        return json.load(file)


def worked_out(step, write, **settings):
    """`write` launches the kernels of `step`. Without a step there is no recording."""
    if step:
        record(step, "step.json")
    capture = made([[*written(write).kernels, WALL]] * 3)
    return workings_of(capture, dataflow=step and "step.json", min_step_pct=0, **settings)


def analysed(step, write, **settings):
    return worked_out(step, write, **settings).analysis


def titled(analysis, words):
    return [item for item in analysis.plan if words in item.title]
