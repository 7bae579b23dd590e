"""What no unit may do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily, RefusalCode
from pytest_fusionscope.dataflow.graph import Graph, Link, Members
from pytest_fusionscope.dataflow.likeness import data_inputs

MAX_MEMBERS = 32
# How many other Cubes may be launched between a Cube and its epilogue, as k and v are after q.
_CUBES_PASSED = 2


class Objection(NamedTuple):
    code: RefusalCode
    members: Members
    reason: str


def objection_to(graph: Graph, members: Members) -> Objection | None:
    """Rules 2, 2b and 4c, and convexity. `members` is in order."""
    first, last = members[0], members[-1]
    if graph.region[first] != graph.region[last] or graph.kernels[first].is_wall:
        for kernel in graph.kernels[first : last + 1]:
            if kernel.family == OpFamily.ATTENTION:
                return Objection(
                    RefusalCode.CROSSES_ATTENTION, members, f"{kernel.op} is a hard anchor (rule 2)"
                )
            if kernel.opaque:
                reason = (
                    f"{kernel.op} may be attention or a collective; if it is neither, "
                    "give its family with the fusionscope_operator_families hook"
                )
                return Objection(RefusalCode.UNKNOWN_OPERATOR, members, reason)
        return Objection(
            RefusalCode.CROSSES_COMMUNICATION,
            members,
            "compute waits for communication between them (rule 2b)",
        )
    cubes = [graph.kernels[member].op for member in members if graph.kernels[member].is_cube]
    if len(cubes) > 1:
        return Objection(
            RefusalCode.TWO_CUBES, members, f"{cubes[0]} and {cubes[1]} are both matrix products (rule 4c)"
        )
    if outsider := leaves_and_returns(graph, members, is_real=lambda link: True):
        return Objection(RefusalCode.NOT_CONVEX, members, f"{outsider} both depends on the unit and feeds it")
    return None


def leaves_and_returns(graph: Graph, members: Members, is_real: Callable[[Link], bool]) -> str | None:
    """The operator outside `members` through which a path leaves them and comes back, if there is one."""
    first, last = members[0], members[-1]
    if last - first + 1 == len(members):
        return None
    inside, downstream = set(members), set()
    for position in range(first + 1, last + 1):
        for link in filter(is_real, graph.inputs[position]):
            if position in inside and link.producer in downstream:
                return graph.kernels[link.producer].op
            if position not in inside and (link.producer in inside or link.producer in downstream):
                downstream.add(position)
    return None


def may_return(graph: Graph, members: Members) -> bool:
    """A kernel among them feeds them from an unlinked input, which may be a view of one of their results."""
    inside = set(members)
    for outsider in {
        k.producer for m in members for k in graph.inputs[m] if k.producer > members[0]
    } - inside:
        linked = {link.input_slot for link in graph.inputs[outsider]}
        made = {t.dtype for m in members if m < outsider for t in graph.kernels[m].outputs or ()}
        if any(slot not in linked and t.dtype in made for slot, t in data_inputs(graph.kernels[outsider])):
            return graph.kernels[outsider].is_vector
    return False


def too_long(members: Members) -> Objection | None:
    if len(members) > MAX_MEMBERS:
        return Objection(RefusalCode.TOO_LONG, members, f"a unit holds at most {MAX_MEMBERS} kernels")
    return None


def soon_after(graph: Graph, cube: int) -> Iterator[int]:
    """The kernels that are launched soon enough after a Cube to be its epilogue."""
    cubes_passed = 0
    for position in range(cube + 1, min(len(graph), cube + 4 * MAX_MEMBERS)):
        is_cube = graph.kernels[position].is_cube
        cubes_passed += is_cube
        if graph.region[position] != graph.region[cube] or cubes_passed > _CUBES_PASSED:
            return
        if not is_cube:
            yield position
