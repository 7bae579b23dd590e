"""Rule 5: merge the pure-Vec units of the last round, for as long as an increment pays."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.first_round import FirstRound, Names
from pytest_fusionscope.analysis.refusals import (
    refusals_from,
    refused_sites,
    site_objection,
    too_brief,
)
from pytest_fusionscope.analysis.results import Refusal, Unit
from pytest_fusionscope.analysis.units import Tally
from pytest_fusionscope.base.vocabulary import RefusalCode, Rule
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.dataflow.graph import Members
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import may_return, objection_to, too_long


class _Piece(NamedTuple):
    """A unit or a lone kernel. Only a piece that a table lists has a `name`, and a benefit to take off."""

    members: Members
    name: str | None


_Merge = tuple[_Piece, _Piece]


class _Judged(NamedTuple):
    """Merges that one kernel would serve. Most give way to a larger, so no unit is written yet."""

    increment_pct: float
    merges: dict[Members, _Merge]
    refusal: Refusal | None


def later_rounds(view: BlockView, first: FirstRound, names: Names) -> tuple[list[Unit], list[Refusal]]:
    """Table 2, and the merges that were turned down."""
    graph = view.graph
    piece = {
        p: _Piece((p,), None)
        for p, kernel in enumerate(graph.kernels)
        if kernel.is_vector and p not in view.patterns.set_aside
    }
    for winner, name in first.winners.items():
        for member in winner.members:
            if graph.kernels[winner.members[0]].is_cube and name:
                piece.pop(member, None)
            elif not graph.kernels[winner.members[0]].is_cube:
                piece[member] = _Piece(winner.members, name)
    # Its parts fare no better, so such a chain stays whole and is not offered again pair by pair.
    for site in (
        site
        for unit in first.refusals
        if unit.code in (*CANNOT_PAY, RefusalCode.UNANCHORED)
        for site in unit.sites
    ):
        if all(piece.get(member) == _Piece((member,), None) for member in site):
            piece |= dict.fromkeys(site, _Piece(site, None))
    units: list[Unit] = []
    refusals: list[Refusal] = []
    seen = {
        site for refusal in first.refusals if refusal.code is not RefusalCode.RIVAL for site in refusal.sites
    }
    linked = [
        (link.producer, position)
        for position in piece
        for link in graph.inputs[position]
        if link.firm and link.producer in piece
    ]
    while proposed := _judged_merges(view, [(piece[a], piece[b]) for a, b in linked], seen, refusals):
        changed: set[int] = set()
        for _, merges, refusal in sorted(proposed, key=lambda judged: -judged.increment_pct):
            kernels = {member for site in merges for member in site}
            if not changed.isdisjoint(kernels):
                continue  # priced against pieces that have just grown; the next round prices it again
            seen.update(merges)
            if refusal:
                refusals.append(refusal)
                continue
            sites = [view.patterns.named(site, Rule.MERGE) for site in merges]
            unit = names.given(_tally(view, sites, merges).unit())
            units.append(replace(unit, parts=_parts(view, merges[unit.sites[0]])))
            changed |= kernels
            for site in merges:
                piece |= dict.fromkeys(site, _Piece(site, unit.name))
    return units, refusals


def _members(merge: _Merge) -> Members:
    return tuple(sorted(merge[0].members + merge[1].members))


def _parts(view: BlockView, merge: _Merge) -> tuple[str, ...]:
    parts = []
    for members, name in merge:
        parts += [(members[0], name)] if name else [(at, view.graph.kernels[at].op) for at in members]
    return tuple([name for _, name in sorted(parts)])


def _judged_merges(
    view: BlockView, linked: list[_Merge], seen: set[Members], refusals: list[Refusal]
) -> list[_Judged]:
    """New linked pairs of pieces, grouped by what they would be. A group's sites are disjoint."""
    graph = view.graph
    groups: dict[tuple[tuple[str, ...], ...], dict[Members, _Merge]] = defaultdict(dict)
    held: dict[tuple[tuple[str, ...], ...], set[int]] = defaultdict(set)
    unpriced = []
    for merge in linked:
        if merge[0] == merge[1] or (members := _members(merge)) in seen or may_return(graph, members):
            continue
        if objection := objection_to(graph, members) or too_long(members):
            unpriced.append(objection)
            seen.add(members)
        elif held[key := (graph.ops(members), _parts(view, merge))].isdisjoint(members):
            groups[key][members] = merge
            held[key].update(members)
    unprofitable, judged = [], []
    for merges in groups.values():
        if brief := too_brief(view, list(merges)):
            unpriced += brief
            seen.update(merges)
            continue
        sites = []
        for site in [Candidate(members, Rule.MERGE) for members in merges]:
            if objection := site_objection(view, site):
                unprofitable.append((site, objection))
                seen.add(site.members)
                del merges[site.members]
            else:
                sites.append(site)
        if sites:
            judged.append(_judged(view, sites, merges))
            view.forget(merges)
    refusals += refusals_from(view, unpriced, table=2)
    # Their figures would be the whole merge's, where table 2 speaks of increments.
    refusals += [
        replace(u, saved_us={}, benefit_pct=None, step_pct=None) for u in refused_sites(view, unprofitable, 2)
    ]
    return judged


def _judged(view: BlockView, sites: list[Candidate], merges: dict[Members, _Merge]) -> _Judged:
    """A refusal takes its name and its pattern from its first site, so the others need not be looked up."""
    first = sites[0].members
    tally = _tally(view, [view.patterns.named(first, Rule.MERGE), *sites[1:]], merges)
    if grounds := tally.grounds():
        refusal = replace(tally.refusal(*grounds), parts=_parts(view, merges[first]))
        return _Judged(refusal.benefit_pct[1] if refusal.benefit_pct else 0.0, merges, refusal)
    return _Judged(tally.ceiling_pct, merges, None)


def _tally(view: BlockView, sites: list[Candidate], merges: dict[Members, _Merge]) -> Tally:
    listed = [[Candidate(p.members, Rule.MERGE) for p in merge if p.name] for merge in merges.values()]
    return Tally(view, sites, 2, listed)
