"""The shapes at which an item's sites run, and the time of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.analysis.items import Shape, type_of
from pytest_fusionscope.analysis.proposals import Outline, Proposal, Slot
from pytest_fusionscope.base.tensors import Tensors
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import distinct_rows
from pytest_fusionscope.capture.table import Floats, Integers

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


class Shapes(NamedTuple):
    # The heaviest first.
    listed: tuple[Shape, ...]
    # A step's sites at the other shapes.
    unlisted_calls: float
    # Each member's result as text.
    of_members: tuple[str, ...]


def shapes_of(
    capture: Capture, outlines: Mapping[Proposal, Outline], steps: int, ops: tuple[str, ...]
) -> Shapes:
    """The members' results are those of the heaviest shape that is spelt `ops`."""
    forms = defaultdict(list)
    for proposal, outline in outlines.items():
        forms[proposal.ops, outline.inputs, outline.outputs].append(proposal.positions)
    found = [_alike(capture, np.concatenate(positions)) for positions in forms.values()]
    times_us = np.concatenate([each.times_us for each in found])
    is_read = np.zeros(len(times_us), bool)
    is_read[np.argsort(-times_us, kind="stable")[:_MOST_READ]] = True
    read_by_form = np.split(is_read, np.cumsum([len(each.counts) for each in found[:-1]], dtype=int))

    runs: dict[tuple[Tensors, Tensors], _Runs] = {}
    for (spelling, inputs, outputs), each, read in zip(forms, found, read_by_form, strict=True):
        for site, count, time_us in zip(*(column[read].tolist() for column in each), strict=True):
            reads, writes = zip(*map(capture.tensors, site), strict=True)
            alike = runs.setdefault((_at(reads, inputs), _at(writes, outputs)), _Runs(spelling, site))
            alike.calls += count / steps
            alike.time_us += time_us / steps
    heaviest = sorted(runs.items(), key=lambda entry: -entry[1].time_us)
    listed = tuple(
        Shape(
            inputs=tuple(map(type_of, inputs)),
            outputs=tuple(map(type_of, outputs)),
            calls=alike.calls,
            time_us=alike.time_us,
        )
        for (inputs, outputs), alike in heaviest
    )
    drawn = next((alike.positions for _, alike in heaviest if alike.ops == ops), ())
    results = tuple(str(written[0]) if written else "" for _, written in map(capture.tensors, drawn))
    unlisted = int(np.concatenate([each.counts for each in found])[~is_read].sum())
    return Shapes(listed, unlisted / steps, results or ("",) * len(ops))


class _Alike(NamedTuple):
    """For each set of sites whose tensors are the same: the first one's positions, their number and time."""

    sites: Integers
    counts: Integers
    times_us: Floats


def _alike(capture: Capture, positions: Integers) -> _Alike:
    codes = np.concatenate([capture.table.text(column).codes[positions] for column in _SHAPE_COLUMNS], axis=1)
    firsts, group = distinct_rows(codes)
    times_us = np.bincount(group, capture.duration_us[positions].sum(axis=1))
    return _Alike(positions[firsts], np.bincount(group), np.asarray(times_us, float))


def _at(sides: Sequence[Tensors | None], slots: Sequence[Slot]) -> Tensors:
    return tuple([side[slot] for member, slot in slots if (side := sides[member]) and slot < len(side)])
