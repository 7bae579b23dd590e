"""Recognise operators in a block: the small ones first, then larger ones from them, each with its fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.catalogue.operands import Operands, UnrecordedError
from pytest_fusionscope.catalogue.ready_made import Fit, Motif, ReadyMade
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.catalogue.words import pattern_words, words_for
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.likeness import backward_from
from pytest_fusionscope.scope.collectives import collective_words
from pytest_fusionscope.scope.finding import find
from pytest_fusionscope.scope.flow import Flow, Node
from pytest_fusionscope.scope.matches import Match, weakest
from pytest_fusionscope.scope.outside_readers import is_read_by_backward, outside_reads
from pytest_fusionscope.scope.run import Run


@dataclass(frozen=True, eq=False)
class Found:
    """One site of a motif."""

    motif: Motif
    members: Members
    evidence: Evidence
    # The operator that fits, on `conditions`. Otherwise the nearest that does not, for `misses`.
    ready_made: ReadyMade | None
    conditions: tuple[str, ...] = ()
    misses: tuple[str, ...] = ()
    # Those of its conditions that are about the dataflow or the mathematics.
    doubts: tuple[str, ...] = ()
    # The members that the operator's call still launches.
    still_run: Members = ()
    # Whether its kernels are its own, and are offered in no other form.
    holds: bool = False
    is_inside_another: bool = False
    snippet: Snippet = field(default_factory=Snippet)
    # Every operator that is for this form of the motif, whether it fits or not.
    operators: tuple[ReadyMade, ...] = ()
    # The match, for whoever writes a removal from it or judges it at other shapes.
    operands: Operands | None = None

    @property
    def fits(self) -> bool:
        return self.ready_made is not None and not self.misses

    @property
    def nearest_miss(self) -> str | None:
        return f"{self.ready_made.kernel}, but {self.misses[0]}" if self.ready_made and self.misses else None


class Recogniser:
    """`look` fills `found`. `corrected` is the graph with the links that they show."""

    def __init__(self, graph: Graph, run: Run, awaited: Mapping[int, str]) -> None:
        self._run = run
        self._backward_from = backward_from(graph.kernels, cyclic=graph.cyclic)
        forward = enumerate(graph.kernels[: self._backward_from])
        # A plain MatMul of the forward pass.
        further = {
            at: ["projection"]
            for at, kernel in forward
            if kernel.is_cube and "plain_matmul" in pattern_words(kernel.words, None)
        }
        for position, word in collective_words(graph, awaited):
            further.setdefault(position, []).append(word)
        self.flow = Flow(graph, further)
        self.found: list[Found] = []
        self._matches: list[Match] = []
        # The intermediates of operators that bring their own backward pass, which needs none of them.
        self._unsaved: set[int] = set()
        # For each rejoined operator, its place in `found`.
        self._rejoined: dict[Node, int] = {}
        # The Cubes that lead a motif already.
        self._led: set[int] = set()

    def look(self) -> None:
        for motif, operators in self._run.sought.items():
            for match in find(self.flow, motif, self._run):
                self._keep(match, self._judged(match, operators))

    def _keep(self, match: Match, found: Found) -> None:
        motif, first = match.motif, match.members[0]
        leads = self.flow.graph.kernels[first].is_cube and not (motif.beside or motif.is_alternative)
        is_vouched_for = bool(motif.in_order) and not leads
        holds = (
            bool(motif.becomes)
            or is_vouched_for
            or (
                found.fits
                and not motif.is_alternative
                and not (leads and first in self._led)
                # Kernels that only may share an input are too unsure a group to keep other units out.
                and not (motif.repeats and match.doubts)
            )
        )
        self.found.append(replace(found, holds=holds))
        if not holds:
            self._led |= {first} if leads else set()
            return
        self._matches.append(match)
        if found.fits and found.ready_made and found.ready_made.has_gradient:
            self._unsaved.update(member for member in match.members if member != match.last.position)
        for at in (self._rejoined[node] for node in match.nodes if node in self._rejoined):
            self.found[at] = replace(self.found[at], holds=False, is_inside_another=True)
        if motif.becomes:
            self._rejoin(match, found, motif.becomes)
        else:
            self.flow.withdraw(match.nodes)

    def _rejoin(self, match: Match, found: Found, op: str) -> None:
        operands = tuple(match.inputs[name] for name in match.motif.takes if name in match.inputs)
        is_blind = not operands or any(operand.tensor is None for operand in operands)
        # What does not fit its own operator fits no larger one that holds that operator.
        words = pattern_words(words_for(op, self._run.catalogue.family(op)), None)
        if found.misses:
            words = frozenset(word for word in words if word.startswith("@"))
        whole = Node(match.members, words, None if is_blind else operands, match.last.result, match.nodes)
        # Larger calls are written from the names that a built-in motif binds, which also tell its form.
        if match.motif not in self._run.added:
            whole.words |= {"rejoined", *(name for name in match.motif.tells if match.operands.has(name))}
            whole.match = match.operands
        self._rejoined[whole] = len(self.found) - 1
        self.flow.rejoin(whole, match.last)

    def _judged(self, match: Match, operators: Sequence[ReadyMade]) -> Found:
        inner = [self.found[self._rejoined[node]] for node in match.nodes if node in self._rejoined]
        evidence = weakest([match.evidence, *(each.evidence for each in inner)])
        fits = fits_of(operators, match.operands)
        if not fits:
            return Found(match.motif, match.members, evidence, None, operands=match.operands)
        operator, fit = min(fits, key=lambda each: len(each[1].misses))
        launched = {node.position for name, node in match.named.items() if name in match.motif.still_runs}
        still_run = tuple(member for member in match.members if member in launched | fit.kept_casts)
        readers = list(outside_reads(self.flow.graph, match, self._backward_from))
        misses = (*fit.misses, *(text for text, is_lost in readers if is_lost))
        doubts = (*match.doubts, *(text for text, _ in readers), *(d for each in inner for d in each.doubts))
        conditions = tuple(dict.fromkeys((*fit.conditions, *doubts)))
        found = Found(match.motif, match.members, evidence, operator, conditions, misses, doubts, still_run)
        tried = tuple(each for each, _ in fits)
        doubts = (*doubts, *fit.unchecked)
        return replace(found, snippet=fit.snippet, doubts=doubts, operators=tried, operands=match.operands)

    def corrected(self) -> Graph:
        graph = self.flow.graph
        inputs, stored = list(graph.inputs), set[int]()
        for match in self._matches:
            for link in match.overruled:
                inputs[link.consumer] = tuple(each for each in inputs[link.consumer] if each != link)
            for link in match.links:
                others = (
                    each
                    for each in inputs[link.consumer]
                    if each.input_slot != link.input_slot
                    or (link.input_slot is None and each.producer != link.producer)
                )
                inputs[link.consumer] = (*others, link)
            # A guess that something else reads one of its intermediates is wrong.
            returned = {
                match.last.position,
                *(node.position for name, node in match.named.items() if name in match.motif.returns),
            }
            stored |= returned - {match.last.position}
            for link in (
                k
                for node in match.nodes
                if node.position not in returned
                for k in graph.outputs[node.position]
            ):
                if not link.usable and link.consumer < len(graph) and link.consumer not in match.members:
                    inputs[link.consumer] = tuple(each for each in inputs[link.consumer] if each != link)
        facts = dict(graph.facts)
        for member in self._unsaved & facts.keys():
            facts[member] = replace(facts[member], saved=frozenset())
            for link in graph.outputs[member] if not facts[member].backward else ():
                # The result need not be stored, but the path through it still keeps units apart.
                if link.consumer < len(graph) and is_read_by_backward(graph, link, self._backward_from):
                    weakened = (
                        each._replace(firm=False) if each == link else each for each in inputs[link.consumer]
                    )
                    inputs[link.consumer] = tuple(weakened)
        return replace(graph, inputs=inputs, facts=facts, returned=frozenset(stored))


def fits_of(operators: Sequence[ReadyMade], operands: Operands) -> list[tuple[ReadyMade, Fit]]:
    return [(each, each.fit(operands)) for each in operators if _is_variant(each, operands)]


def _is_variant(operator: ReadyMade, operands: Operands) -> bool:
    try:
        return operator.variant(operands)
    except UnrecordedError:
        return False
