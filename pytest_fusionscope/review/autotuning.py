"""Notice a capture that is not in its steady state."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

import numpy as np

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.review.steps import SteppedCapture

NOT_STEADY = "not-steady-state"
# Autotuning shows as launches by the hundred that no other step or arm has.
BURST_LAUNCHES, _BURST_FACTOR = 500, 5
WARM_UP = "let autotuning and compilation finish in warm-up steps, then profile again"


def swollen_steps(run: SteppedCapture) -> Iterator[Finding]:
    lengths = run.steps.lengths
    if lengths.max() >= 2 * np.median(lengths) + BURST_LAUNCHES:
        message = f"one step launches {lengths.max():,} kernels and the usual one {np.median(lengths):,.0f}"
        yield Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {WARM_UP}")


def launch_bursts(before: SteppedCapture, after: SteppedCapture) -> Iterator[Finding]:
    """New launches far beyond the kernels that they could have replaced."""
    size = int(max(before.names.max(), after.names.max())) + 1
    earlier, later = (np.bincount(run.names, minlength=size) for run in (before, after))
    shared = (earlier > 0) & (later > 0)
    scale = 1.0
    if before.steps.numbered and after.steps.numbered:
        scale = len(after.steps) / len(before.steps)
    elif shared.any():
        scale = median(later[shared] / earlier[shared])
    excess = later - earlier * scale
    # Summed, since each trial of an autotuner may have a name of its own.
    appeared, vanished = excess[excess > 0].sum(), -excess[excess < 0].sum()
    # Trials come in one go, and not again in every step. A decomposed operator is spread through the model.
    in_one_go = np.diff(np.flatnonzero(np.concatenate(([True], excess[after.names] <= 0, [True])))).max()
    contents = after.contents(after.names)
    is_steady = len(contents) > 1 == len(set(contents)) and (
        after.steps.numbered or shared[after.names[slice(*after.steps.spans[0])]].any()
    )
    if (
        min(appeared, 2 * in_one_go) >= BURST_LAUNCHES
        and appeared > _BURST_FACTOR * vanished
        and not is_steady
    ):
        name = after.capture.op[int(after.steps.rows[np.argmax(after.names == excess.argmax())])]
        message = (
            f"{appeared:,.0f} new launches, led by {name}, are far more than the {vanished:,.0f} that went"
        )
        yield Finding(NOT_STEADY, f"{after.capture.id} is not steady state: {message}; {WARM_UP}")
