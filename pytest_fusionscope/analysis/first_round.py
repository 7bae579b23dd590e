"""Table 1: choose disjoint units among the candidates, and keep the losers as rivals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.refusals import (
    judged,
    refusals_from,
    refused_sites,
    site_objection,
    too_brief,
)
from pytest_fusionscope.analysis.results import Refusal, Unit
from pytest_fusionscope.analysis.rivals import remains, rival_refusal, select_disjoint
from pytest_fusionscope.analysis.units import build_unit, grouped
from pytest_fusionscope.base.vocabulary import RefusalCode, Rule
from pytest_fusionscope.benefit.thresholds import is_saturated
from pytest_fusionscope.scope.matching import Candidate

_MAX_RESELECTIONS = 4


class Names:
    """Unit names, unique within a capture."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))

    def given(self, unit: Unit) -> Unit:
        options = (
            unit.name if number == 1 else f"{unit.name}_{number}" for number in self._numbers[unit.name]
        )
        name = next(option for option in options if option not in self._used)
        self._used.add(name)
        return replace(unit, name=name)


@dataclass(frozen=True)
class FirstRound:
    units: list[Unit]
    refusals: list[Refusal]
    # Every site that won its kernels, with its name in table 1, or None if it fell under a threshold.
    winners: dict[Candidate, str | None]


@dataclass(frozen=True)
class _Selection:
    # The candidate that holds each kernel.
    owner: dict[int, Candidate]
    losers: list[Candidate]
    # The winners, grouped into units and judged.
    outcomes: list[tuple[list[Candidate], Unit | Refusal]]


def first_round(view: BlockView, candidates: Sequence[Candidate], names: Names) -> FirstRound:
    viable, refusals = _screened(view, candidates)
    selection, withdrawn = _settled(view, viable)
    refusals += withdrawn
    units = []
    winners: dict[Candidate, str | None] = {}
    for sites, outcome in selection.outcomes:
        if isinstance(outcome, Refusal):
            refusals.append(outcome)
            winners |= dict.fromkeys(sites)
        else:
            units.append(names.given(outcome))
            winners |= dict.fromkeys(sites, units[-1].name)
    rivals = [
        rival_refusal(view, sites, selection.owner, winners) for sites in grouped(view, selection.losers)
    ]
    return FirstRound(units, rivals + refusals, winners)


def _screened(view: BlockView, candidates: Sequence[Candidate]) -> tuple[list[Candidate], list[Refusal]]:
    """The candidates that might pay, and refusals for the rest."""
    brief = [
        each
        for sites in grouped(view, candidates)
        for each in too_brief(view, [site.members for site in sites])
    ]
    spared = {objection.members for objection in brief}
    checked = [(each, site_objection(view, each)) for each in candidates if each.members not in spared]
    refusals = refused_sites(view, [(candidate, objection) for candidate, objection in checked if objection])
    viable = [each for each, objection in checked if not objection]
    for candidate, objection in checked:
        if objection and objection.code is RefusalCode.VECTOR_SATURATED:
            viable += (rest for rest in _unsaturated(view, candidate) if not site_objection(view, rest))
    return viable, refusals + refusals_from(view, brief)


def _unsaturated(view: BlockView, candidate: Candidate) -> list[Candidate]:
    """One saturated member does not sink the rest of its chain. A recognised operator has no such rest."""
    kernels = {member: view.graph.kernels[member] for member in candidate.members}
    saturated = {
        at for at, each in kernels.items() if each.pipes and is_saturated(each.pipes, each.duration_us)
    }
    if not saturated or candidate.rule is not Rule.VECTOR or candidate.ready_made:
        return []
    return [view.patterns.named(part, Rule.VECTOR) for part in remains(view, candidate.members, saturated)]


def _selection(
    view: BlockView, pool: Sequence[Candidate], judge: Callable[[tuple[Candidate, ...]], Unit | Refusal]
) -> _Selection:
    owner, losers = select_disjoint(view, pool)
    groups = grouped(view, set(owner.values()))
    return _Selection(owner, losers, [(sites, judge(tuple(sites))) for sites in groups])


def _settled(view: BlockView, pool: list[Candidate]) -> tuple[_Selection, list[Refusal]]:
    """A winner that is then refused must not keep its rivals out of the table, so choose again without it."""
    judge = cache(lambda sites: judged(build_unit(view, sites, 1)))  # most winners win every time
    selection, refusals = _selection(view, pool, judge), []
    for _ in range(_MAX_RESELECTIONS):
        owner, offered = selection.owner, set(pool)
        contested = {owner[m] for loser in selection.losers for m in loser.members if m in owner}
        blocking = [
            (sites, outcome)
            for sites, outcome in selection.outcomes
            if isinstance(outcome, Refusal)
            and not contested.isdisjoint(sites)
            and not offered.isdisjoint(sites)
        ]
        if not blocking:
            break
        refusals += [refusal for _, refusal in blocking]
        withdrawn = {site for sites, _ in blocking for site in sites}
        pool = [candidate for candidate in pool if candidate not in withdrawn]
        selection = _selection(view, pool, judge)
    return selection, refusals
