"""The shapes at which an item's sites run, and the time of each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest

import numpy as np

from pytest_fusionscope.analysis.items import Shape, type_of
from pytest_fusionscope.analysis.proposals import Outline, Proposal, Slot
from pytest_fusionscope.base.tensors import Tensors
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers

_SHAPE_COLUMNS = ("input_shapes", "input_dtypes", "output_shapes")
# Where nearly every site has a shape of its own, only the heaviest are listed.
_MOST_READ = 1000


@dataclass(slots=True)
class _Runs:
    """The sites that run on the same tensors."""

    # Of the first: its kernels' types, and their capture positions.
    ops: tuple[str, ...]
    positions: list[int]
    calls: float = 0.0
    time_us: float = 0.0


def shapes_of(
    capture: Capture, outlines: Mapping[Proposal, Outline], steps: int, ops: tuple[str, ...]
) -> tuple[tuple[Shape, ...], tuple[str, ...]]:
    """The heaviest first. Then each member's result as text, at the heaviest that is spelt `ops`."""
    runs: dict[tuple[Tensors, Tensors], _Runs] = {}
    found = [(proposal, *rows) for proposal in outlines for rows in _alike(capture, proposal.positions)]
    if len(found) > _MOST_READ:
        found = nlargest(_MOST_READ, found, key=lambda rows: rows[-1])
    for proposal, positions, count, time_us in found:
        read, written = zip(*map(capture.tensors, positions), strict=True)
        tensors = _at(read, outlines[proposal].inputs), _at(written, outlines[proposal].outputs)
        alike = runs.setdefault(tensors, _Runs(proposal.ops, positions))
        alike.calls += count / steps
        alike.time_us += time_us / steps
    heaviest = sorted(runs.items(), key=lambda entry: -entry[1].time_us)
    shapes = tuple(
        Shape(
            inputs=tuple(map(type_of, inputs)),
            outputs=tuple(map(type_of, outputs)),
            calls=alike.calls,
            time_us=alike.time_us,
        )
        for (inputs, outputs), alike in heaviest
    )
    drawn = next((alike.positions for _, alike in heaviest if alike.ops == ops), None)
    if drawn is None:
        return shapes, ("",) * len(ops)
    return shapes, tuple(str(written[0]) if written else "" for _, written in map(capture.tensors, drawn))


def _alike(capture: Capture, positions: Integers) -> Iterator[tuple[list[int], int, float]]:
    """For each set of rows whose tensors are the same: the first row, their number and their time."""
    if len(positions) == 1:  # as everywhere in a capture that does not repeat, so it is worth sparing NumPy
        row = positions[0].tolist()
        yield row, 1, sum(map(capture.duration_us.item, row))
        return
    codes = np.concatenate([capture.table.text(column).codes[positions] for column in _SHAPE_COLUMNS], axis=1)
    if (codes == codes[0]).all():  # as is usual, and far quicker to see than to sort
        firsts, group = np.zeros(1, int), np.zeros(len(codes), int)
    else:
        _, firsts, group = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    times_us = np.bincount(group.ravel(), capture.duration_us[positions].sum(axis=1))
    yield from zip(
        positions[firsts].tolist(), np.bincount(group.ravel()).tolist(), times_us.tolist(), strict=True
    )


def _at(sides: Sequence[Tensors | None], slots: Sequence[Slot]) -> Tensors:
    return tuple([side[slot] for member, slot in slots if (side := sides[member]) and slot < len(side)])
