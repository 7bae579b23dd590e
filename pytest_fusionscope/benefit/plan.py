"""Table 1: choose disjoint units among the candidates, and keep the losers as rivals."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean

from pytest_fusionscope.benefit.block_view import BlockView
from pytest_fusionscope.benefit.results import Unit
from pytest_fusionscope.benefit.units import (
    build_unit,
    grouped,
    judged,
    refusals_from,
    refused_sites,
    site_objection,
    too_brief,
)
from pytest_fusionscope.scope.graph import Members, connected_parts
from pytest_fusionscope.scope.matching import Candidate, Patterns

_MAX_RESELECTIONS = 4


class Names:
    """Unit names, unique within a capture."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def given(self, unit: Unit) -> Unit:
        options = (unit.name if number == 1 else f"{unit.name}_{number}" for number in count(1))
        name = next(option for option in options if option not in self._used)
        self._used.add(name)
        return replace(unit, name=name)


@dataclass(frozen=True)
class FirstRound:
    units: list[Unit]
    refusals: list[Unit]
    # Every site that won its kernels, with its name in table 1, or None if it fell under a threshold.
    winners: dict[Candidate, str | None]


def first_round(
    view: BlockView, patterns: Patterns, candidates: Sequence[Candidate], names: Names
) -> FirstRound:
    brief = [
        each
        for sites in grouped(view, candidates)
        for each in too_brief(view, [site.members for site in sites])
    ]
    spared = {objection.members for objection in brief}
    checked = [(each, site_objection(view, each)) for each in candidates if each.members not in spared]
    refusals = refused_sites(view, [(candidate, objection) for candidate, objection in checked if objection])
    refusals += refusals_from(view, brief)
    pool = [candidate for candidate, objection in checked if not objection]
    for attempt in range(_MAX_RESELECTIONS + 1):
        owner, losers = _select(view, patterns, pool)
        outcomes = [
            (sites, judged(build_unit(view, sites, 1))) for sites in grouped(view, set(owner.values()))
        ]
        # A winner that is then refused must not keep its rivals out of the table.
        contested = {owner[member] for loser in losers for member in loser.members if member in owner}
        blocking = [
            (sites, unit) for sites, unit in outcomes if unit.code and not contested.isdisjoint(sites)
        ]
        withdrawn = {site for sites, _ in blocking for site in sites} & set(pool)
        if not withdrawn or attempt == _MAX_RESELECTIONS:
            break
        refusals += [unit for sites, unit in blocking if not withdrawn.isdisjoint(sites)]
        pool = [candidate for candidate in pool if candidate not in withdrawn]

    units = []
    winners: dict[Candidate, str | None] = {}
    for sites, unit in outcomes:
        if unit.code:
            refusals.append(unit)
        else:
            units.append(unit := names.given(unit))
        winners |= dict.fromkeys(sites, None if unit.code else unit.name)
    rivals = [_rival(view, sites, owner, winners) for sites in grouped(view, losers)]
    return FirstRound(units, rivals + refusals, winners)


def _select(
    view: BlockView, patterns: Patterns, pool: Iterable[Candidate]
) -> tuple[dict[int, Candidate], list[Candidate]]:
    """Greedily: a rejoined operator, then a ready-made one, then the larger ceiling."""
    serial = count()

    def entry(candidate: Candidate) -> tuple[bool, bool, float, int, Candidate]:
        size = view.ceiling_us(candidate) if view.priced else len(candidate.members)
        ready = bool(candidate.ready_made)
        return not (ready and candidate.rejoined), not ready, -(size or 0.0), next(serial), candidate

    queue = sorted(map(entry, pool))
    owner: dict[int, Candidate] = {}
    losers = []
    while queue:
        candidate = heapq.heappop(queue)[-1]
        holders = {owner.get(member) for member in candidate.members}
        if holders == {None}:
            owner |= dict.fromkeys(candidate.members, candidate)
        elif len(holders) > 1:  # a stretch wholly inside one winner is no rival
            losers.append(candidate)
            for part in remains(view, candidate.members, set(candidate.members) & owner.keys()):
                is_led = view.graph.kernels[part[0]].is_cube
                rest = patterns.named(part, candidate.rule if is_led else "3")
                firm = (link for link in view.graph.links_within(part) if link.firm)
                # Order alone holds a catalogue pattern together, and nothing else.
                is_linked = rest.whole or len(connected_parts(part, firm)) == 1
                if is_linked and not site_objection(view, rest):
                    heapq.heappush(queue, entry(rest))
    return owner, losers


def remains(view: BlockView, members: Members, lost: set[int]) -> list[Members]:
    """The units that are left of `members` without the kernels in `lost`."""
    graph = view.unrolled
    left = tuple(member for member in members if member % len(view.graph) not in lost)
    parts = connected_parts(left, (link for link in graph.links_within(left) if link.usable))
    return [part for part in parts if len(part) > 1 and not graph.objection(part)]


def residual_us(view: BlockView, candidate: Candidate, lost: set[int]) -> float:
    parts = remains(view, candidate.members, lost)
    return sum(view.ceiling_us(Candidate(part, candidate.rule)) or 0.0 for part in parts)


def _rival(
    view: BlockView,
    sites: Sequence[Candidate],
    owner: dict[int, Candidate],
    winners: dict[Candidate, str | None],
) -> Unit:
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
    return replace(
        build_unit(view, sites, 1),
        code="rival",
        reason=f"it shares kernels with {chains}, which {why if view.priced else 'was preferred'}{left}",
        rival_of=tuple(dict.fromkeys(name for holder in holders if (name := winners[holder]))),
        residual_us=residual,
    )
