"""Everything that is recognised in a block, and the name of any set of its kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily, Rule
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.words import words_for
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.finding import find
from pytest_fusionscope.scope.objections import objection_to, too_long
from pytest_fusionscope.scope.recognition import Found, Recogniser
from pytest_fusionscope.scope.run import Run

# Labels a unit that only moves data, whichever rule drew it.
LAYOUT_CHAIN = Motif("layout chain", ())


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    members: Members
    rule: Rule
    pattern: Motif | None = None
    # Whether the pattern accounts for every member, so that its ready-made operator replaces the unit.
    whole: bool = False
    # The pattern's site, with its operator and fit.
    found: Found | None = None

    @property
    def ready_made(self) -> str | None:
        """The label of the operator that replaces it."""
        operator = self.found.ready_made if self.whole and self.found and self.found.fits else None
        return operator.label if operator else None

    @property
    def rejoined(self) -> bool:
        return self.whole and self.pattern is not None and bool(self.pattern.becomes)


class Node(NamedTuple):
    """One kernel, or one rejoined chain that counts as the operator it makes up."""

    members: Members
    words: frozenset[str]


class Patterns:
    """`graph` has the links that matches show."""

    def __init__(self, graph: Graph, run: Run, awaited: Mapping[int, str] | None = None) -> None:
        recogniser = Recogniser(graph, run, awaited or {})
        # The stretches that are better removed, by their first kernel.
        self.removals: dict[int, list[tuple[Motif, Members]]] = {}
        for motif in run.removals:
            for match in find(recogniser.flow, motif, run):
                self.removals.setdefault(match.members[0], []).append((motif, match.members))
        recogniser.look()
        self.found = recogniser.found
        self._rejoined: dict[int, Node] = {}
        for found in self.found:
            if op := found.motif.becomes:
                node = Node(found.members, words_for(op, run.catalogue.family(op)))
                self._rejoined |= dict.fromkeys(found.members, node)
        entries_of_norms = (node.members[0] for node in self._rejoined.values() if "@norm" in node.words)
        self.graph = replace(recogniser.corrected(), norm_entries=frozenset(entries_of_norms))
        self._starting_at: dict[int, list[Found]] = defaultdict(list)
        for each in self.found:
            self._starting_at[each.members[0]].append(each)
        # The kernels of operators that only exist ready-made, and so are no part of any unit.
        self.set_aside = frozenset(
            member
            for each in self.found
            if each.holds and not self.is_buildable(each)
            for member in each.members
        )

    def is_buildable(self, found: Found) -> bool:
        """Whether the rules allow it in table 1."""
        members = found.members
        first, *others = (self.graph.kernels[member] for member in members)
        is_plain = (first.is_vector or first.is_cube) and all(kernel.is_vector for kernel in others)
        return (
            bool(others)
            and not found.motif.is_alternative
            and (is_plain or bool(found.motif.becomes))
            and not (objection_to(self.graph, members) or too_long(members))
        )

    def node(self, position: int) -> Node:
        return self._rejoined.get(position) or Node((position,), self.graph.kernels[position].words)

    def words(self) -> list[frozenset[str]]:
        """Those of the node at each position."""
        words = [kernel.words for kernel in self.graph.kernels]
        for position, node in self._rejoined.items():
            words[position] = node.words
        return words

    def led_by(self, cube: int) -> list[Found]:
        """The sites that start at this Cube and could be built, the preferred one first."""
        sites = (each for each in self._starting_at.get(cube, ()) if self.is_buildable(each))
        return sorted(
            (each for each in sites if self.set_aside.isdisjoint(each.members)), key=lambda f: not f.holds
        )

    def named(self, members: Members, rule: Rule) -> Candidate:
        """Members may run on into the next repeat, where only their being copies is recognised."""
        kernels = [self.graph.kernels[self.graph.ring.fold(member)] for member in members]
        if members[-1] < len(self.graph):
            sites = [each for each in self._starting_at.get(members[0], ()) if not each.motif.is_alternative]
            exact = sorted(
                (each for each in sites if each.members == members), key=lambda each: not each.fits
            )
            inner = (each for each in sites if kernels[0].is_cube and set(each.members) < set(members))
            if found := next(iter(exact), None) or next(inner, None):
                return Candidate(members, rule, found.motif, found.members == members, found)
        moves_data = all(k.family in (OpFamily.LAYOUT, OpFamily.SLICE) or "cast" in k.words for k in kernels)
        return Candidate(members, rule, LAYOUT_CHAIN if moves_data else None, moves_data)
