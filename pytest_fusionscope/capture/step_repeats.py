"""What repeats in a capture without step ids, and whether that is its steps or the layers of one step."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pytest_fusionscope.capture.repeats import PeriodicStretch, contents, find_runs, spans_between
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES

if TYPE_CHECKING:
    from pytest_fusionscope.capture.model import Capture

# The search takes a pass for each length. No real capture that we have has a longer step.
_LONGEST_STEP = 20_000
# What repeats over less of the capture than this is a part of its work, and cannot be all its steps.
_LEAST_COVERAGE = 0.8
# The gaps between launches differ by less than this, so a longer one is the host between two steps.
_PAUSE_FACTOR = 2


class Repeats(NamedTuple):
    spans: Integers
    # False where they may as well be the layers of one step.
    are_steps: bool
    # The device waits far longer between two of them than anywhere within one.
    pause_between: bool


def find_repeats(capture: Capture, rows: Integers) -> Repeats | None:
    operators = capture.operators.codes[rows]
    run = _longest_run(operators)
    if run is None or run.coverage < _LEAST_COVERAGE * len(rows):
        return None
    # A run may reach back into a warm-up, whose last kernels are a step's last. Then its end is the edge.
    follows_warm_up = run.start > 0 and run.end == len(rows)
    edges = np.arange(run.end - run.coverage if follows_warm_up else run.start, run.end + 1, run.period)
    # The operators may repeat more often than their shapes do, as in an MLP whose layers differ in width.
    shapes = contents(capture.signatures.codes[rows], spans_between(edges))
    by_shape = _longest_run(shapes.view(np.int64))
    if by_shape and 2 * by_shape.coverage >= len(shapes):
        edges = edges[by_shape.start % by_shape.period :: by_shape.period]
    if run.end == len(rows) and not run.start:
        edges = _from_the_start_of_a_step(capture, rows, edges)
    repeats = rows[edges[0] : edges[-1]].reshape(len(edges) - 1, -1)

    # A model launches other kernels before its layers and after them. Before its steps, only a warm-up does.
    may_be_layers = run.start > 0 or _share_a_growing_length(capture, repeats)
    if may_be_layers and _holds_layers(operators[edges[0] : edges[1]]):
        may_be_layers = False
    are_steps = (
        run.end == len(rows)
        and not may_be_layers
        # One kernel again and again does not show how many launches make a call.
        and repeats.shape[1] > 1
        and _run_one_model(capture, repeats)
    )
    return Repeats(spans_between(edges), are_steps, _pause_in(capture, repeats) == 0)


def _pause_in(capture: Capture, repeats: Integers) -> int | None:
    """The place in a repeat before which the device waits far longer than at any other."""
    idle_ns = np.median(capture.idle_before_ns[repeats[1:]], axis=0)
    place = int(idle_ns.argmax())
    return place if idle_ns[place] > _PAUSE_FACTOR * np.delete(idle_ns, place).max(initial=0) else None


def _from_the_start_of_a_step(capture: Capture, rows: Integers, edges: Integers) -> Integers:
    """A capture may start within a step. A step begins at a pause, or else where it splits no layer."""
    pause = _pause_in(capture, rows[edges[0] : edges[-1]].reshape(len(edges) - 1, -1))
    if pause is not None:
        return edges + pause if edges[-1] + pause <= len(rows) else edges

    def in_layers(edges: Integers) -> int:
        run = _longest_run(capture.operators.codes[rows[edges[0] : edges[1]]])
        return run.coverage if run else 0

    return max(edges, edges + len(rows) - edges[-1], key=in_layers)


def _longest_run(tokens: Integers) -> PeriodicStretch | None:
    return max(find_runs(tokens, _LONGEST_STEP), key=lambda run: run.coverage, default=None)


def _holds_layers(operators: Integers) -> bool:
    run = _longest_run(operators)
    return run is not None and run.period > 1 and 2 * run.coverage >= len(operators)


def _share_a_growing_length(capture: Capture, repeats: Integers) -> bool:
    """A KV cache grows from step to step, and has one length in all layers of a step."""
    signatures, inputs = capture.signatures.codes[repeats], capture.table.text("input_shapes").codes[repeats]
    grown = ((signatures[1:] == signatures[:-1]) & (inputs[1:] != inputs[:-1])).any(axis=1)
    return bool(0 < 2 * grown.sum() < len(repeats))


def _run_one_model(capture: Capture, repeats: Integers) -> bool:
    """Steps may differ in their inputs' sizes, but not in their weights', as the layers of a CNN do."""
    signatures = capture.signatures.codes[repeats]
    if (signatures == signatures[0]).all():
        return True
    inputs = capture.table.text("input_shapes")
    for place in np.flatnonzero(capture.in_families(*CUBE_FAMILIES)[repeats[0]]).tolist():
        cells = (inputs.values[code] for code in np.unique(inputs.codes[repeats[:, place]]).tolist())
        weights = {cell.partition(";")[2].partition(";")[0] for cell in cells}
        if len(weights) == 1 and any(weights):
            return True
    return False
