"""The model's own code that launched each kernel, where the trace has stacks."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.backends.pytorch.events import MODULE, Role, Trace
from pytest_fusionscope.backends.pytorch.kernels import Kernels
from pytest_fusionscope.backends.pytorch.nesting import enclosing, outer_first, parents
from pytest_fusionscope.base.origins import Origin, model_frames
from pytest_fusionscope.capture.table import Labels


def stacks_of(trace: Trace, kernels: Kernels) -> Labels:
    """Frames and modules as text, the innermost first, joined by semicolons."""
    frames = outer_first(trace.events[Role.FRAME])
    if not len(frames.what):
        return Labels.of([*(event.stack for event in trace.descriptions), ""], kernels.operator)
    parent = parents(frames)
    texts, known = [""], dict[tuple[int, int], int]()
    codes = [0] * (len(parent) + 1)  # the last stands for no frame
    for index, (above, what) in enumerate(zip(parent.tolist(), frames.what.tolist(), strict=True)):
        codes[index] = known.setdefault((codes[above], what), len(texts))
        if codes[index] == len(texts):
            texts.append(f"{trace.descriptions[what].name};{texts[codes[above]]}")
    return Labels(np.array(codes, np.int32)[enclosing(frames, kernels.launches, parent)], texts)


def origin_of(stack: str) -> Origin:
    entries = stack.split(";")
    modules = (entry.removeprefix(MODULE) for entry in entries if entry.startswith(MODULE))
    return Origin(model_frames(entries), next(modules, None))
