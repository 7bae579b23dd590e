"""Judge a block's recognised operators at the shapes of every repeat, and not only of the typical one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from pytest_fusionscope.base.tensors import Tensor, Tensors
from pytest_fusionscope.capture.blocks import Block
from pytest_fusionscope.capture.kernels import tensors_by_row
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import distinct_rows, scrambled
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.scope.matches import is_the_motif
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.recognition import Found, fits_of
from pytest_fusionscope.scope.run import Run

_COLUMNS = ("input_shapes", "input_dtypes", "output_shapes", "output_dtypes")
# The inputs and then the outputs of each of some kernels.
_Sides = Sequence[Tensors | None]


def answers_by_repeat(capture: Capture, block: Block, patterns: Patterns, run: Run) -> Integers | None:
    """Shaped like the block's rows. Two repeats agree in a column if the operators there fit both alike.

    None if all agree everywhere.
    """
    if not block.shapes_vary:
        return None
    graph, answers = patterns.graph, np.zeros(block.rows.shape, np.int64)
    cells = [capture.table.text(column).codes for column in _COLUMNS]
    for found in patterns.found:
        if not (found.operands and found.operands.bound and (operators := run.sought[found.motif])):
            continue
        columns = graph.ring.in_block((*found.members, *_feeders(graph, found)))
        rows = block.rows[:, columns]
        firsts, shapes = distinct_rows(np.concatenate([each[rows] for each in cells], axis=1))
        if len(firsts) == 1:
            continue
        site, numbers = _Site(graph, found, found.operands, operators), dict[Hashable, int]()
        sides = (tensors_by_row(capture, own, side) for own in rows[firsts].T for side in ("input", "output"))
        said = [numbers.setdefault(site.answer(each), len(numbers)) for each in zip(*sides, strict=True)]
        if len(numbers) > 1:
            answers[:, columns[0]] = scrambled(answers[:, columns[0]]).view(np.int64) + np.take(said, shapes)
    return answers if (answers != answers[0]).any() else None


def _feeders(graph: Graph, found: Found) -> list[int]:
    """A need may ask in what shape an input was made."""
    firm = (link for member in found.members for link in graph.inputs[member] if link.firm)
    return sorted(graph.ring.folded(link.producer for link in firm).difference(found.members))


class _Site:
    def __init__(
        self, graph: Graph, found: Found, operands: Operands, operators: Sequence[ReadyMade]
    ) -> None:
        self._motif, self._operands, self._operators = found.motif, operands, operators
        kernels = [graph.kernels[at] for at in found.members]
        typical = [side for kernel in kernels for side in (kernel.inputs, kernel.outputs)]
        self._tensors, self._axes = _flat(typical), _axes(typical)
        self._fed = [graph.kernels[at].outputs or () for at in _feeders(graph, found)]

    def answer(self, sides: _Sides) -> Hashable:
        """For one repeat. `sides` are those of its members, and then of their feeders."""
        own = sides[: len(self._axes)]
        tensors, axes = _flat(own), _axes(own)
        instead = dict(zip(self._tensors, tensors, strict=False))
        # The match cannot be carried over to tensors that have other axes, or differ where its own are equal.
        if axes != self._axes or list(map(instead.__getitem__, self._tensors)) != tensors:
            return axes, tuple(map(tensors.index, tensors))
        for old, new in zip(self._fed, sides[len(own) + 1 :: 2], strict=True):
            instead = dict(zip(old, new or (), strict=False)) | instead
        operands = _Swap(instead).operands(self._operands)
        if not is_the_motif(self._motif, operands):
            return None
        # The snippet counts too, since a size may be written into it.
        return tuple(fits_of(self._operators, operands))


def _flat(sides: _Sides) -> list[Tensor]:
    return [tensor for side in sides if side for tensor in side]


def _axes(sides: _Sides) -> tuple[tuple[int, ...], ...]:
    """How many each tensor has, or -1 where it is empty or unknown."""
    return tuple([tuple([len(t.shape or ()) if t.elements else -1 for t in side or ()]) for side in sides])


class _Swap:
    """Gives a match other tensors."""

    def __init__(self, instead: dict[Tensor, Tensor]) -> None:
        self._instead = instead
        # By identity: an operator is met again as the operand of each of its readers.
        self._done: dict[int, Bound] = {}

    def operands(self, old: Operands) -> Operands:
        bound = {name: self._bound(each) for name, each in old.bound.items()}
        return replace(old, bound=bound, steps=tuple(map(self._bound, old.steps)))

    def _bound(self, old: Bound) -> Bound:
        if not (new := self._done.get(id(old))):
            new = self._done[id(old)] = old._replace(
                tensor=old.tensor and self._tensor(old.tensor),
                inputs=old.inputs and tuple(map(self._tensor, old.inputs)),
                made_as=old.made_as and self._tensor(old.made_as),
                outer=old.outer and self._tensor(old.outer),
                reads=old.reads and tuple(map(self._bound, old.reads)),
                inner=old.inner and self.operands(old.inner),
            )
        return new

    def _tensor(self, old: Tensor) -> Tensor:
        if new := self._instead.get(old):
            return new
        # Inside a kernel that a compiler fused, a Cast gives a recorded shape in another dtype.
        alike = (new for known, new in self._instead.items() if known.shape == old.shape)
        return next(alike, old)._replace(dtype=old.dtype)
