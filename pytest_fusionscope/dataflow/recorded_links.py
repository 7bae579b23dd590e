"""The evidence `recorded`: aligned kernels take their links from the recording, and the rest keep theirs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_fusionscope.base.tensors import Tensors
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.facts import Facts
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.likeness import undoes
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource, Overruled
from pytest_fusionscope.dataflow.recording.reading import Said


def _link(graph: Graph, clues: Clues) -> Linking:
    if not clues.explainer:
        return Linking(graph)
    explained = clues.explainer.explain(graph.kernels, cyclic=graph.cyclic)
    inputs, origins = list(graph.inputs), list(graph.origins)
    overruled: list[Overruled] = []
    facts: dict[int, Facts] = {}
    for position, said in explained.items():
        doubted = set(_doubted(graph, position, said))
        recorded = [link for link in said.links if link.input_slot not in doubted]
        settled = {link.input_slot for link in recorded}
        kept = [
            link
            for link in graph.inputs[position]
            if link.input_slot in doubted or _stands(link, said, settled)
        ]
        inputs[position], origins[position] = (*kept, *recorded), said.origin
        tensors = {slot: name for slot, name in said.facts.tensors.items() if slot not in doubted}
        facts[position] = replace(said.facts, tensors=tensors)
        overruled += _refuted(graph, position, inputs[position])
    return Linking(replace(graph, inputs=inputs, origins=origins, facts=facts), tuple(overruled))


def _doubted(graph: Graph, position: int, said: Said) -> Iterator[int | None]:
    """The device may run a kernel between a recorded writer and its reader, as dropout or Triton does."""

    def is_between(kernel: int, link: Link) -> bool:
        return link.producer < kernel < position and kernel + said.shift not in said.aligned

    for link in (each for each in said.links if each.input_slot is not None and not each.helps):
        if any(
            each.firm and each.input_slot == link.input_slot and is_between(each.producer, link)
            for each in graph.inputs[position]
        ):
            yield link.input_slot
        made = (graph.kernels[link.producer].outputs or ())[link.output_slot or 0 :]
        repeat = link.producer - graph.ring.fold(link.producer)
        for reading in graph.outputs[link.producer - repeat]:
            passed_on = graph.kernels[graph.ring.fold(reading.consumer)].outputs or ()
            if is_between(reading.consumer + repeat, link) and _sizes(made[:1]) == _sizes(passed_on[:1]):
                yield link.input_slot


def _sizes(tensors: Tensors) -> list[tuple[str, int | None]]:
    return [(tensor.dtype, tensor.elements) for tensor in tensors]


def _stands(link: Link, said: Said, settled: set[int | None]) -> bool:
    """Whether an inferred link is left by what the recording says."""
    is_aligned = link.producer + said.shift in said.aligned
    if link.input_slot is None:  # launch order, or a function's word
        return not (is_aligned and (settled or said.from_outside))
    if link.input_slot in settled:
        return False
    if link.input_slot not in said.from_outside:
        return True
    return not is_aligned and said.facts.views[link.input_slot].source not in ("parameter", "buffer")


def _refuted(graph: Graph, position: int, links: tuple[Link, ...]) -> Iterator[Overruled]:
    """The neighbours that a reader of the capture would take for a chain."""
    kernel, producer = graph.kernels[position], position - 1
    if producer < 0 or not kernel.is_vector or any(link.producer == producer for link in links):
        return
    guessed = any(
        k.producer == producer and k.firm and k.evidence is Evidence.SHAPE for k in graph.inputs[position]
    )
    if undoes(kernel, graph.kernels[producer]) and kernel.inputs:
        yield Overruled(producer, position, "the recording shows that these two convert different tensors")
    elif guessed:
        one, other = graph.ops((producer, position))
        reason = f"the shapes link {one} to {other}, but in the recording it does not read that result"
        yield Overruled(producer, position, reason)


RECORDING = LinkSource("a recording", rank=40, link=_link, needs_a_line=True)
