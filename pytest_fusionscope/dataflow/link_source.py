"""What a source of dataflow is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.dataflow.recording.explaining import Explainer
from pytest_fusionscope.dataflow.source_trace import Traced


@dataclass(frozen=True)
class Clues:
    """What the user gave beside the capture. `traced` is None when they gave no source file."""

    traced: Sequence[Traced] | None = None
    # For a recording that fits the capture at hand.
    explainer: Explainer | None = None


class Overruled(NamedTuple):
    """A link that a stronger source took away."""

    producer: int
    consumer: int
    reason: str


@dataclass(frozen=True)
class Linking:
    """One source's answer for one block."""

    graph: Graph
    overruled: tuple[Overruled, ...] = ()
    # The model's functions that it found in the block.
    aligned: frozenset[str] = frozenset()
    # Groups of functions that fit the same kernels equally well, so that none is named.
    ambiguous: frozenset[tuple[str, ...]] = frozenset()


@dataclass(frozen=True)
class LinkSource:
    name: str
    # Sources run from the lowest rank up, and each may overrule the links of those before it.
    rank: int
    link: Callable[[Graph, Clues], Linking]
    # True if it follows runs of kernels, so that a ring must first be cut where no operator is split.
    needs_a_line: bool = False
    # What to tell the user, from its answers for every block of a capture.
    findings: Callable[[Clues, Sequence[Linking]], Iterable[Finding]] = lambda clues, answers: ()
