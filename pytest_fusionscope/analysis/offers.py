"""A change that could go into the plan, before it is known whether its kernels are free."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.base.origins import Place, shared_function, shared_place
from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind
from pytest_fusionscope.benefit.estimates import Estimate
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs

_NOWHERE = Place()


class Change(NamedTuple):
    """What the engineer does. Offers with equal changes are pooled into one item."""

    kind: ItemKind
    title: str
    snippet: str
    operator: str | None = None
    call: str | None = None
    # Changes with the same edit come and go together.
    edit: str | None = None


def removal(title: str, snippet: str, edit: str | None = None) -> Change:
    return Change(ItemKind.REMOVE, title, snippet, edit=edit)


class Outline(NamedTuple):
    """One site's dataflow, for an item's picture."""

    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    # Pairs of indices into the members, the writer first.
    links: tuple[tuple[int, int], ...] = ()
    results: tuple[Tensor | None, ...] = ()


# Never changed, but freezing would treble the cost of making one for each site.
@dataclass(slots=True, eq=False)
class Offer:
    change: Change
    members: tuple[str, ...]
    # Capture positions, a row for each site.
    positions: Integers
    # Per site. None for a removal, which saves the measured time of the members that go.
    estimate: Estimate | None
    # Indices into `members`: the kernels that no longer run, and those whose call is no longer made.
    gone: tuple[int, ...]
    calls_gone: tuple[int, ...]
    conditions: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    function: str | None = None
    # Its sites are a backward pass, which goes away only if the forward pass is changed.
    follows: bool = False
    place: Place = _NOWHERE
    # Worked out only for the offer that stands for an item.
    outline: Callable[[], Outline] = Outline


def offer_at(
    view: BlockView,
    change: Change,
    site: Members,
    estimate: Estimate | None,
    conditions: Sequence[str] = (),
    *,
    gone: Members | None = None,
    still_run: Members = (),
    follows: bool = False,
) -> Offer:
    """`gone` is for a removal that keeps some members, and `still_run` for a call that launches some."""
    graph = view.graph
    gone = site if gone is None else gone
    calls = _calls(graph, site)
    if estimate is None:
        dropped = [call for call in calls if set(call) <= set(gone)]
    else:  # one call takes the place of all
        dropped = [call for call in calls[1:] if set(call) <= set(site) and set(call).isdisjoint(still_run)]
    links = graph.links_within(site)
    is_recorded = all(member in graph.facts for member in site)
    # A recording and the profiler's call stacks name files differently, so they are not mixed.
    origins = [graph.origins[member] for member in [m for m in site if m in graph.facts] or site]
    return Offer(
        change,
        graph.ops(site),
        view.positions([site]),
        estimate,
        tuple(map(site.index, gone)),
        tuple(site.index(member) for call in dropped for member in call),
        tuple(conditions),
        tuple(dict.fromkeys(link.evidence for link in links)) or (Evidence.RECORDED,) * is_recorded,
        shared_function(origins) if any(origins) else None,
        follows,
        shared_place(origins) if any(origins) else _NOWHERE,
        partial(_outline, graph, site),
    )


def _calls(graph: Graph, site: Members) -> list[Members]:
    """The calls that launch these kernels, each with all its kernels. One aclnn call may launch helpers."""
    links = [k for m in site for k in (*graph.inputs[m], *graph.outputs[m]) if k.within_call]
    if not links:
        return [(member,) for member in sorted(site)]
    ends = {end for link in links for end in link[:2]}
    return sorted(connected_parts(sorted({*site, *ends}), links))


def _outline(graph: Graph, site: Members) -> Outline:
    links = graph.links_within(site)
    inputs, outputs = [], []
    for member in site:
        kernel = graph.kernels[member]
        fed = {link.input_slot for link in links if link.consumer == member}
        passed = {link.output_slot for link in links if link.producer == member}
        passed -= graph.needed_outside(member, site)
        inputs += [t for slot, t in data_inputs(kernel) if slot not in fed]
        outputs += [
            t
            for slot, t in enumerate(kernel.outputs or ())
            if t.shape and (slot not in passed or graph.keeps_store(member))
        ]
    return Outline(
        tuple(inputs),
        tuple(outputs),
        tuple(sorted({(site.index(k.producer), site.index(k.consumer)) for k in links if k.usable})),
        tuple(next(iter(graph.kernels[member].outputs or ()), None) for member in site),
    )
