"""What no unit may do."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily, RefusalCode
from pytest_fusionscope.dataflow.graph import Graph, Members

MAX_MEMBERS = 32


class Objection(NamedTuple):
    code: RefusalCode
    members: Members
    reason: str


def objection_to(graph: Graph, members: Members) -> Objection | None:
    """Rules 2, 2b and 4c, and convexity. `members` is in order."""
    first, last = members[0], members[-1]
    families = [graph.kernels[member].family for member in members]
    if graph.region[first] != graph.region[last] or OpFamily.ATTENTION in families:
        for kernel in graph.kernels[first : last + 1]:
            if kernel.family == OpFamily.ATTENTION:
                return Objection(
                    RefusalCode.CROSSES_ATTENTION, members, f"{kernel.op} is a hard anchor (rule 2)"
                )
        return Objection(
            RefusalCode.CROSSES_COMMUNICATION,
            members,
            "compute waits for communication between them (rule 2b)",
        )
    cubes = [graph.kernels[member].op for member in members if graph.kernels[member].is_cube]
    if len(cubes) > 1:
        return Objection(
            RefusalCode.TWO_CUBES, members, f"{cubes[0]} and {cubes[1]} are both Cubes (rule 4c)"
        )
    if last - first + 1 == len(members):
        return None
    inside, downstream = set(members), set()
    for position in range(first + 1, last + 1):
        for link in graph.inputs[position]:
            if position in inside and link.producer in downstream:
                outsider = graph.kernels[link.producer].op
                return Objection(
                    RefusalCode.NOT_CONVEX, members, f"{outsider} both depends on the unit and feeds it"
                )
            if position not in inside and (link.producer in inside or link.producer in downstream):
                downstream.add(position)
    return None


def too_long(members: Members) -> Objection | None:
    if len(members) > MAX_MEMBERS:
        return Objection(RefusalCode.TOO_LONG, members, f"a unit holds at most {MAX_MEMBERS} kernels")
    return None
