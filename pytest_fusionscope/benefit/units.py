"""Sum the sites of one kernel sequence into a Unit, and judge it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from pytest_fusionscope.base.origins import shared_function
from pytest_fusionscope.base.settings import MODELS
from pytest_fusionscope.benefit import notes
from pytest_fusionscope.benefit.block_view import BlockView
from pytest_fusionscope.benefit.pricing import LOW_END, classify, memory_bound
from pytest_fusionscope.benefit.results import Range, Unit
from pytest_fusionscope.capture.blocks import MAX_BLOCK_KERNELS
from pytest_fusionscope.capture.kernels import Pipes
from pytest_fusionscope.scope.graph import Members, Objection
from pytest_fusionscope.scope.matching import Candidate

_NAMED_OPS = 4
_SITES_FOR_HAZARDS = 256


def grouped(view: BlockView, candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    """Sites that one fused kernel would serve, in block order."""
    groups = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: view.block_positions(each.members)):
        groups[view.graph.ops(candidate.members), id(candidate.pattern), candidate.whole].append(candidate)
    return list(groups.values())


def unit_name(ops: Sequence[str], candidate: Candidate) -> str:
    if candidate.rejoined and candidate.pattern:
        ops = [candidate.pattern.name]
    elif len(ops) > _NAMED_OPS:
        distinct = list(dict.fromkeys(ops))
        ops = distinct if len(distinct) <= _NAMED_OPS else [*distinct[:2], *distinct[-2:]]
    return "Fused_" + "_".join(re.sub(r"\W+", "_", op, flags=re.ASCII).strip("_")[:40] or "op" for op in ops)


def build_unit(
    view: BlockView, sites: Sequence[Candidate], table: int, already: Sequence[Sequence[Candidate]] = ()
) -> Unit:
    """`already` gives, for each site, the table-1 units inside it; their benefit is taken off."""
    first = sites[0]
    graph = view.unrolled if first.rule == "declared" else view.graph
    ops = graph.ops(first.members)
    origins = [graph.origins[member] for site in sites for member in site.members]
    site_origins = ([graph.origins[member] for member in site.members] for site in sites)
    evidence = {link.evidence for site in sites for link in graph.links_within(site.members) if link.usable}
    unit = Unit(
        name=unit_name(ops, first),
        members=ops,
        parts=ops,
        table=table,
        rule="/".join(sorted({site.rule for site in sites})),
        view=view,
        sites=tuple(site.members for site in sites),
        evidence=tuple(sorted({*evidence, *(["declared"] if first.rule == "declared" else [])})),
        pattern=first.pattern.name if first.pattern else None,
        operator=first.ready_made,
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
    view, model = unit.view, unit.view.settings.model
    prices = [view.price(site) for site in sites]
    ceilings = {
        name: [
            max(
                0.0,
                price.ceilings_us[name] - sum(view.price(part).ceilings_us.get(name, 0.0) for part in parts),
            )
            for price, parts in zip(prices, already, strict=True)
        ]
        for name in MODELS
        if all(name in price.ceilings_us for price in prices)
    }
    known = [price.pipes for price in prices if price.pipes]
    pipes = Pipes(*map(fmean, zip(*known, strict=True))) if len(known) == len(prices) else None
    floors = [price.bandwidth_floor_us for price in prices if price.bandwidth_floor_us is not None]
    duration_us = sum(price.duration_us for price in prices)
    benefit_pct = step_pct = None
    if model in ceilings and view.compute_us:
        benefit_pct = _range(100 * sum(ceilings[model]) / view.compute_us)
        in_capture_us = sum(
            us * view.occurrences(site) for us, site in zip(ceilings[model], unit.sites, strict=True)
        )
        step_pct = _range(100 * in_capture_us / view.elapsed_us)
    return replace(
        unit,
        duration_us=duration_us / len(sites),
        saved_us={name: _range(fmean(values)) for name, values in ceilings.items()},
        benefit_pct=benefit_pct,
        step_pct=step_pct,
        pipes=pipes,
        unit_class=classify(pipes) if pipes else None,
        memory_bound=memory_bound(pipes) if pipes else None,
        idle_gap_us=_idle_gap_us(view, view.positions(unit.sites)),
        bandwidth_floor_us=fmean(floors) if len(floors) == len(prices) else None,
        unanchored_pct=100 * sum(p.unanchored_us or 0 for p in prices) / (duration_us or 1)
        if view.peaks
        else None,
        cube_slack_us=fmean(price.cube_slack_us for price in prices) if model == "L1" else None,
    )


def _range(ceiling: float) -> Range:
    return LOW_END * ceiling, ceiling


def _idle_gap_us(view: BlockView, positions: np.ndarray) -> float:
    """The median time per site that the stream stood idle just before a member other than the first."""
    capture, later = view.capture, positions[:, 1:]
    return float(np.median(capture.idle_before_ns[later].sum(axis=1))) / 1000


def too_brief(view: BlockView, sites: Sequence[Members]) -> list[Objection]:
    """In a very long remainder, spare the pricing of sequences whose whole time is under the threshold."""
    if len(view.graph) <= MAX_BLOCK_KERNELS or not view.priced:
        return []
    time_us = sum(view.graph.kernels[member].duration_us for site in sites for member in site)
    if 100 * time_us >= view.settings.min_share_pct * view.compute_us:
        return []
    reason = f"even its whole time of {time_us:.1f} us is under {view.settings.min_share_pct:g}% of the block"
    return [Objection("below-share", site, reason) for site in sites]


def site_objection(view: BlockView, candidate: Candidate) -> Objection | None:
    """What rules a site out before any threshold."""
    if not view.priced:
        return None
    price, members = view.price(candidate), candidate.members
    floor, margin = price.bandwidth_floor_us, view.settings.theory_margin_pct / 100
    if floor and abs(price.duration_us - floor) <= margin * floor:
        reason = f"its {price.duration_us:.1f} us is already the {floor:.1f} us that its external bytes need"
        return Objection("at-bandwidth-floor", members, f"unreachable: {reason}")
    if view.settings.model not in price.ceilings_us:
        if view.settings.model == "L1":
            reason = (
                "unanchored: every member has unknown shapes or beats theory (cache); use L0+, "
                "or larger sizes"
            )
            return Objection("unanchored", members, reason)
        blind = ", ".join(view.unrolled.kernels[m].op for m in members if not view.unrolled.kernels[m].pipes)
        return Objection("no-counters", members, f"{blind} has no usable pipe counters; collect again")
    if price.pipes and classify(price.pipes) == "vector-saturated":
        vec, load = price.pipes.vec / price.pipes.core, price.pipes.load / price.pipes.core
        return Objection(
            "vector-saturated", members, f"vec {vec:.2f} and mte2 {load:.2f} leave no traffic to remove"
        )
    return None


def judged(unit: Unit) -> Unit:
    """Refuse a unit whose ceiling is too small a share of its block, or lies within the noise."""
    view, settings = unit.view, unit.view.settings
    if not view.priced:
        return unit
    ceiling_pct = unit.benefit_pct[1] if unit.benefit_pct else 0.0
    ceiling_us = ceiling_pct / 100 * view.compute_us
    what = (
        f"its {'increment' if unit.table == 2 else 'ceiling'} of {ceiling_us:.1f} us "
        f"({ceiling_pct:.2f}% of the block)"
    )
    if ceiling_pct < settings.min_share_pct or not ceiling_pct:
        code, reason = "below-share", f"{what} is under {settings.min_share_pct:g}%"
    elif view.noise_us is not None and ceiling_us < view.noise_us:
        code, reason = (
            "indistinguishable",
            f"{what} is indistinguishable from the block's noise of {view.noise_us:.1f} us",
        )
    else:
        return unit
    if settings.model == "L1" and unit.unanchored_pct:
        reason = (
            f"unanchored: {unit.unanchored_pct:.0f}% of its time has no theory, "
            "so L1 cannot rule it out; use L0+"
        )
        return replace(unit, code="unanchored", reason=reason, benefit_pct=None, step_pct=None)
    return replace(unit, code=code, reason=reason)


def refusals_from(view: BlockView, objections: Iterable[Objection], table: int = 1) -> list[Unit]:
    """Refusals for what cannot be built. They carry no price."""
    groups: dict[tuple[str, tuple[str, ...]], dict[tuple[int, ...], str]] = defaultdict(dict)
    for code, members, reason in objections:
        groups[code, view.unrolled.ops(members)][members] = reason
    return [
        Unit(
            unit_name(ops, Candidate((), "")),
            ops,
            table,
            "",
            view,
            tuple(sites),
            ops,
            code,
            next(iter(sites.values())),
        )
        for (code, ops), sites in groups.items()
    ]


def refused_sites(
    view: BlockView, refused: Sequence[tuple[Candidate, Objection]], table: int = 1
) -> list[Unit]:
    """Refusals for what can be built but cannot pay, with whatever figures are known."""
    reasons = {candidate.members: objection for candidate, objection in refused}
    return [
        replace(build_unit(view, sites, table), code=code, reason=reasons[sites[0].members].reason)
        for code in sorted({objection.code for objection in reasons.values()})
        for sites in grouped(view, (candidate for candidate, objection in refused if objection.code == code))
    ]
