"""The shapes at which an item's sites run, and the time of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.analysis.offers import Offer, Slot
from pytest_fusionscope.base.tensors import Tensor, Tensors
from pytest_fusionscope.capture.model import Capture


@dataclass(frozen=True, kw_only=True)
class Shape:
    inputs: Tensors
    outputs: Tensors
    # A step's sites with these tensors, and their kernels' time.
    calls: float
    time_us: float
    # Of one such site: its kernels, and each one's first result.
    members: tuple[str, ...]
    results: tuple[Tensor | None, ...]


def shapes_of(capture: Capture, pool: Sequence[Offer], steps: float) -> list[Shape]:
    """The heaviest first."""
    cells = [capture.table.text(column).codes for column in ("input_shapes", "input_dtypes", "output_shapes")]
    shapes: dict[object, Shape] = {}
    for offer in pool:
        outline, durations = offer.outline(), capture.duration_us[offer.positions].sum(axis=1)
        codes = np.concatenate([each[offer.positions] for each in cells], axis=1)
        if (codes == codes[0]).all():  # as is usual, and far quicker to see than to sort
            firsts, group = np.zeros(1, int), np.zeros(len(codes), int)
        else:
            _, firsts, group = np.unique(codes, axis=0, return_index=True, return_inverse=True)
        calls, times = np.bincount(group.ravel()) / steps, np.bincount(group.ravel(), durations) / steps
        for first, count, time_us in zip(firsts.tolist(), calls.tolist(), times.tolist(), strict=True):
            read, written = zip(*map(capture.tensors, offer.positions[first].tolist()), strict=True)
            inputs, outputs = _at(read, outline.inputs), _at(written, outline.outputs)
            results = tuple(each[0] if each else None for each in written)
            empty = Shape(
                inputs=inputs, outputs=outputs, calls=0, time_us=0, members=offer.members, results=results
            )
            shape = shapes.get((inputs, outputs), empty)
            shapes[inputs, outputs] = replace(
                shape, calls=shape.calls + count, time_us=shape.time_us + time_us
            )
    return sorted(shapes.values(), key=lambda shape: -shape.time_us)


def _at(sides: Sequence[Tensors | None], slots: Sequence[Slot]) -> Tensors:
    return tuple(side[slot] for member, slot in slots if (side := sides[member]) and slot < len(side))
