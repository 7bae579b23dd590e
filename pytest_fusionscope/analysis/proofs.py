"""What a removal must have proven, or else ask the user to confirm."""

from __future__ import annotations

from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.dataflow.graph import Graph, Link, Members

SAME_TENSOR = "confirm that {}: a capture has no tensor ids"


def feeding(graph: Graph, position: int) -> list[Link]:
    return [link for link in graph.inputs[position] if link.usable and link.producer >= 0]


def note_unless_proven(s: Draft, graph: Graph, site: Members, what: str) -> None:
    """Only the model's code proves a link. Any other must be confirmed before a kernel goes."""
    links = graph.links_within(site)
    if not (links and all(link.proven for link in links)):
        s.condition(SAME_TENSOR.format(what))


def note_if_shared(s: Draft, graph: Graph, site: Members) -> None:
    """With the kernels gone, the result is the input itself. Only a recording shows a write to either."""
    if any(graph.facts[member].changed_later for member in site if member in graph.facts):
        s.condition("x or the result is changed in place afterwards: take x.clone() if both are still read")
