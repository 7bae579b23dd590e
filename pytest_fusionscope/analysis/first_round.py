"""Table 1: the policy by which the rules of fusion_scope.md choose among the proposals to build a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count

import numpy as np
from msgspec.structs import replace

from pytest_fusionscope.analysis.allocation import Pool, allocate
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.builds import build_at
from pytest_fusionscope.analysis.proposals import Proposal
from pytest_fusionscope.analysis.refusals import refusals_from, refused_sites, site_objection, too_brief
from pytest_fusionscope.analysis.results import Refusal, Rival, Unit
from pytest_fusionscope.analysis.rivals import remains, rival_refusal
from pytest_fusionscope.analysis.units import Tally, grouped
from pytest_fusionscope.base.vocabulary import RefusalCode, Rule
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY, is_saturated
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.dataflow.graph import Members, connected_parts
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import Objection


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
    # For the plan, whose thresholds are its own: the proposals in the table, and the others that might pay.
    listed: list[Proposal]
    unlisted: list[Proposal]


class _TablePolicy:
    """A site is held whole or not at all, so its kernels are positions in the block's graph."""

    def __init__(self, view: BlockView) -> None:
        self._view = view
        self._tallies: dict[Pool, Tally] = {}

    def kernels(self, proposal: Proposal) -> Members:
        return proposal.candidate.members

    def rank(self, proposal: Proposal) -> tuple[float, ...]:
        """A rejoined operator, then a ready-made one, then the larger ceiling."""
        view, candidate = self._view, proposal.candidate
        size = view.ceiling_us(candidate) if view.priced else len(candidate.members)
        is_ready = bool(candidate.ready_made)
        is_held = candidate.rejoined or bool(
            candidate.found and candidate.found.holds and not view.graph.kernels[candidate.members[0]].is_cube
        )
        return not (is_ready and is_held), not is_ready, -(size or 0.0)

    def remains(self, proposal: Proposal, lost: Mask) -> Iterator[Proposal]:
        view, candidate = self._view, proposal.candidate
        for part in remains(view, candidate.members, set(compress(candidate.members, lost))):
            is_led = view.graph.kernels[part[0]].is_cube
            rest = view.patterns.named(part, candidate.rule if is_led else Rule.VECTOR)
            firm = (link for link in view.graph.links_within(part) if link.firm)
            # Order alone holds a catalogue pattern together, and nothing else.
            is_linked = rest.whole or len(connected_parts(part, firm)) == 1
            if is_linked and not site_objection(view, rest):
                yield build_at(view, rest)

    def pools(self, winners: Sequence[Proposal]) -> list[Pool]:
        proposals = {proposal.candidate: proposal for proposal in winners}
        return [tuple(map(proposals.__getitem__, sites)) for sites in grouped(self._view, proposals)]

    def pays(self, pool: Pool) -> bool:
        return self.tally(pool).grounds() is None

    def tally(self, pool: Pool) -> Tally:
        if pool not in self._tallies:
            self._tallies[pool] = Tally(self._view, [proposal.candidate for proposal in pool])
        return self._tallies[pool]


def first_round(view: BlockView, candidates: Sequence[Candidate], names: Names) -> FirstRound:
    viable, ruled_out, brief = _screened(view, candidates)
    policy = _TablePolicy(view)
    proposals = [build_at(view, candidate) for candidate in viable]
    allocation = allocate(proposals, policy, np.zeros(len(view.graph), bool))

    units = [names.given(policy.tally(pool).unit()) for pool in allocation.accepted]
    winners: dict[Candidate, str | None] = {}
    for pool, unit in zip(allocation.accepted, units, strict=True):
        winners |= {proposal.candidate: unit.name for proposal in pool}
    winners |= {proposal.candidate: None for pool in allocation.refused for proposal in pool}
    owner = {member: winner for winner in winners for member in winner.members}
    losing = grouped(view, (proposal.candidate for proposal in allocation.losers))
    rivals = [rival_refusal(view, sites, owner, winners) for sites in losing]

    refusals = [*rivals, *refused_sites(view, ruled_out), *refusals_from(view, brief)]
    small = [*allocation.withdrawn, *allocation.refused]
    for tally in map(policy.tally, small):
        grounds = tally.grounds()
        assert grounds
        refusals.append(tally.refusal(*grounds))
    # The plan can price from durations what the chosen model has no evidence for.
    unpriced = [build_at(view, site) for site, objection in ruled_out if objection.code not in CANNOT_PAY]
    listed = [proposal for pool in allocation.accepted for proposal in pool]
    unlisted = [*allocation.losers, *unpriced, *(proposal for pool in small for proposal in pool)]
    return FirstRound(_with_rivals(units, rivals), refusals, winners, listed, unlisted)


def _screened(
    view: BlockView, candidates: Sequence[Candidate]
) -> tuple[list[Candidate], list[tuple[Candidate, Objection]], list[Objection]]:
    """The candidates that might pay, those that their price rules out, and those too brief to be priced."""
    brief = [
        objection
        for sites in grouped(view, candidates)
        for objection in too_brief(view, [site.members for site in sites])
    ]
    spared = {objection.members for objection in brief}
    checked = [(site, site_objection(view, site)) for site in candidates if site.members not in spared]
    viable = [candidate for candidate, objection in checked if not objection]
    ruled_out = [(candidate, objection) for candidate, objection in checked if objection]
    for candidate, objection in ruled_out:
        if objection.code is RefusalCode.VECTOR_SATURATED:
            viable += (rest for rest in _unsaturated(view, candidate) if not site_objection(view, rest))
    return viable, ruled_out, brief


def _unsaturated(view: BlockView, candidate: Candidate) -> list[Candidate]:
    """One saturated member does not sink the rest of its chain. A recognised operator has no such rest."""
    kernels = {member: view.graph.kernels[member] for member in candidate.members}
    saturated = {
        at
        for at, kernel in kernels.items()
        if kernel.pipes and is_saturated(kernel.pipes, kernel.duration_us)
    }
    if not saturated or candidate.rule is not Rule.VECTOR or candidate.ready_made:
        return []
    return [view.patterns.named(part, Rule.VECTOR) for part in remains(view, candidate.members, saturated)]


def _with_rivals(units: Sequence[Unit], refusals: Iterable[Refusal]) -> list[Unit]:
    rivals = defaultdict(list)
    for refusal in refusals:
        for name in refusal.rival_of:
            rivals[name].append(Rival(members=refusal.members, residual_us=refusal.residual_us))
    return [replace(unit, rivals=tuple(rivals[unit.name])) for unit in units]
