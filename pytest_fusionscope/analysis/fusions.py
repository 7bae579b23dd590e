"""A block's offers to call an operator that exists, or to build a kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from pytest_fusionscope.analysis import notes
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.loops import SUM_OF_NORMS
from pytest_fusionscope.analysis.offers import Change, Offer, Outline, offer_at
from pytest_fusionscope.analysis.refusals import site_objection
from pytest_fusionscope.analysis.results import BlockPlan, RecognisedOperator
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind, OpFamily, Rule
from pytest_fusionscope.benefit import estimates
from pytest_fusionscope.benefit.models import DURATIONS, BenefitModel
from pytest_fusionscope.benefit.site import Site, measure_site
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.dataflow.declared_links import bridging_links
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts
from pytest_fusionscope.scope.objections import objection_to

_OPERATORS_IN_A_TITLE = 5
_GUESSES = (Evidence.SHAPE, Evidence.ORDER)
_INFERRED = (
    "confirm in the code that these kernels feed each other, or give a recording: the links are inferred"
)


def _model(view: BlockView) -> BenefitModel:
    return view.model if view.priced else DURATIONS


def _site(view: BlockView, members: Members) -> Site:
    if not bridging_links(view.graph, members):
        return view.site(members)
    return measure_site(view.graph, members, view.settings, view.peaks, declared=True)


def calls(plan: BlockPlan, *, exclusive: bool) -> Iterator[Offer]:
    """Recognised operators that fit: those that hold their kernels, or else the alternatives."""
    view = plan.view
    for found in (each for each in plan.operators if each.fits and each.exclusive == exclusive):
        ready = found.ready_made
        change = _calling(ready)
        for site, snippet in zip(found.sites, found.snippets, strict=True):
            still_run = tuple(site[index] for index in found.still_run)
            offer = offer_at(
                view,
                change,
                snippet,
                site,
                _saving(found, site, still_run),
                found.conditions,
                still_run=still_run,
                follows=found.is_backward,
            )
            offer = replace(offer, evidence=tuple(dict.fromkeys((*offer.evidence, found.evidence))))
            yield (
                _with_its_collective(view, offer) if ready.motif.is_alternative and len(site) == 1 else offer
            )


def _calling(ready: ReadyMade) -> Change:
    if ready.call == SUM_OF_NORMS.call:
        return SUM_OF_NORMS
    return Change(ItemKind.CALL, ready.advice, ready.kernel, ready.call)


def backward_of(view: BlockView, ready: ReadyMade, site: Members) -> Offer:
    estimate = estimates.fused(_site(view, site), _model(view))
    return offer_at(view, _calling(ready), Snippet(), site, estimate, follows=True)


def _saving(found: RecognisedOperator, site: Members, still_run: Members) -> estimates.Estimate:
    view = found.view
    estimate = estimates.packed if found.ready_made.motif.repeats else estimates.fused
    # Leaving a slow kernel out lowers the fused kernel's floor, but cannot add to the saving.
    parts = dict.fromkeys((tuple(member for member in site if member not in still_run) or site, site))
    return min((estimate(_site(view, part), _model(view)) for part in parts), key=lambda each: each.likely)


def _with_its_collective(view: BlockView, offer: Offer) -> Offer:
    """The collective is the one that this MatMul waits for, or that the next kernel waits for."""
    capture, matmuls = view.capture, offer.positions[:, 0]
    gathers = "gather" in (offer.change.operator or "").lower()
    order = capture.critical.rows
    waiters = matmuls if gathers else order[np.minimum(np.searchsorted(order, matmuls) + 1, len(order) - 1)]
    pairs = np.sort(np.stack((matmuls, capture.awaited[waiters]), axis=1), axis=1)
    pairs = pairs[pairs[:, 0] >= 0]
    if not len(pairs):
        return offer
    estimate = estimates.overlapped(*np.median(capture.duration_us[pairs], axis=0).tolist())
    members = tuple(capture.op[row] for row in pairs[0].tolist())
    alone, matmul = offer.outline(), int(gathers)
    inputs, outputs = (tuple((matmul, slot) for _, slot in side) for side in alone[:2])
    outline = partial(Outline, inputs, outputs, ((0, 1),))
    offer = replace(offer, members=members, positions=pairs, outline=outline)
    return replace(offer, estimate=estimate, gone=(0, 1), calls_gone=(1,))


def buildable_sites(plan: BlockPlan, lost: set[int]) -> Iterator[tuple[Change, Members]]:
    """What is left of each drawn unit without the kernels in `lost`. The plan has thresholds of its own."""
    view = plan.view
    drawn = [unit for unit in plan.units if unit.table == 1]
    sites = [site for unit in drawn for site in unit.sites]
    sites += [
        site
        for each in plan.refusals
        if each.table == 1 and each.rules and each.code not in CANNOT_PAY
        for site in each.sites
    ]
    for site in dict.fromkeys(part for whole in sites for part in _parts(view.graph, whole, lost)):
        yield _building(view.graph.ops(site)), site


def build_offer(view: BlockView, change: Change, site: Members) -> Offer | None:
    candidate = view.patterns.named(site, Rule.VECTOR)
    objection = site_objection(view, candidate)
    # The framework launches these on its own, so the model has no place to call a kernel from.
    only_conversions = all("transdata" in view.graph.kernels[member].words for member in site)
    if only_conversions or (objection and objection.code in CANNOT_PAY):
        return None
    miss = candidate.found.nearest_miss if candidate.found and candidate.whole else None
    conditions = [*([miss] if miss else []), *notes.hazards(view, candidate)]
    conditions += [_INFERRED] * any(k.evidence in _GUESSES for k in view.graph.links_within(site))
    estimate = estimates.fused(_site(view, site), _model(view))
    return offer_at(view, change, _kernel_call(view.graph.ops(site)), site, estimate, conditions)


def _parts(graph: Graph, site: Members, lost: set[int]) -> list[Members]:
    left = tuple(member for member in site if member not in lost)
    links = [link for link in graph.links_within(left) if not _is_summed_over_rows(graph, link)]
    # Order alone holds a whole pattern together, but no piece of one.
    parts = connected_parts(left, (link for link in links if link.firm or left == site))
    return [part for part in parts if len(part) > 1 and not objection_to(graph, part)]


def _is_summed_over_rows(graph: Graph, link: Link) -> bool:
    """A norm's weight gradient is complete only when every core is done, so nothing can follow it."""
    producer = graph.kernels[link.producer]
    return producer.family is OpFamily.NORM and is_backward(producer.op) and bool(link.output_slot)


def _plain_names(ops: tuple[str, ...]) -> list[str]:
    return [re.sub(r"(?<=[a-z])(V\d)?D?$", "", op) for op in ops]


@lru_cache(maxsize=4096)
def _building(ops: tuple[str, ...]) -> Change:
    names = _plain_names(ops)
    shown = (
        names if len(names) <= _OPERATORS_IN_A_TITLE else [*names[:2], f"{len(names) - 4} more", *names[-2:]]
    )
    return Change(ItemKind.BUILD, f"Write one kernel for {' + '.join(shown)}")


@lru_cache(maxsize=4096)
def _kernel_call(ops: tuple[str, ...]) -> Snippet:
    names = "_".join(dict.fromkeys(_plain_names(ops)))
    function = re.sub(r"\W+", "_", names, flags=re.ASCII).lower()[:40].strip("_")
    return Snippet(f"outputs = fused_{function}(*inputs)  # your Triton or Ascend C kernel")
