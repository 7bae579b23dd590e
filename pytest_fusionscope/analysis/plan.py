"""The plan: the policy by which changes are chosen for the whole step, and the order in which they choose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from pytest_fusionscope.analysis.allocation import Pool, allocate
from pytest_fusionscope.analysis.backward import tied_backward
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.builds import builds_left
from pytest_fusionscope.analysis.cacheable import TABLE, is_built_in_each_layer, recorded_constants
from pytest_fusionscope.analysis.fusions import calls
from pytest_fusionscope.analysis.item_writing import StepCosts, item_of
from pytest_fusionscope.analysis.items import Item, Total
from pytest_fusionscope.analysis.loops import SUM_OF_NORMS
from pytest_fusionscope.analysis.proposals import Edit, Proposal
from pytest_fusionscope.analysis.removals import removals
from pytest_fusionscope.analysis.step_account import StepAccount
from pytest_fusionscope.analysis.tables import Tables
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers, Mask
from pytest_fusionscope.dataflow.graph import Members
from pytest_fusionscope.scope.matching import Candidate

_ROUNDING = 1e-9
_MOST = 0.5
# A build must gain this many times as much as a call to take its kernels, since the call exists already.
_WORTH_BUILDING = 1.25


def plan_of(
    capture: Capture,
    blocks: Sequence[Tables],
    step: StepAccount,
    settings: Settings,
    loops: Sequence[Proposal],
) -> tuple[tuple[Item, ...], Total, tuple[Pool, ...]]:
    """The items, their total, and each item's proposals.

    Removing beats calling, and calling beats building, since each is less work and saves no less.
    """
    costs = StepCosts(capture, step)
    policy, taken = _PlanPolicy(costs, settings), np.zeros(capture.rows, bool)
    listed: list[Pool] = []

    def take(proposals: Iterable[Proposal], by: _PlanPolicy = policy) -> None:
        if running := [proposal for proposal in proposals if len(proposal.positions)]:
            listed.extend(allocate(running, by, taken).accepted)

    def lost(view: BlockView) -> set[int]:
        """The block's graph positions that items hold in most repeats."""
        held = np.flatnonzero(taken[view.block.rows].mean(axis=0) > _MOST)
        return set(map(view.graph.ring.in_line, held.tolist()))

    take(loop for loop in loops if loop.edit.kind is ItemKind.REMOVE or loop.edit is SUM_OF_NORMS)
    take(removal for block in blocks for removal in removals(block.view))
    recorded = [block.view for block in blocks if block.view.graph.facts]
    take(constant for view in recorded for constant in recorded_constants(view, lost(view)))
    exclusive = [call for block in blocks for call in calls(block.view, block.operators, exclusive=True)]
    take([*exclusive, *tied_backward(recorded)])
    take(loops)

    alternatives = [call for block in blocks for call in calls(block.view, block.operators, exclusive=False)]
    by_gain = _ByGain(costs, settings)
    builds = [build for block in blocks for build in by_gain.builds(block, lost(block.view))]
    take([*alternatives, *by_gain.large(builds)], by_gain)

    ranked = sorted(
        ((item_of(pool, costs), pool) for pool in policy.pools(list(chain(*listed)))),
        key=lambda pair: -pair[0].likely_us - pair[0].host_us,
    )
    items = tuple(item for item, _ in ranked)
    low, high = (sum(item.saved_us[end] for item in items) for end in (0, 1))
    likely_us, host_us = sum(item.likely_us for item in items), sum(item.host_us for item in items)
    total = Total(saved_us=(low, high), likely_us=likely_us, host_us=host_us, step_pct=costs.pct(low, high))
    return items, total, tuple(pool for _, pool in ranked)


class _PlanPolicy:
    """Earlier proposals choose first. Kernels are capture positions, since a loop lies in no one block."""

    def __init__(self, costs: StepCosts, settings: Settings) -> None:
        self._costs = costs
        share = settings.min_step_pct / 100
        # What an item must save in a step, on the device or else on the host.
        self._least_device_us = share * costs.step.compute_us
        self._least_host_us = share * costs.step.own_period_us

    def kernels(self, proposal: Proposal) -> Integers:
        return proposal.positions

    def rank(self, proposal: Proposal) -> tuple[float, ...]:
        return ()

    def remains(self, proposal: Proposal, lost: Mask) -> Iterator[Proposal]:
        """It keeps the repeats in which all its kernels are free."""
        if len(free := proposal.positions[~lost.any(axis=1)]):
            yield replace(proposal, positions=free)

    def pools(self, winners: Sequence[Proposal]) -> list[Pool]:
        pools: dict[object, list[Proposal]] = defaultdict(list)
        for proposal in winners:
            pools[_pool_key(proposal.edit)].append(proposal)
        return [
            tuple(sorted(pool, key=lambda proposal: (proposal.follows, proposal.positions.item(0))))
            for pool in _with_their_leaders(pools)
        ]

    def pays(self, pool: Pool) -> bool:
        # A backward pass goes only with a forward pass that we can write the code for.
        if pool[0].follows or not self._could_matter(pool):
            return False
        if pool[0].edit is TABLE:
            starts = np.concatenate([proposal.positions[:, 0] for proposal in pool])
            if not is_built_in_each_layer(self._costs.capture, starts):
                return False
        total = self._costs.total(pool)
        on_device = total.likely_us > 0 and total.likely_us >= self._least_device_us
        if pool[0].edit.kind is ItemKind.BUILD:  # graph mode removes host time with no new kernel
            return on_device
        return on_device or (total.host_us > 0 and total.host_us >= self._least_host_us)

    def _could_matter(self, pool: Sequence[Proposal]) -> bool:
        """Even if its kernels went altogether, with the gaps before them."""
        costs, kernels = self._costs, np.concatenate([proposal.positions for proposal in pool], axis=None)
        steps = costs.step.count * (1 - _ROUNDING)
        return bool(
            costs.capture.duration_us[kernels].sum() >= steps * self._least_device_us
            or costs.idle_us[kernels].sum() >= steps * self._least_host_us
        )


class _ByGain(_PlanPolicy):
    """For builds, and the calls that compete with them. The larger gain chooses first.

    What table 1 passed over chooses last, so that the plan never builds it in place of a unit.
    """

    def __init__(self, costs: StepCosts, settings: Settings) -> None:
        super().__init__(costs, settings)
        self._views: dict[Candidate, BlockView] = {}
        self._passed_over: set[Candidate] = set()

    def builds(self, block: Tables, lost: set[int]) -> list[Proposal]:
        """Each site once, without the kernels in `lost`."""
        sites: dict[Members, Proposal] = {}
        for drawn, is_passed_over in ((block.first_round.listed, False), (block.first_round.unlisted, True)):
            for build in self._left_of(block.view, drawn, lost, is_passed_over):
                sites.setdefault(build.candidate.members, build)
        return list(sites.values())

    def _left_of(
        self, view: BlockView, builds: Iterable[Proposal], lost: set[int], is_passed_over: bool
    ) -> Iterator[Proposal]:
        for build in builds_left(view, builds, lost):
            self._views[build.candidate] = view
            if is_passed_over:
                self._passed_over.add(build.candidate)
            yield build

    def remains(self, proposal: Proposal, lost: Mask) -> Iterator[Proposal]:
        """A build also goes on without the members that it lost in most repeats."""
        yield from super().remains(proposal, lost)
        candidate = proposal.candidate
        if gone := set(compress(candidate.members, lost.mean(axis=0) > _MOST)):
            yield from self._left_of(self._views[candidate], [proposal], gone, candidate in self._passed_over)

    def large(self, builds: Sequence[Proposal]) -> list[Proposal]:
        """A kernel too small to be listed need not compete."""
        by_edit = defaultdict(list)
        for build in builds:
            by_edit[build.edit].append(build)
        edits = {edit for edit, pool in by_edit.items() if self._could_matter(pool)}
        return [build for build in builds if build.edit in edits]

    def rank(self, proposal: Proposal) -> tuple[float, ...]:
        gain_us = self._costs.host_us(proposal) / len(proposal.positions)
        if proposal.estimate:
            gain_us += proposal.estimate.likely
        if proposal.edit.kind is ItemKind.CALL:
            gain_us *= _WORTH_BUILDING
        return proposal.candidate in self._passed_over, -gain_us


def _pool_key(edit: Edit) -> object:
    """An operator's backward pass goes with its forward, since one call replaces both."""
    return (edit.call, edit.operator) if edit.kind is ItemKind.CALL and edit.call else edit


def _with_their_leaders(pools: dict[object, list[Proposal]]) -> Iterable[list[Proposal]]:
    """A backward pass whose own call is not made goes with a call whose snippet runs that backward pass."""
    led = {key: pool for key, pool in pools.items() if not all(proposal.follows for proposal in pool)}
    for key, pool in pools.items():
        if key not in led:
            backward = f"{pool[0].edit.call}_backward("
            holders = (other for other in led.values() if any(backward in p.snippet.text for p in other))
            if holder := next(holders, None):
                holder += pool
            else:
                led[key] = pool
    return led.values()
