"""A change to some kernels, before it is known whether they are free and whether it pays.

The tables of fusion_scope.md and the plan choose among the same proposals, at the same price.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.base.origins import Place, shared_function, shared_place
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind, Rule
from pytest_fusionscope.benefit.estimates import Estimate
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.snippets import Draft, MisfitError, Snippet
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.operands import recorded_operators

_NOWHERE = Place()
_NOT_DRAWN = Candidate((), Rule.DECLARED)
# An index into a site's members, and a slot of that kernel.
Slot = tuple[int, int]


class Edit(NamedTuple):
    """What the engineer does. Proposals with equal edits are pooled into one item."""

    kind: ItemKind
    title: str
    operator: str | None = None
    call: str | None = None


def removal(title: str) -> Edit:
    return Edit(ItemKind.REMOVE, title)


class Outline(NamedTuple):
    """What an item says of one site."""

    conditions: tuple[str, ...]
    evidence: tuple[Evidence, ...]
    # What it reads from outside, and what is read after it.
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    # Pairs of indices into the members, the writer first.
    links: tuple[tuple[int, int], ...] = ()
    function: str | None = None
    place: Place = _NOWHERE


# Never changed, but freezing would treble the cost of making one for each site.
@dataclass(slots=True, eq=False)
class Proposal:
    """An edit at one place in the model."""

    edit: Edit
    snippet: Snippet
    ops: tuple[str, ...]
    # Capture positions, a row for each time that it ran.
    positions: Integers
    # For each of those times. None for a removal, which saves the measured time of the members that go.
    estimate: Estimate | None
    # Indices into `ops`: the kernels that no longer run, and those whose call is no longer made.
    gone: tuple[int, ...]
    calls_gone: tuple[int, ...]
    # Worked out only for an item that is listed.
    outline: Callable[[], Outline]
    # It is a backward pass, which goes away only if the forward pass is changed.
    follows: bool = False
    # Its work is still done once a step, for each shape.
    keeps_one: bool = False
    # How the rules drew it in its block. Only a proposal to build a kernel is drawn.
    candidate: Candidate = _NOT_DRAWN
    # Its kernels in their block's graph. A loop lies in no one block.
    graph: Graph | None = None
    members: Members = ()


def draft_at(view: BlockView, site: Members) -> Draft:
    return Draft(recorded_operators(view.graph, site))


def removal_at(
    view: BlockView,
    edit: Edit,
    site: Members,
    draft: Draft,
    code: str,
    gone: Members | None = None,
    *,
    follows: bool = False,
    keeps_one: bool = False,
) -> Proposal | None:
    """`gone` is for a removal that keeps some members. None if no right code can be written for the site."""
    try:
        snippet = draft.finished(code)
    except MisfitError:
        return None
    graph = view.graph
    gone = site if gone is None else gone
    dropped = [call for call in _calls(graph, site) if set(call) <= set(gone)]
    # The model has no line for what autograd launches, so that can only follow another site.
    facts = graph.facts.get(site[-1])
    return Proposal(
        edit,
        snippet,
        graph.ops(site),
        view.positions([site]),
        None,
        tuple(map(site.index, gone)),
        tuple(site.index(member) for call in dropped for member in call),
        partial(outline_at, graph, site, tuple(draft.conditions)),
        follows or bool(facts and facts.backward),
        keeps_one,
        graph=graph,
        members=site,
    )


def fusion_at(
    view: BlockView,
    edit: Edit,
    snippet: Snippet,
    site: Members,
    estimate: Estimate,
    outline: Callable[[], Outline],
    *,
    still_run: Members = (),
    follows: bool = False,
    candidate: Candidate = _NOT_DRAWN,
) -> Proposal:
    """One call takes the place of all but those that launch a kernel in `still_run`."""
    replaced = set(site).difference(still_run)
    dropped = [call for call in _calls(view.graph, site)[1:] if replaced.issuperset(call)]
    return Proposal(
        edit,
        snippet,
        view.graph.ops(site),
        view.positions([site]),
        estimate,
        tuple(range(len(site))),
        tuple([site.index(member) for call in dropped for member in call]),
        outline,
        follows,
        candidate=candidate,
        graph=view.graph,
        members=site,
    )


def _calls(graph: Graph, site: Members) -> list[Members]:
    """The calls that launch these kernels, each with all its kernels. One call may launch helpers."""
    links = [k for m in site for k in (*graph.inputs[m], *graph.outputs[m]) if k.within_call]
    if not links:
        return [(member,) for member in sorted(site)]
    ends = {end for link in links for end in link[:2]}
    return sorted(connected_parts(sorted({*site, *ends}), links))


def outline_at(
    graph: Graph, site: Members, conditions: Sequence[str] = (), matched_on: Evidence | None = None
) -> Outline:
    """`matched_on` is the evidence for the operator that was recognised there."""
    links = graph.links_within(site)
    inputs, outputs = [], []
    for index, member in enumerate(site):
        kernel = graph.kernels[member]
        fed = {link.input_slot for link in links if link.consumer == member}
        if passed := {link.output_slot for link in links if link.producer == member}:
            # A result that a later kernel only seems to read is listed too: a kernel needs to give it.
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
    recorded = [member for member in site if member in graph.facts]
    evidence = [link.evidence for link in links]
    if not links and len(recorded) == len(site):
        evidence.append(Evidence.RECORDED)
    if matched_on:
        evidence.append(matched_on)
    # A recording and the profiler's call stacks name files differently, so they are not mixed.
    origins = [graph.origins[member] for member in recorded or site]
    return Outline(
        tuple(dict.fromkeys(conditions)),
        tuple(dict.fromkeys(evidence)),
        tuple(inputs),
        tuple(outputs),
        tuple(sorted(pairs)),
        shared_function(origins) if any(origins) else None,
        shared_place(origins) if any(origins) else _NOWHERE,
    )
