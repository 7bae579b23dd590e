"""Sum the sites of one kernel sequence into a Unit."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean

import numpy as np

from pytest_fusionscope.analysis import notes
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Unit
from pytest_fusionscope.base.origins import shared_function
from pytest_fusionscope.base.vocabulary import Evidence, Rule
from pytest_fusionscope.benefit.classes import classify, memory_bound
from pytest_fusionscope.capture.kernels import Pipes
from pytest_fusionscope.scope.matching import Candidate

_NAMED_OPS = 4
_SITES_FOR_HAZARDS = 256


def grouped(view: BlockView, candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    """Sites that one fused kernel would serve, in block order."""
    groups = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: view.graph.ring.in_block(each.members)):
        kind = id(candidate.pattern), candidate.whole, candidate.ready_made
        groups[view.graph.ops(candidate.members), kind].append(candidate)
    return list(groups.values())


def unit_name(ops: Sequence[str], candidate: Candidate | None = None) -> str:
    rejoined = candidate.pattern if candidate and candidate.rejoined else None
    return _name_of((rejoined.name,) if rejoined else tuple(ops))


@lru_cache(maxsize=4096)
def _name_of(ops: tuple[str, ...]) -> str:
    if len(ops) > _NAMED_OPS:
        distinct = tuple(dict.fromkeys(ops))
        ops = distinct if len(distinct) <= _NAMED_OPS else (*distinct[:2], *distinct[-2:])
    return "Fused_" + "_".join(re.sub(r"\W+", "_", op, flags=re.ASCII).strip("_")[:40] or "op" for op in ops)


def build_unit(
    view: BlockView, sites: Sequence[Candidate], table: int, already: Sequence[Sequence[Candidate]] = ()
) -> Unit:
    """`already` gives, for each site, the table-1 units inside it; their benefit is taken off."""
    first = sites[0]
    declared = first.rule is Rule.DECLARED
    graph = view.unrolled if declared else view.graph
    ops = graph.ops(first.members)
    origins = [graph.origins[member] for site in sites for member in site.members]
    site_origins = ([graph.origins[member] for member in site.members] for site in sites)
    evidence = {link.evidence for site in sites for link in graph.links_within(site.members) if link.usable}
    found = [site.found for site in sites if site.found and site.whole]
    unit = Unit(
        name=unit_name(ops, first),
        members=ops,
        parts=ops,
        table=table,
        rules=tuple(sorted({site.rule for site in sites})),
        view=view,
        sites=tuple(site.members for site in sites),
        evidence=tuple(sorted({*evidence, *([Evidence.DECLARED] if declared else [])})),
        pattern=first.pattern.name if first.pattern else None,
        operator=first.ready_made,
        ready_made=found[0].ready_made if found and first.ready_made else None,
        conditions=tuple(dict.fromkeys(text for each in found if each.fits for text in each.conditions)),
        nearest_miss=found[0].nearest_miss if found else None,
        function=next(filter(None, map(shared_function, site_origins)), None) if any(origins) else None,
        modules=tuple(dict.fromkeys(origin.module for origin in origins if origin and origin.module)),
        hazards=tuple(
            dict.fromkeys(
                hazard for site in sites[:_SITES_FOR_HAZARDS] for hazard in notes.hazards(view, site)
            )
        ),
        advice=tuple(notes.advice(view, sites)),
    )
    return _with_figures(unit, sites, already or [()] * len(sites)) if view.priced else unit


def _with_figures(unit: Unit, sites: Sequence[Candidate], already: Sequence[Sequence[Candidate]]) -> Unit:
    view, model = unit.view, unit.view.model
    prices = [view.price(site) for site in sites]
    ceilings = {
        each: [
            max(
                0.0,
                price.ceilings_us[each.name]
                - sum(view.price(part).ceilings_us.get(each.name, 0.0) for part in parts),
            )
            for price, parts in zip(prices, already, strict=True)
        ]
        for each in view.configuration.models
        if all(each.name in price.ceilings_us for price in prices)
    }
    known = [price.pipes for price in prices if price.pipes]
    pipes = Pipes(*map(fmean, zip(*known, strict=True))) if len(known) == len(prices) else None
    floors = [price.bandwidth_floor_us for price in prices if price.bandwidth_floor_us is not None]
    duration_us = sum(price.duration_us for price in prices)
    benefit_pct = step_pct = None
    if model in ceilings and view.compute_us:
        benefit_pct = model.range_of(100 * sum(ceilings[model]) / view.compute_us)
        in_capture_us = sum(
            us * view.occurrences(site) for us, site in zip(ceilings[model], unit.sites, strict=True)
        )
        step_pct = model.range_of(100 * in_capture_us / (view.own_us or 1))
    return replace(
        unit,
        duration_us=duration_us / len(sites),
        saved_us={each.name: each.range_of(fmean(values)) for each, values in ceilings.items()},
        benefit_pct=benefit_pct,
        step_pct=step_pct,
        pipes=pipes,
        unit_class=classify(pipes) if pipes else None,
        memory_bound=memory_bound(pipes) if pipes else None,
        idle_gap_us=_idle_gap_us(view, view.positions(unit.sites)),
        bandwidth_floor_us=fmean(floors) if len(floors) == len(prices) else None,
        unanchored_pct=100 * sum(p.unanchored_us for p in prices) / (duration_us or 1)
        if view.peaks
        else None,
        cube_slack_us=fmean(price.cube_slack_us for price in prices) if model.from_theory else None,
    )


def _idle_gap_us(view: BlockView, positions: np.ndarray) -> float:
    """The median time per site that the stream stood idle just before a member other than the first."""
    capture, later = view.capture, positions[:, 1:]
    gaps_ns = np.sort(capture.idle_before_ns[later].sum(axis=1))  # np.median is slow on a handful
    return (
        float(gaps_ns[(len(gaps_ns) - 1) // 2] + gaps_ns[len(gaps_ns) // 2]) / 2000
        if len(gaps_ns)
        else math.nan
    )
