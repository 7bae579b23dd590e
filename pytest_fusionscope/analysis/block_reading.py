"""Link each block and recognise its operators. Repeats that an operator does not fit alike are parted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from pytest_fusionscope.analysis.other_shapes import answers_by_repeat
from pytest_fusionscope.analysis.recordings import part_of
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.blocks import Block, named, split_by
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.dataflow.link_source import Clues, Overruled
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.dataflow.recording.explaining import Part
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.opening import best_opening
from pytest_fusionscope.scope.run import Run


class Reading(NamedTuple):
    patterns: Patterns
    overruled: list[Overruled]


class BlockReader:
    def __init__(self, capture: Capture, run: Run, clues: Clues, progress: Progress, *, stacks: bool) -> None:
        self._capture, self._run, self._progress, self._stacks = capture, run, progress, stacks
        self._linker = Linker(clues)
        self._unreadable: Finding | None = None

    def read(self, parts: Mapping[Block, Part]) -> dict[Block, Reading]:
        """A block is read at its typical repeat, so it is split until that answers for all of them."""
        capture, blocks, done = self._capture, list(parts), dict[Block, Reading]()
        # In rounds, since the call stacks are read from their file in each.
        while parts:
            origins, split = self._origins(parts), dict[Block, list[Block]]()
            for block, part in parts.items():
                reading = self._reading(block, part, origins)
                answers = answers_by_repeat(capture, block, reading.patterns, self._run)
                if answers is None:
                    done[block] = reading
                else:
                    split[block] = list(split_by(capture, block, answers))
            blocks = [each for block in blocks for each in split.get(block, [block])]
            parts = {block: part_of(capture, block) for block in blocks if block not in done}
        return dict(zip(named(blocks), map(done.__getitem__, blocks), strict=True))

    def findings(self) -> Iterator[Finding]:
        if self._unreadable:
            yield self._unreadable
        yield from self._linker.findings()

    def _reading(self, block: Block, part: Part, origins: Mapping[int, Origin]) -> Reading:
        graph, overruled = self._linker.block(
            part.kernels,
            block.waits.tolist(),
            [origins.get(row) for row in block.rows[0].tolist()],
            partial(best_opening, run=self._run) if part.cyclic else None,
            block.pieces,
        )
        return Reading(Patterns(graph, self._run, _awaited(self._capture, block, graph)), overruled)

    def _origins(self, blocks: Iterable[Block]) -> dict[int, Origin]:
        rows = (row for block in blocks for row in block.rows[0].tolist())
        try:
            return self._capture.backend.origins(self._capture, rows, self._progress) if self._stacks else {}
        except FusionscopeError as error:
            self._unreadable = warning("stacks-unreadable", f"{error}, so units name no function")
            return {}


def _awaited(capture: Capture, block: Block, graph: Graph) -> dict[int, str]:
    """For each position that waits for a collective, that collective's type."""
    waiting = [position for position, waits in enumerate(graph.waits) if waits]
    collectives = capture.awaited[block.rows[:, graph.ring.in_block(waiting)]].max(axis=0).tolist()
    return {position: capture.op[at] for position, at in zip(waiting, collectives, strict=True) if at >= 0}
