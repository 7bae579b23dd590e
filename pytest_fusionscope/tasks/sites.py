"""An item's places in the recording."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.analysis.allocation import Pool
from pytest_fusionscope.analysis.proposals import Proposal
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Snippet, held_as
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.operands import read_at, recorded_operators


@dataclass(frozen=True)
class Occurrence:
    proposal: Proposal
    # Its runs in a step, and their kernels' time.
    calls: float
    time_us: float
    # Empty unless the recording explains all its kernels.
    operators: frozenset[int] = frozenset()
    # What its helper kernels gather or cast for an operator outside it.
    prepared: tuple[RecordedTensor, ...] = ()
    # It stands for layers that differ in these arguments.
    varying: frozenset[str] = frozenset()

    @property
    def snippet(self) -> Snippet | None:
        return None if self.proposal.edit.kind is ItemKind.BUILD else self.proposal.snippet

    @property
    def is_recorded(self) -> bool:
        return bool(self.operators or self.prepared)


def occurrences(capture: Capture, pool: Pool, steps: int) -> Iterator[Occurrence]:
    """A call's backward pass has none of its own, since autograd runs it."""
    # One call may make several conversions needless, each of which is a proposal with that call's draft.
    drafts: set[int] = set()
    for proposal in (each for each in pool if not each.follows):
        is_counted = bool(proposal.snippet.gives) and id(proposal.snippet.gives) in drafts
        drafts.add(id(proposal.snippet.gives))
        is_typical = _at_the_recorded_shapes(capture, proposal)
        for runs, is_recorded in ((is_typical, True), (~is_typical, False)):
            if runs.any():
                part = replace(proposal, positions=proposal.positions[runs])
                time_us = float(capture.duration_us[part.positions].sum()) / steps
                found = Occurrence(part, 0 if is_counted else len(part.positions) / steps, time_us)
                yield _with_its_operators(found) if is_recorded else found


def _at_the_recorded_shapes(capture: Capture, proposal: Proposal) -> Mask:
    """A block's repeats may differ in their shapes, and the recording was aligned with one of them."""
    graph, positions = proposal.graph, proposal.positions
    if graph is None or len(proposal.members) != positions.shape[1]:
        return np.ones(len(positions), bool)
    codes = capture.table.text("input_shapes").codes[positions]
    _, firsts, groups = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    aligned = [[each.shape for each in graph.kernels[member].inputs or ()] for member in proposal.members]
    fits = [
        [[each.shape for each in capture.tensors(row)[0] or ()] for row in site] == aligned
        for site in positions[firsts].tolist()
    ]
    return np.asarray(np.array(fits)[groups.ravel()])


def _with_its_operators(found: Occurrence) -> Occurrence:
    graph, members, snippet = found.proposal.graph, found.proposal.members, found.snippet
    if graph is None:  # a loop, whose snippet stands for all its turns
        runs = found.calls / max(_lengths(found.proposal.snippet), default=1)
        return replace(found, calls=runs, operators=found.proposal.snippet.replaces)
    facts = [graph.facts[member] for member in members if member in graph.facts]
    found = replace(found, varying=frozenset(name for each in facts for name in each.varying))
    if snippet:
        return replace(found, operators=snippet.replaces) if snippet.gives else found
    if len(facts) < len(members):
        return found
    operators, prepared = recorded_operators(graph, members), tuple(_prepared(graph, members))
    return replace(found, operators=operators, prepared=prepared)


def _lengths(snippet: Snippet) -> list[int]:
    return [len(each) for each in snippet.takes.values() if isinstance(each, tuple)]


def _prepared(graph: Graph, members: Members) -> Iterator[RecordedTensor]:
    own = recorded_operators(graph, members)
    for member in members:
        facts, made = graph.facts.get(member), graph.kernels[member].outputs
        if facts is None or facts.index in own:
            continue
        if any(link.helps and link.consumer not in members for link in graph.outputs[member]):
            tensor = held_as(read_at(graph, member, 0), made[0].dtype if made else None)
            if tensor:
                yield tensor
