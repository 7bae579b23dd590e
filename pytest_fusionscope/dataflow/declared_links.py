"""The user's word as evidence: kernels that they name as one chain are one chain."""

from __future__ import annotations

from itertools import pairwise

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts


def bridging_links(graph: Graph, members: Members) -> list[Link]:
    """The links that the user's word adds, to make `members` one chain."""
    links = [link for link in graph.links_within(members) if link.evidence is not Evidence.ORDER]
    added: list[Link] = []
    if len(connected_parts(members, links)) == 1:
        return added
    for producer, consumer in pairwise(members):
        if not any(producer in part and consumer in part for part in connected_parts(members, links + added)):
            added.append(Link(producer, consumer, Evidence.DECLARED, True))
    return added
