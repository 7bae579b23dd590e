"""What rules a site out before it competes for its kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Refusal
from pytest_fusionscope.analysis.units import Tally, grouped, unit_name
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.benefit.thresholds import against_site
from pytest_fusionscope.capture.blocks import MAX_BLOCK_KERNELS
from pytest_fusionscope.dataflow.graph import Members
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import Objection


def too_brief(view: BlockView, sites: Sequence[Members]) -> list[Objection]:
    """In a very long remainder, spare the pricing of sequences whose whole time is under the threshold."""
    if len(view.graph) <= MAX_BLOCK_KERNELS or not view.priced:
        return []
    kernels = view.graph.kernels
    time_us = sum([kernels[member].duration_us for site in sites for member in site])
    if 100 * time_us >= view.settings.min_share_pct * view.compute_us:
        return []
    reason = f"even its whole time of {time_us:.1f} us is under {view.settings.min_share_pct:g}% of the block"
    return [Objection(RefusalCode.BELOW_SHARE, site, reason) for site in sites]


def site_objection(view: BlockView, candidate: Candidate) -> Objection | None:
    grounds = against_site(view.price(candidate), view.model, view.settings) if view.priced else None
    return Objection(grounds[0], candidate.members, grounds[1]) if grounds else None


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
            count=len(reasons),
            row_matrix=view.first_rows(tuple(reasons)),
            block=view.block.name,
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
        Tally(view, sites, table).refusal(code, reasons[sites[0].members].reason)
        for code in sorted({objection.code for objection in reasons.values()})
        for sites in grouped(view, (candidate for candidate, objection in refused if objection.code is code))
    ]
