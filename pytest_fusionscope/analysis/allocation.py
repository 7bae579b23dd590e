"""Hand out kernels to proposals, each kernel to one at most. A policy says who goes first, and what pays."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Protocol

import numpy as np

from pytest_fusionscope.analysis.proposals import Proposal
from pytest_fusionscope.capture.table import Integers, Mask
from pytest_fusionscope.dataflow.graph import Members

# Each round frees only the rivals of refused winners, so that a fifth seldom changes anything.
_MAX_RESELECTIONS = 4
_FREE, _TAKEN_EARLIER = 0, -1
# Proposals that one edit serves, which are accepted or refused together.
Pool = tuple[Proposal, ...]


class Policy(Protocol):
    def kernels(self, proposal: Proposal) -> Integers | Members:
        """Indices into the mask of kernels that `allocate` is given."""

    def rank(self, proposal: Proposal) -> tuple[float, ...]:
        """The lowest chooses first. Equals choose in the order in which they were given."""

    def remains(self, proposal: Proposal, lost: Mask) -> Iterable[Proposal]:
        """What is proposed in its place, once the kernels that `lost` marks have gone to others."""

    def pools(self, winners: Sequence[Proposal]) -> Iterable[Pool]: ...

    def pays(self, pool: Pool) -> bool: ...


@dataclass(frozen=True)
class Allocation:
    accepted: list[Pool]
    # They won their kernels, and do not pay.
    refused: list[Pool]
    # They do not pay either, and gave their kernels up to rivals.
    withdrawn: list[Pool]
    # They lost kernels to a winner, and do not lie wholly inside it.
    losers: list[Proposal]


def allocate(proposals: Sequence[Proposal], policy: Policy, taken: Mask) -> Allocation:
    """`taken` marks the kernels that are not to be had, and gains those of the accepted pools."""
    pays = cache(policy.pays)  # most winners win every time
    ranked = [(policy.rank(proposal), order, proposal) for order, proposal in enumerate(proposals)]
    withdrawn: list[Pool] = []
    for reselections in range(_MAX_RESELECTIONS + 1):
        winners, losers, contested = _select(ranked, policy, taken)
        pools = list(policy.pools(winners))
        # A winner that does not pay must not keep its rivals out, so choose again without it.
        offered = {proposal for _, _, proposal in ranked}
        blocking = [
            pool
            for pool in pools
            if not (pays(pool) or contested.isdisjoint(pool) or offered.isdisjoint(pool))
        ]
        if not blocking or reselections == _MAX_RESELECTIONS:
            break
        withdrawn += blocking
        offered.difference_update(*blocking)
        ranked = [entry for entry in ranked if entry[-1] in offered]
    accepted = [pool for pool in pools if pays(pool)]
    for pool in accepted:
        for proposal in pool:
            taken.put(policy.kernels(proposal), True)
    return Allocation(accepted, [pool for pool in pools if not pays(pool)], withdrawn, losers)


def _select(
    ranked: Sequence[tuple[tuple[float, ...], int, Proposal]], policy: Policy, taken: Mask
) -> tuple[list[Proposal], list[Proposal], set[Proposal]]:
    """Greedily. Gives the winners, the losers, and the winners that hold a loser's kernels."""
    serial = count()
    queue = sorted((rank, order, next(serial), proposal) for rank, order, proposal in ranked)
    # For each kernel, its holder's place among the winners, counted from 1.
    holders = np.where(taken, np.int32(_TAKEN_EARLIER), np.int32(_FREE))
    winners: list[Proposal] = []
    losers: list[Proposal] = []
    while queue:
        _, order, _, proposal = heapq.heappop(queue)
        kernels = policy.kernels(proposal)
        held = holders.take(kernels)
        if not np.count_nonzero(held):
            winners.append(proposal)
            holders.put(kernels, len(winners))
        elif np.count_nonzero(held != held.flat[0]):  # a stretch wholly inside one winner is no rival
            losers.append(proposal)
            for rest in policy.remains(proposal, held != _FREE):
                heapq.heappush(queue, (policy.rank(rest), order, next(serial), rest))
    places = {place for loser in losers for place in holders.take(policy.kernels(loser)).ravel().tolist()}
    return winners, losers, {winners[place - 1] for place in places if place > _FREE}
