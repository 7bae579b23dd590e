"""The first round: rejoin decomposed operators, then draw all-Vec (rule 3) and Cube-led (rule 4) units."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from pytest_fusionscope.base.vocabulary import Evidence, RefusalCode, Rule
from pytest_fusionscope.catalogue.operators import EPILOGUE_FAMILIES, SOFT_ANCHORS
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.matching import Candidate, Node, Patterns
from pytest_fusionscope.scope.objections import Objection, objection_to, soon_after, too_long

_EPILOGUE_WORDS = frozenset(f"@{family}" for family in EPILOGUE_FAMILIES)
_ANCHOR_WORDS = frozenset(f"@{family}" for family in SOFT_ANCHORS)


def draw(patterns: Patterns) -> tuple[list[Candidate], list[Objection]]:
    """Candidates may share kernels; the plan settles that."""
    objections: list[Objection] = []
    candidates = list(_recognised(patterns))
    closed = {*patterns.set_aside, *(member for candidate in candidates for member in candidate.members)}
    candidates += [
        patterns.named(members, Rule.VECTOR) for members in _vector_groups(patterns, closed, objections)
    ]
    for position, kernel in enumerate(patterns.graph.kernels):
        leads = kernel.is_cube and not kernel.is_wall and position not in patterns.set_aside
        if leads and (candidate := _cube_led(patterns, position, objections)):
            candidates.append(candidate)
    return candidates, objections


def _recognised(patterns: Patterns) -> Iterator[Candidate]:
    """The Vec sites of patterns. One with no operator yields to one that has, and to a larger."""
    taken = {member for found in patterns.found if found.holds for member in found.members}
    for found in patterns.found:
        is_free = found.holds or taken.isdisjoint(found.members)
        if is_free and not patterns.graph.kernels[found.members[0]].is_cube and patterns.is_buildable(found):
            taken.update(found.members)
            rule = Rule.REJOINED if found.motif.becomes else Rule.VECTOR
            yield Candidate(found.members, rule, found.motif, True, found)


def _vector_groups(patterns: Patterns, closed: set[int], objections: list[Objection]) -> list[Members]:
    graph = patterns.graph
    groups: dict[int, Members] = {
        position: (position,)
        for position, kernel in enumerate(graph.kernels)
        if kernel.is_vector and position not in closed
    }
    is_anchor = [not _ANCHOR_WORDS.isdisjoint(words) for words in patterns.words()]
    anchors_before = [0, *accumulate(is_anchor)]
    for position, kernel in enumerate(graph.kernels):
        for link in graph.inputs[position]:
            if link.producer < 0 or not (link.firm or link.producer == position - 1):
                continue
            if link.evidence is Evidence.ORDER:
                continue
            pair = (link.producer, position)
            if link.producer not in groups or position not in groups:
                is_unknown = kernel.opaque or graph.kernels[link.producer].opaque
                objections += _unknown_neighbour(graph, pair) if link.firm and is_unknown else ()
            elif groups[link.producer] is groups[position]:
                continue
            elif not link.firm:
                if not any(other.firm for other in graph.inputs[position]):
                    reason = (
                        f"{kernel.op}'s input matches several outputs, or the two are one loop over tensors"
                    )
                    objections.append(Objection(RefusalCode.WEAK_LINK, pair, reason))
            else:
                merged = tuple(sorted(groups[link.producer] + groups[position]))
                held = sum(is_anchor[member] for member in merged)
                spanned = anchors_before[merged[-1] + 1] - anchors_before[merged[0]]
                # A second norm or rope ends the region; rule 5 may still merge across it.
                if held > 1 or spanned > held:
                    continue
                if objection := objection_to(graph, merged) or too_long(merged):
                    objections.append(objection)
                else:
                    groups |= dict.fromkeys(merged, merged)
    return [members for first, members in groups.items() if len(members) > 1 and members[0] == first]


def _unknown_neighbour(graph: Graph, pair: Members) -> Iterator[Objection]:
    for one, other in (pair, pair[::-1]):
        neighbour = graph.kernels[other]
        if graph.kernels[one].opaque and (neighbour.is_vector or neighbour.is_cube):
            yield from filter(None, [objection_to(graph, pair)])


def _following(patterns: Patterns, cube: int) -> list[Node]:
    following = (patterns.node(at) for at in soon_after(patterns.graph, cube) if at not in patterns.set_aside)
    return [node for node in dict.fromkeys(following) if node.members[0] > cube]


def _cube_led(patterns: Patterns, cube: int, objections: list[Objection]) -> Candidate | None:
    graph, sites, seed = patterns.graph, patterns.led_by(cube), {cube}
    nodes = _following(patterns, cube) if sites or any(k.usable for k in graph.outputs[cube]) else []
    if sites:
        seed = set(sites[0].members)
    members = tuple(sorted(seed))
    for node in _downstream(graph, seed, nodes):
        grown = tuple(sorted(members + node.members))
        if objection := objection_to(graph, grown) or too_long(grown):
            objections.append(objection)
            break
        members = grown
    if len(members) == 1:
        objections += _why_alone(graph, cube)
        return None
    vector_us = sum(graph.kernels[member].duration_us for member in members[1:])
    return patterns.named(
        members,
        Rule.CUBE_WITH_SMALL_EPILOGUE
        if vector_us <= graph.kernels[cube].duration_us
        else Rule.CUBE_WITH_LARGE_EPILOGUE,
    )


def _downstream(graph: Graph, seed: set[int], nodes: list[Node]) -> Iterator[Node]:
    """The epilogues that firm links join to the seed."""
    reached = set(seed)
    for node in nodes:
        if _EPILOGUE_WORDS.isdisjoint(node.words) or node.members[0] in reached:
            continue
        if any(link.firm and link.producer in reached for at in node.members for link in graph.inputs[at]):
            reached.update(node.members)
            yield node


def _why_alone(graph: Graph, cube: int) -> Iterator[Objection]:
    if cube + 1 == len(graph) or cube + 1 in graph.piece_starts:
        return
    pair, after = (cube, cube + 1), graph.kernels[cube + 1]
    links = [link for link in graph.inputs[cube + 1] if link.producer == cube]
    if not after.is_vector:
        if any(link.firm for link in links) and (objection := objection_to(graph, pair)):
            yield objection
    elif not any(link.firm for link in links):
        why = (
            "no shapes are recorded"
            if links and links[0].evidence is Evidence.ORDER
            else "no input firmly matches"
        )
        yield Objection(
            RefusalCode.NO_LINK,
            pair,
            f"nothing shows that {after.op} reads the matrix product: {why} (rule 4b)",
        )
    else:
        reason = (
            f"a matrix product's unit stops before {after.op}, "
            f"which is or begins a {_stopper(graph, cube + 1)} (rule 4c)"
        )
        yield objection_to(graph, pair) or Objection(RefusalCode.EPILOGUE_STOPS, pair, reason)


def _stopper(graph: Graph, position: int) -> str:
    family = graph.kernels[position].family
    if graph.kernels[position].is_custom:
        return "custom kernel"
    return "decomposed operator" if family in EPILOGUE_FAMILIES else f"{family} kernel"
