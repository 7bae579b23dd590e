"""A decomposed backward pass, tied by a recording to the call that replaces its forward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.fusions import backward_of
from pytest_fusionscope.analysis.proposals import Proposal
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts
from pytest_fusionscope.dataflow.recording.launches import any_layer
from pytest_fusionscope.scope.objections import leaves_and_returns

_Owners = dict[object, Counter[ReadyMade | None]]


def tied_backward(views: Sequence[BlockView]) -> Iterator[Proposal]:
    """Autograd's kernels for a line or a function go away if the call replaces all of its forward kernels."""
    owners: _Owners = defaultdict(Counter)
    for view in views:
        held = _operator_of_each_kernel(view)
        for position, facts in view.graph.facts.items():
            for key in () if facts.backward else _keys(view.graph.origins[position]):
                owners[key][held.get(position)] += len(view.block.rows)
    for view in views:
        graph = view.graph
        groups: dict[tuple[ReadyMade, str | None], list[int]] = defaultdict(list)
        for position in sorted(at for at, facts in graph.facts.items() if facts.backward):
            origin = graph.origins[position]
            owner = next((owners[key] for key in _keys(origin) if key in owners), None)
            if origin and owner and None not in owner and position not in view.held:
                operator = owner.most_common(1)[0][0]
                assert operator
                group = groups[operator, origin.path]
                group += [] if _accumulates(graph, position, group) else [position]
        for (operator, _), members in groups.items():
            yield from (backward_of(view, operator, site) for site in _sites(graph, members))


def _operator_of_each_kernel(view: BlockView) -> dict[int, ReadyMade]:
    """The largest that has a backward pass of its own. A MatMul's stays as it is."""
    held: dict[int, ReadyMade] = {}
    for found in view.patterns.found:
        ready, has_cube = found.ready_made, any(view.graph.kernels[m].is_cube for m in found.members)
        is_used = found.fits and (found.holds or found.is_inside_another)
        if ready and ready.has_gradient and is_used and (not has_cube or "Attention" in ready.kernel):
            held |= dict.fromkeys(set(found.members) - set(found.still_run), ready)
    return held


def _keys(origin: Origin | None) -> Iterator[object]:
    """Its line, and then its function. A line that only takes a view launches nothing in the forward pass."""
    if origin and origin.frames:
        path = origin.path and any_layer(origin.path)
        yield origin.frames, path
        yield origin.frames[:-1], origin.frames[-1][:2], path


def _accumulates(graph: Graph, position: int, group: Sequence[int]) -> bool:
    """Adding a gradient from elsewhere is still needed."""
    facts = graph.facts[position]
    from_inside = sum(link.producer in group for link in graph.inputs[position])
    return facts.operator == "add" and len(facts.operands) == 2 and from_inside < 2


def _sites(graph: Graph, members: list[int]) -> Iterator[Members]:
    """Kernels that hang together, through results or through the gradient that they share."""
    links, first_readers = graph.links_within(set(members)), dict[object, int]()
    for member in members:
        for link in (each for each in graph.inputs[member] if each.proven):
            producer = graph.facts.get(graph.ring.fold(link.producer))
            if producer and producer.backward:
                links.append(
                    Link(first_readers.setdefault(link.producer, member), member, link.evidence, True)
                )
    for site in connected_parts(members, links):
        is_one_region = graph.region[site[0]] == graph.region[site[-1]]
        if len(site) > 1 and is_one_region and not leaves_and_returns(graph, site, lambda link: link.firm):
            yield site
