"""Candidates that share kernels: what the loser has left, and its refusal."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Refusal
from pytest_fusionscope.analysis.units import Tally
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.dataflow.graph import Members, connected_parts
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import objection_to


def remains(view: BlockView, members: Members, lost: set[int]) -> list[Members]:
    """The units that are left of `members` without the kernels in `lost`."""
    graph = view.unrolled
    left = tuple(member for member in members if view.graph.ring.fold(member) not in lost)
    parts = connected_parts(left, (link for link in graph.links_within(left) if link.usable))
    return [part for part in parts if len(part) > 1 and not objection_to(graph, part)]


def residual_us(view: BlockView, candidate: Candidate, lost: set[int]) -> float:
    parts = remains(view, candidate.members, lost)
    return sum(view.ceiling_us(Candidate(part, candidate.rule)) or 0.0 for part in parts)


def rival_refusal(
    view: BlockView,
    sites: Sequence[Candidate],
    owner: dict[int, Candidate],
    winners: dict[Candidate, str | None],
) -> Refusal:
    holders: dict[Candidate, None] = {}
    residuals = []
    for site in sites:
        # What is left of the site may itself have become a unit; that is its residual, not its rival.
        others = {
            owner[m] for m in site.members if m in owner and not set(owner[m].members) < set(site.members)
        }
        others = others or {
            max((owner[m] for m in site.members if m in owner), key=lambda c: (bool(c.ready_made), c.members))
        }
        holders |= dict.fromkeys(sorted(others, key=lambda other: other.members))
        residuals.append(residual_us(view, site, {member for other in others for member in other.members}))
    chains = " and ".join(dict.fromkeys("+".join(view.graph.ops(holder.members)) for holder in holders))
    why = (
        "has a ready-made operator"
        if any(holder.ready_made for holder in holders)
        else "has the larger ceiling"
    )
    residual = fmean(residuals) if view.priced else None
    left = "" if residual is None else f"; without them its residual is {residual:.1f} us a site (predicted)"
    reason = f"it shares kernels with {chains}, which {why if view.priced else 'was preferred'}{left}"
    return replace(
        Tally(view, sites).refusal(RefusalCode.RIVAL, reason),
        rival_of=tuple(dict.fromkeys(name for holder in holders if (name := winners[holder]))),
        residual_us=residual,
    )
