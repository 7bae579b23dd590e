"""The shapes at which an item's sites run, and the time of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.analysis.items import Shape, type_of
from pytest_fusionscope.analysis.proposals import Outline, Proposal, Slot
from pytest_fusionscope.base.tensors import Tensors
from pytest_fusionscope.capture.kernels import tensors_by_row
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import distinct_rows
from pytest_fusionscope.capture.table import Integers

_SHAPE_COLUMNS = ("input_shapes", "input_dtypes", "output_shapes")


@dataclass(slots=True)
class _Runs:
    """The sites that run on the same tensors."""

    # The first of them: its proposal, and its row of that one's positions.
    proposal: Proposal
    first: int
    calls: float = 0.0
    time_us: float = 0.0


def shapes_of(
    capture: Capture, outlines: Mapping[Proposal, Outline], steps: int, ops: tuple[str, ...]
) -> tuple[tuple[Shape, ...], tuple[str, ...]]:
    """The heaviest first. Then each member's result as text, at the heaviest that is spelt `ops`."""
    runs: dict[tuple[Tensors, Tensors], _Runs] = {}
    for proposal, outline in outlines.items():
        firsts, counts, times_us = _alike(capture, proposal.positions)
        sites = proposal.positions[firsts]
        inputs, outputs = (
            _at(capture, sites, "input", outline.inputs),
            _at(capture, sites, "output", outline.outputs),
        )
        for first, count, time_us, tensors in zip(
            firsts, counts, times_us, zip(inputs, outputs, strict=True), strict=True
        ):
            alike = runs.setdefault(tensors, _Runs(proposal, first))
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
    drawn = next((alike for _, alike in heaviest if alike.proposal.ops == ops), None)
    if drawn is None:
        return shapes, ("",) * len(ops)
    results = tensors_by_row(capture, drawn.proposal.positions[drawn.first], "output")
    return shapes, tuple(str(written[0]) if written else "" for written in results)


def _alike(capture: Capture, positions: Integers) -> tuple[list[int], list[int], list[float]]:
    """For each set of rows whose tensors are the same: the first row's place, their number and their time."""
    if len(positions) == 1:  # as everywhere in a capture that does not repeat, so it is worth sparing NumPy
        return [0], [1], [sum(map(capture.duration_us.item, positions[0].tolist()))]
    codes = np.concatenate([capture.table.text(column).codes[positions] for column in _SHAPE_COLUMNS], axis=1)
    firsts, group = distinct_rows(codes)
    times_us = np.bincount(group, capture.duration_us[positions].sum(axis=1))
    return firsts.tolist(), np.bincount(group).tolist(), times_us.tolist()


def _at(capture: Capture, sites: Integers, side: str, slots: Sequence[Slot]) -> list[Tensors]:
    """For each site. Only the members that `slots` names are read."""
    members = sorted({member for member, _ in slots})
    sides = list(tensors_by_row(capture, sites[:, members].ravel(), side))
    places = [(members.index(member), slot) for member, slot in slots]
    return [
        tuple(
            [own[slot] for at, slot in places if (own := sides[site * len(members) + at]) and slot < len(own)]
        )
        for site in range(len(sites))
    ]
