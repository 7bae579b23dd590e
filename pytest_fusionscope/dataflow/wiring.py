"""What a recording says of a graph's tensors, as short text that can be stored without the recording.

A kernel's wires are `-` if no recording explains it. Otherwise they are `f` or `b` for its pass, and then,
each after a comma:

- `1=7`: input 1 is tensor 7. `1=7/64` is that tensor expanded from 64 elements.
- `1<3.0`: input 1 is output 0 of the kernel 3 places earlier. `1~3.0` is such a link within one call.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.facts import Facts
from pytest_fusionscope.dataflow.graph import Graph, Link

UNEXPLAINED = "-"
_TENSOR = re.compile(r"(\d+)=(\d+)(?:/(\d+))?")
_LINK = re.compile(r"(\d*)([<~])(\d+)\.(\d*)")


def wires_of(graph: Graph) -> list[str]:
    numbers: dict[tuple[int, int], int] = {}
    wires = []
    for place in range(len(graph)):
        if (facts := graph.facts.get(place)) is None:
            wires.append(UNEXPLAINED)
            continue
        words = ["b" if facts.backward else "f"]
        for slot, view in facts.views.items():
            if slot is not None:
                number = numbers.setdefault((view.storage, view.offset), len(numbers))
                is_expanded = bool(view.shape and 0 in view.strides)
                words.append(f"{slot}={number}" + f"/{view.distinct_elements}" * is_expanded)
        for link in graph.inputs[place]:
            if link.producer >= 0 and (link.evidence is Evidence.RECORDED or link.within_call):
                sign = "<" if link.evidence is Evidence.RECORDED else "~"
                words.append(
                    f"{_text(link.input_slot)}{sign}{place - link.producer}.{_text(link.output_slot)}"
                )
        wires.append(",".join(words))
    return wires


def wired(graph: Graph, wires: Sequence[str]) -> Graph:
    """The kernels that have wires take their links from those alone."""
    inputs, facts = list(graph.inputs), {}
    for place, text in enumerate(wires):
        if text == UNEXPLAINED:
            continue
        views: dict[int | None, View] = {
            int(slot): _view(int(number), _number(stored)) for slot, number, stored in _TENSOR.findall(text)
        }
        facts[place] = Facts(graph.kernels[place].op, backward=text.startswith("b"), views=views)
        links = []
        for taken, sign, back, given in _LINK.findall(text):
            if 0 < int(back) <= place:
                evidence = Evidence.RECORDED if sign == "<" else Evidence.CALL
                links.append(Link(place - int(back), place, evidence, True, _number(given), _number(taken)))
        inputs[place] = tuple(links)
    return replace(graph, inputs=inputs, facts=facts)


def _view(storage: int, stored: int | None) -> View:
    if stored is None:
        return View("", storage=storage)
    return View("", (stored, 1), (1, 0), storage=storage)  # a stride of 0 marks an expanded tensor


def _text(slot: int | None) -> str:
    return "" if slot is None else str(slot)


def _number(text: str) -> int | None:
    return int(text) if text else None
