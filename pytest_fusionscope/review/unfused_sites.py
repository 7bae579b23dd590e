"""Search a whole capture for a chain, or for what a fused operator stands for.

An analysis looks at what repeats. One layer that lost its fusion does not, so each distinct step is searched.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers, Mask
from pytest_fusionscope.catalogue.name_parts import parts_of
from pytest_fusionscope.catalogue.operators import entry_of, is_backward, stem
from pytest_fusionscope.catalogue.ready_made import COPIES, ReadyMade
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.review.chain_names import (
    asks_for_a_version,
    common_name,
    names_for,
    require_known,
)
from pytest_fusionscope.scope.declared import find_chain, is_named
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.run import Run

# The catalogue's operators for these two families. Any of a family stands for that one's unfused form.
_ATTENTION, _ROPE = "flashattentionscore", "rotarypositionembedding"
_FILLERS = re.compile(r"^(?:hcom|npu|triton|_*fused)_|_kernel$|_?and(?=_?mul)|_")


class Site(NamedTuple):
    ops: tuple[str, ...]
    # 0-based data rows.
    rows: list[int]
    # Counted from 0, or -1 outside the steps.
    step: int


class _Stage(NamedTuple):
    """A kernel, or the kernels of one decomposed operator."""

    parts: tuple[str, ...]
    members: Members


class Searcher:
    def __init__(self, capture: Capture, configuration: Configuration) -> None:
        capture.require_order()
        self._capture, self._configuration = capture, configuration

    @cached_property
    def _lines(self) -> list[tuple[Graph, Integers]]:
        """The graph of a step of each kind, and its kernels' capture positions."""
        capture, steps = self._capture, self._capture.steps.by_repeats()
        spans = list(dict(zip(steps.kinds.tolist(), map(tuple, steps.spans.tolist()), strict=True)).values())
        # Without ids, a step may begin in the middle of a chain, and rows may lie outside the steps.
        if not steps.numbered:
            first, length, end = int(steps.spans[0, 0]), int(steps.lengths[0]), len(steps.rows)
            last = max(int(steps.spans[-1, 0]) - length, first)
            spans = [(0, first + 2 * length), (last, end)] if last > first else [(0, end)]
        lines, linker = [], Linker(self._configuration.recordings.for_capture(capture).clues)
        for rows in (steps.rows[low:high] for low, high in spans):
            beside = ~capture.on_critical_stream[rows] & ~capture.communication[rows]
            for own in (rows[~beside], rows[beside]):
                if len(own):
                    lines.append((linker.chain(median_kernels(capture, own[None, :])), own))
        return lines

    def runs(self, operator: str) -> bool:
        return bool(self._computing(operator).any())

    def _computing(self, operator: str) -> Mask:
        """Its launches, and those of a larger fusion that absorbed it."""
        op, wanted = self._capture.op, "+".join(("", *_parts(operator), ""))
        absorbing = op.where(
            len(wanted) > 1 and wanted in "+".join(("", *_parts(each), "")) for each in op.values
        )
        larger = op.where(len(_parts(each)) > len(_parts(operator)) for each in op.values)
        return self._launches(operator) | (self._capture.warm & absorbing & larger)

    def _launches(self, operator: str) -> Mask:
        """By its type in any version, in place or not, or by its kernel's name."""
        capture = self._capture
        names = capture.table.text("name")
        named = capture.op.where(stem(op) == stem(operator) for op in capture.op.values)
        return capture.warm & (named | names.where(is_named(operator, name) for name in names.values))

    def chain(self, ops: Sequence[str]) -> list[Site]:
        """By its members' types in any version, or by their kernels' names."""
        require_known(ops, self._capture, self._configuration.catalogue)
        meant = {} if asks_for_a_version(ops) else {common_name(op): op for op in ops}
        wanted = [meant.get(common_name(op), op) for op in ops]

        def as_asked(kernel: Kernel) -> Kernel:
            name = next((meant[each] for each in names_for(kernel.op) if each in meant), None)
            by_own_name = any(is_named(op, kernel.name) for op in wanted)
            return replace(kernel, name=name) if name and not by_own_name else kernel

        def search(graph: Graph) -> Iterator[Members]:
            renamed = replace(graph, kernels=list(map(as_asked, graph.kernels)))
            for site in find_chain(renamed, wanted, graph.ring):
                if all(
                    _may_be_joined(*pair) for pair in pairwise(graph.kernels[member] for member in site)
                ) or (len(graph.links_within(site)) >= len(site) - 1):
                    yield site

        return self._found([list(search(graph)) for graph, _ in self._lines])

    def most_calls(self, operator: str) -> int:
        """Its launches in the step that has most."""
        numbers = self._capture.steps.numbers[self._computing(operator)]
        return int(np.bincount(numbers, minlength=1).max())

    def most_in_a_step(self, sites: Sequence[Site]) -> int:
        return max(Counter(site.step for site in sites).values(), default=0)

    def can_name(self, ops: Sequence[str]) -> bool:
        """Whether `chain` takes these."""
        try:
            require_known(ops, self._capture, self._configuration.catalogue)
        except FusionscopeError:
            return False
        return not any("+" in op for op in ops)

    def knows_unfused(self, operator: str) -> bool:
        """Whether `unfused` has anything to look for."""
        return any(self._catalogued(op) or len(_parts(op)) > 1 for op in self._types(operator))

    def unfused(self, operator: str) -> list[Site]:
        """Where the operator's mathematics runs as separate kernels."""
        by_line: list[list[Members]] = [[] for _ in self._lines]
        for op in self._types(operator):
            names, parts = self._catalogued(op), _parts(op)
            for sites, patterns, (_, positions) in zip(by_line, self._patterns, self._lines, strict=True):
                sites += _recognised(patterns, names)
                if len(parts) > 1:
                    held = {member for site in sites for member in site}
                    spelled = _spelled(patterns.graph, self._stages(patterns, positions), parts)
                    sites += [site for site in spelled if held.isdisjoint(site)]
        return self._found(by_line)

    def _types(self, operator: str) -> list[str]:
        """A guard may give a kernel's name in place of its type."""
        op = self._capture.op
        return [operator, *(op.values[code] for code in np.unique(op.codes[self._launches(operator)]))]

    def _catalogued(self, op: str) -> set[str]:
        """The names under which the catalogue and the extensions know its unfused form."""
        catalogue, name = self._configuration.catalogue, _plain(op)
        family, direction = catalogue.family(op), "grad" * is_backward(op)
        names = {stem(op), name, stem(entry_of(name).counts_as or name)}
        if len(parts := _parts(op)) > 1:
            names |= {other for other in self._replaceable if parts_of(other) == parts}
        if family is OpFamily.ROPE:
            names.add(_ROPE + direction)
        # The family also holds linear attention, which has no softmax.
        if family is OpFamily.ATTENTION and re.search("attention|attn|mla|mha|sdpa", name):
            names.add(_ATTENTION + direction)
        return names & self._replaceable

    @cached_property
    def _run(self) -> Run:
        return Run.of(self._capture, self._configuration.catalogue, self._configuration.chip)

    @cached_property
    def _replaceable(self) -> set[str]:
        """The names of the operators that replace a pattern."""
        names = {_name_of(operator) for operators in self._run.sought.values() for operator in operators}
        return names | {stem(motif.becomes) for motif in self._run.added if motif.becomes}

    @cached_property
    def _patterns(self) -> list[Patterns]:
        return [Patterns(graph, self._run) for graph, _ in self._lines]

    def _stages(self, patterns: Patterns, positions: Integers) -> list[_Stage]:
        """In launch order, less the collectives that run beside compute."""
        capture = self._capture
        rejoined = {
            member: _Stage(_parts(each.motif.becomes), each.members)
            for each in patterns.found
            if each.motif.becomes
            for member in each.members
        }
        stages, awaited = [], -1
        for at, position in reversed(list(enumerate(positions.tolist()))):
            if not capture.communication[position]:
                awaited = int(capture.awaited[position])
            elif position != awaited:
                continue
            stage = rejoined.get(at) or _Stage(_parts(patterns.graph.kernels[at].op), (at,))
            if at == stage.members[-1]:
                stages.append(stage)
        return stages[::-1]

    def _found(self, by_line: Sequence[Sequence[Members]]) -> list[Site]:
        step = self._capture.steps.numbers
        sites = {
            int(positions[site[0]]): Site(
                graph.ops(site),
                self._capture.table.row[positions[list(site)]].tolist(),
                int(step[positions[site[0]]]),
            )
            for (graph, positions), own in zip(self._lines, by_line, strict=True)
            for site in own
        }
        return [sites[first] for first in sorted(sites)]


def _plain(op: str) -> str:
    """`fused_add_rms_norm_kernel` gives `addrmsnorm`, and `SiluAndMul` gives `silumul`."""
    name = _FILLERS.sub("", stem(op))
    return name.removeprefix("fused") if "_" in op else name


@cache
def _parts(op: str) -> tuple[str, ...]:
    """The operators that it stands for, or nothing if its name holds any other word."""
    name = common_name(_plain(op))
    entry = entry_of(name)
    return parts_of(stem(entry.extends or entry.counts_as or name))


def _name_of(entry: ReadyMade) -> str:
    # A Pattern's operator is any text, which may begin with the kernel's type.
    return stem(entry.kernel.partition(" ")[0]) + "grad" * entry.motif.is_backward


def _recognised(patterns: Patterns, names: set[str]) -> Iterator[Members]:
    """Near misses and alternatives count too: the operator runs in this capture, so it can."""
    for found in patterns.found:
        own = set(map(_name_of, found.operators))
        launched = " ".join(map(stem, patterns.graph.ops(found.members)))
        # Add+RmsNorm+DynamicQuant is recognised only as a whole, but holds an unfused AddRmsNorm too.
        is_part = not (found.motif.is_backward or found.motif.becomes) and any(
            each.startswith(name) and name not in launched for name in names for each in own
        )
        if is_part or names & {*own, stem(found.motif.becomes or "")}:
            yield tuple(member for member in found.members if member not in found.still_run)


def _spelled(graph: Graph, stages: Sequence[_Stage], parts: tuple[str, ...]) -> Iterator[Members]:
    """Runs of several stages whose names add up to `parts`, with nothing between them but copies."""
    for start in range(len(stages)):
        members: Members = ()
        left = parts
        for stage in (stages[at] for at in range(start, len(stages))):
            if stage.parts and stage.parts != parts and stage.parts == left[: len(stage.parts)]:
                if members and not _may_feed(graph, members[-1], stage.members):
                    break
                members, left = members + stage.members, left[len(stage.parts) :]
            elif not (members and graph.kernels[stage.members[0]].words & {*COPIES, "memset"}):
                break
            if not left:
                yield members
                break


def _may_feed(graph: Graph, writer: int, readers: Members) -> bool:
    written = {t.elements for t in graph.kernels[writer].outputs or () if t.shape}
    read = {t.elements for reader in readers for t in graph.kernels[reader].inputs or () if t.shape}
    return not (written and read) or not written.isdisjoint(read)


def _may_be_joined(one: Kernel, other: Kernel) -> bool:
    """Neighbours in launch order are no chain if their shapes show that they share no tensor."""
    sizes = [{t.elements for t in (*(k.inputs or ()), *(k.outputs or ())) if t.shape} for k in (one, other)]
    return not all(sizes) or not sizes[0].isdisjoint(sizes[1])
