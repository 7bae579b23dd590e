"""Link kernels with every source of dataflow. Analyses and reviews both come here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.composite_links import SAFE_SOFTMAX
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource, Overruled
from pytest_fusionscope.dataflow.recorded_links import RECORDING
from pytest_fusionscope.dataflow.shape_links import SHAPES
from pytest_fusionscope.dataflow.source_alignment import SOURCE_FILES
from pytest_fusionscope.dataflow.stack_links import CALL_STACKS

LINK_SOURCES = [SHAPES, CALL_STACKS, SOURCE_FILES, RECORDING, SAFE_SOFTMAX]


class Linker:
    """Links the blocks of one capture, and keeps what each source has to say about them."""

    def __init__(self, clues: Clues) -> None:
        self._clues = clues
        self._answers: dict[LinkSource, list[Linking]] = defaultdict(list)

    def chain(self, kernels: Sequence[Kernel]) -> Graph:
        """Kernels taken out of their block, as a review takes them."""
        return self.block(kernels, [False] * len(kernels), [None] * len(kernels))[0]

    def block(
        self,
        kernels: Sequence[Kernel],
        waits: Sequence[bool],
        origins: Sequence[Origin | None],
        find_opening: Callable[[Graph], int] | None = None,
        pieces: tuple[int, ...] = (),
    ) -> tuple[Graph, list[Overruled]]:
        """A block that wraps round needs `find_opening`, which says where to cut it into a line."""
        graph = Graph(
            kernels, [()] * len(kernels), waits, origins, cyclic=find_opening is not None, pieces=pieces
        )
        overruled: list[Overruled] = []
        for source in sorted(LINK_SOURCES, key=lambda each: each.rank):
            if source.needs_a_line and find_opening:
                graph, find_opening = graph.opened_at(find_opening(graph)), None
            answer = source.link(graph, self._clues)
            self._answers[source].append(answer)
            graph = answer.graph
            overruled += answer.overruled
        return graph, overruled

    def findings(self) -> Iterator[Finding]:
        for source in LINK_SOURCES:
            yield from source.findings(self._clues, self._answers[source])
