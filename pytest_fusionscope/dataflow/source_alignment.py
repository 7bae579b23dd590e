"""Rule 1 from source: lay traced functions over a block, and let their dataflow correct the shape links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource, Overruled
from pytest_fusionscope.dataflow.source_trace import Traced

# A view in the code may launch copies that the code does not show.
_COPY_WORDS = frozenset({"@layout", "@slice", "cast", "broadcastto", "memset"})
_MAX_COPIES_IN_A_ROW = 4


class _Placed(NamedTuple):
    step: int
    position: int
    producers: frozenset[int]
    copies: tuple[int, ...]


def _align(graph: Graph, clues: Clues) -> Linking:
    if not clues.traced:
        return Linking(graph)
    fits = defaultdict(list)
    for function in clues.traced:
        for start in range(len(graph)):
            if placed := _fit(graph.kernels, function, start):
                fits[tuple(each.position for each in placed)].append((function, placed))
    inputs, origins = list(graph.inputs), list(graph.origins)
    taken: set[int] = set()
    aligned: set[str] = set()
    ambiguous, overruled = set(), []
    for positions in sorted(fits, key=lambda positions: (-len(positions), positions)):
        span = range(positions[0], positions[-1] + 1)
        if not taken.isdisjoint(span):
            continue
        taken.update(span)
        # A caller that adds no kernel of its own fits too; the innermost lines tell real rivals apart.
        by_lines = {
            tuple(f.steps[p.step].frames[-1] for p in placed): (f, placed) for f, placed in fits[positions]
        }
        owners = sorted({lines[0].function for lines in by_lines})
        if len(owners) > 1:
            ambiguous.add(tuple(owners))
            continue
        function, placed = min(fits[positions], key=lambda fit: len(fit[0].steps[fit[1][0].step].frames))
        for each in placed:
            frames = function.steps[each.step].frames
            aligned.update(frame.function for frame in frames)
            for position in (*each.copies, each.position):
                origins[position] = origins[position] or Origin(frames)
            overruled += _correct_links(graph, inputs, each, set(positions), function.function)
    corrected = replace(graph, inputs=inputs, origins=origins)
    return Linking(corrected, tuple(overruled), frozenset(aligned), frozenset(ambiguous))


def _fit(kernels: Sequence[Kernel], function: Traced, start: int) -> list[_Placed] | None:
    placed: list[_Placed] = []
    made_by: list[frozenset[int]] = []
    copies: list[int] = []
    position = start
    for index, step in enumerate(function.steps):
        producers = frozenset().union(*(made_by[read] for read in step.reads))
        ahead = position
        while ahead < len(kernels) and not _is_step(
            kernels, step.words, ahead, producers, [*copies, *range(position, ahead)]
        ):
            skippable = (
                placed and kernels[ahead].words & _COPY_WORDS and ahead - position < _MAX_COPIES_IN_A_ROW
            )
            ahead = ahead + 1 if skippable else len(kernels)
        if ahead < len(kernels):
            placed.append(_Placed(index, ahead, producers, tuple(range(position, ahead))))
            copies += range(position, ahead)
            made_by.append(frozenset({ahead}))
            position = ahead + 1
        elif step.optional:
            made_by.append(producers)
        else:
            return None
    # Two operator names alone fit by chance; with shapes checked they do not.
    has_shapes = all(kernels[each.position].inputs is not None for each in placed)
    return placed if has_shapes or len(placed) > 2 else None


def _is_step(
    kernels: Sequence[Kernel],
    words: frozenset[str],
    position: int,
    producers: frozenset[int],
    copies: list[int],
) -> bool:
    """The operator fits, and each result that the code passes to it has the size of something it reads."""
    if not kernels[position].words & words:
        return False
    if kernels[position].inputs is None:
        return True
    read = {tensor.elements for reader in (position, *copies) for tensor in kernels[reader].inputs or ()}
    return all(
        (outputs := kernels[producer].outputs) is None or any(tensor.elements in read for tensor in outputs)
        for producer in producers
    )


def _correct_links(
    graph: Graph, inputs: list[tuple[Link, ...]], placed: _Placed, aligned: set[int], function: str
) -> list[Overruled]:
    overruled = []
    for position in (*placed.copies, placed.position):
        kept = []
        for link in inputs[position]:
            if link.producer in placed.producers or link.producer in placed.copies:
                kept.append(link._replace(evidence=Evidence.CODE, firm=True))
            elif link.producer not in aligned:
                kept.append(link)
            elif link.firm:
                one, other = graph.ops((link.producer, position))
                reason = f"the shapes link {one} to {other}, but in {function} it does not read that result"
                overruled.append(Overruled(link.producer, position, reason))
        inputs[position] = tuple(kept)
    linked = {link.producer for position in (*placed.copies, placed.position) for link in inputs[position]}
    for producer in sorted(placed.producers - linked):
        link = _code_link(graph.kernels, producer, placed.position, inputs[placed.position])
        inputs[placed.position] = (
            *(k for k in inputs[placed.position] if k.input_slot is None or k.input_slot != link.input_slot),
            link,
        )
    return overruled


def _code_link(kernels: Sequence[Kernel], producer: int, consumer: int, existing: Sequence[Link]) -> Link:
    confirmed = {link.input_slot for link in existing if link.evidence == Evidence.CODE}
    for output_slot, output in enumerate(kernels[producer].outputs or ()):
        for input_slot, tensor in enumerate(kernels[consumer].inputs or ()):
            if input_slot not in confirmed and tensor.elements == output.elements:
                return Link(producer, consumer, Evidence.CODE, True, output_slot, input_slot)
    return Link(producer, consumer, Evidence.CODE, True)


def _findings(clues: Clues, alignments: Sequence[Linking]) -> Iterator[Finding]:
    if (traced := clues.traced) is None:
        return
    ambiguous = sorted({group for alignment in alignments for group in alignment.ambiguous})
    for group in ambiguous:
        yield warning("source-ambiguous", f"{' and '.join(group)} fit the same kernels, so neither is named")
    placed = {name for alignment in alignments for name in alignment.aligned}.union(*ambiguous)
    if unaligned := list(dict.fromkeys(each.function for each in traced if each.function not in placed)):
        yield warning(
            "source-unaligned",
            "these functions do not align with any block, so their kernels rest on shapes: "
            f"{', '.join(unaligned)}",
        )
    elif not traced:
        yield warning(
            "source-unaligned", "the source has no function with two or more tensor operations to align"
        )


SOURCE_FILES = LinkSource("source files", rank=30, link=_align, needs_a_line=True, findings=_findings)
