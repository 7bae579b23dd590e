"""Apply the thresholds to a block's units, and turn objections into refusals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Refusal, Unit
from pytest_fusionscope.analysis.units import build_unit, grouped, unit_name
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.benefit.thresholds import against_site, against_size
from pytest_fusionscope.capture.blocks import MAX_BLOCK_KERNELS
from pytest_fusionscope.dataflow.graph import Members
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import Objection


def too_brief(view: BlockView, sites: Sequence[Members]) -> list[Objection]:
    """In a very long remainder, spare the pricing of sequences whose whole time is under the threshold."""
    if len(view.graph) <= MAX_BLOCK_KERNELS or not view.priced:
        return []
    time_us = sum(view.graph.kernels[member].duration_us for site in sites for member in site)
    if 100 * time_us >= view.settings.min_share_pct * view.compute_us:
        return []
    reason = f"even its whole time of {time_us:.1f} us is under {view.settings.min_share_pct:g}% of the block"
    return [Objection(RefusalCode.BELOW_SHARE, site, reason) for site in sites]


def site_objection(view: BlockView, candidate: Candidate) -> Objection | None:
    if not view.priced:
        return None
    kernels = (view.unrolled.kernels[member] for member in candidate.members)
    grounds = against_site(view.price(candidate), kernels, view.model, view.settings)
    return Objection(grounds[0], candidate.members, grounds[1]) if grounds else None


def judged(unit: Unit) -> Unit | Refusal:
    view = unit.view
    if not view.priced:
        return unit
    figure = "increment" if unit.table == 2 else "ceiling"
    ceiling_pct = unit.benefit_pct[1] if unit.benefit_pct else 0.0
    grounds = against_size(figure, ceiling_pct, view.compute_us, view.noise_us, view.settings)
    if grounds and view.model.from_theory and unit.unanchored_pct:
        reason = (
            f"unanchored: {unit.unanchored_pct:.0f}% of its time has no theory, "
            f"so {view.model.name} cannot rule it out; use L0+"
        )
        return replace(unit, benefit_pct=None, step_pct=None).refused(RefusalCode.UNANCHORED, reason)
    return unit.refused(*grounds) if grounds else unit


def refusals_from(view: BlockView, objections: Iterable[Objection], table: int = 1) -> list[Refusal]:
    """Refusals for what cannot be built. They carry no price."""
    groups: dict[tuple[RefusalCode, tuple[str, ...]], dict[Members, str]] = defaultdict(dict)
    for code, members, reason in objections:
        groups[code, view.unrolled.ops(members)][members] = reason
    return [
        Refusal(
            name=unit_name(ops),
            members=ops,
            parts=ops,
            table=table,
            view=view,
            sites=tuple(reasons),
            code=code,
            reason=next(iter(reasons.values())),
        )
        for (code, ops), reasons in groups.items()
    ]


def refused_sites(
    view: BlockView, refused: Sequence[tuple[Candidate, Objection]], table: int = 1
) -> list[Refusal]:
    """Refusals for what can be built but cannot pay, with whatever figures are known."""
    reasons = {candidate.members: objection for candidate, objection in refused}
    return [
        build_unit(view, sites, table).refused(code, reasons[sites[0].members].reason)
        for code in sorted({objection.code for objection in reasons.values()})
        for sites in grouped(view, (candidate for candidate, objection in refused if objection.code is code))
    ]
