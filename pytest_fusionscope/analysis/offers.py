"""A change that could go into the plan, before it is known whether its kernels are free."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.base.origins import Place, shared_function, shared_place
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind
from pytest_fusionscope.benefit.estimates import Estimate
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.snippets import Draft, MisfitError, Snippet
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs
from pytest_fusionscope.scope.operands import recorded_operators

_NOWHERE = Place()
# An index into a site's members, and a slot of that kernel.
Slot = tuple[int, int]


class Change(NamedTuple):
    """What the engineer does. Offers with equal changes are pooled into one item."""

    kind: ItemKind
    title: str
    operator: str | None = None
    call: str | None = None


def removal(title: str) -> Change:
    return Change(ItemKind.REMOVE, title)


class Outline(NamedTuple):
    """One site's dataflow: what it reads from outside, what is read after it, and its own links."""

    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    # Pairs of indices into the members, the writer first.
    links: tuple[tuple[int, int], ...] = ()


# Never changed, but freezing would treble the cost of making one for each site.
@dataclass(slots=True, eq=False)
class Offer:
    change: Change
    snippet: Snippet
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
    # Worked out only for an item that is listed.
    outline: Callable[[], Outline] = Outline
    # Its work is still done once a step, for each shape.
    keeps_one: bool = False


def draft_at(view: BlockView, site: Members) -> Draft:
    return Draft(recorded_operators(view.graph, site))


def removal_at(
    view: BlockView,
    change: Change,
    site: Members,
    draft: Draft,
    code: str,
    gone: Members | None = None,
    *,
    follows: bool = False,
    keeps_one: bool = False,
) -> Offer | None:
    """None if no right code can be written for the site."""
    try:
        snippet = draft.finished(code)
    except MisfitError:
        return None
    # The model has no line for what autograd launches, so that can only follow another site.
    facts = view.graph.facts.get(site[-1])
    follows |= bool(facts and facts.backward)
    offer = offer_at(view, change, snippet, site, None, draft.conditions, gone=gone, follows=follows)
    return replace(offer, keeps_one=keeps_one)


def offer_at(
    view: BlockView,
    change: Change,
    snippet: Snippet,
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
        snippet,
        graph.ops(site),
        view.positions([site]),
        estimate,
        tuple(map(site.index, gone)),
        tuple(site.index(member) for call in dropped for member in call),
        tuple(dict.fromkeys(conditions)),
        tuple(dict.fromkeys(link.evidence for link in links)) or (Evidence.RECORDED,) * is_recorded,
        shared_function(origins) if any(origins) else None,
        follows,
        shared_place(origins) if any(origins) else _NOWHERE,
        partial(_outline, graph, site),
    )


def _calls(graph: Graph, site: Members) -> list[Members]:
    """The calls that launch these kernels, each with all its kernels. One call may launch helpers."""
    links = [k for m in site for k in (*graph.inputs[m], *graph.outputs[m]) if k.within_call]
    if not links:
        return [(member,) for member in sorted(site)]
    ends = {end for link in links for end in link[:2]}
    return sorted(connected_parts(sorted({*site, *ends}), links))


def _outline(graph: Graph, site: Members) -> Outline:
    links = graph.links_within(site)
    inputs, outputs = [], []
    for index, member in enumerate(site):
        kernel = graph.kernels[member]
        fed = {link.input_slot for link in links if link.consumer == member}
        passed = {link.output_slot for link in links if link.producer == member}
        # A result that a later kernel only seems to read is listed too: a kernel that lacks it is of no use.
        guessed = (link for link in graph.outputs[member] if link.evidence is not Evidence.RECORDED)
        passed -= {link.output_slot for link in guessed if link.consumer not in site}
        passed -= graph.needed_outside(member, site)
        inputs += [(index, slot) for slot, _ in data_inputs(kernel) if slot not in fed]
        outputs += [
            (index, slot)
            for slot, tensor in enumerate(kernel.outputs or ())
            if tensor.bytes != 0
            and (tensor.shape or not slot)
            and (slot not in passed or graph.keeps_store(member))
        ]
    pairs = {(site.index(link.producer), site.index(link.consumer)) for link in links if link.usable}
    return Outline(tuple(inputs), tuple(outputs), tuple(sorted(pairs)))
