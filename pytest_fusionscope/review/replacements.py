"""Gather the sites of each change into one replacement, and count the sites that it missed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.arms import AlikeSteps, often_enough
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.matching import describe_swaps, find_swaps
from pytest_fusionscope.review.pairing import Pairing, StepPair
from pytest_fusionscope.review.steps import SteppedCapture
from pytest_fusionscope.review.swaps import Places

# For each group of steps, the places of each site's kernels.
Sites = dict[AlikeSteps, list[Places]]
_MOST_STEPS = 0.8


@dataclass(frozen=True, eq=False)
class Replacement:
    """One change, at one shape or at several that are each too rare for a review of their own.

    `after` is empty for a removal.
    """

    before: Sites = field(default_factory=dict)
    after: Sites = field(default_factory=dict)

    def add(self, pair: StepPair, removed: Iterable[Places], added: Iterable[Places]) -> None:
        for sites, group, found in ((self.before, pair.before, removed), (self.after, pair.after, added)):
            _extend(sites, group, found)


def _extend(sites: Sites, group: AlikeSteps, found: Iterable[Places]) -> None:
    """A group that is in several pairs offers its sites several times."""
    held = {place for site in sites.get(group, ()) for place in site}
    if fresh := [site for site in found if site and held.isdisjoint(site)]:
        sites.setdefault(group, []).extend(fresh)


def found_unaided(pairing: Pairing, findings: list[Finding]) -> list[Replacement]:
    found: dict[tuple[tuple[int, ...], ...], Replacement] = defaultdict(Replacement)
    unexplained = []
    for pair in pairing.pairs:
        swaps, sites = find_swaps(pair), defaultdict(list)
        for swap in (swap for swap in swaps if swap.removed):
            sites[tuple(pair.old[swap.removed].tolist()), tuple(pair.new[swap.added].tolist())].append(swap)
        for key, own in sites.items():
            found[key].add(pair, (swap.removed for swap in own), (swap.added for swap in own))
        if pair.primary and (appeared := [swap for swap in swaps if not swap.removed]):
            unexplained.append(describe_swaps(pair, appeared))
    if unexplained:
        message = (
            f"new kernels that replace none ({unexplained[0]}); if they do, name them with replaced and fused"
        )
        findings.append(warning("unmatched-kernels", message))
    changes = pooled(
        [each for key, each in found.items() if each.after or _is_removal(key[0], each, pairing)], pairing
    )
    return _regular(changes, pairing, findings)


def _regular(changes: list[Replacement], pairing: Pairing, findings: list[Finding]) -> list[Replacement]:
    """Where hardly two steps launch the same kernels, a difference in a few of them is chance."""
    steps = [sum(map(len, pairing.groups(side))) for side in (0, 1)]
    sequences = [
        {np.sort(g.known.name[g.kinds[0]]).tobytes() for g in pairing.groups(side)} for side in (0, 1)
    ]
    if all(count < MIN_REPEATS or 2 * len(own) <= count for own, count in zip(sequences, steps, strict=True)):
        return changes
    kept = [each for each in changes if sum(map(len, each.before)) >= _MOST_STEPS * steps[0]]
    if len(kept) < len(changes):
        message = (
            "most steps launch kernels of their own, as when the profiler loses rows, "
            f"so {len(changes) - len(kept)} "
            "differences that show in only some steps are not reviewed; profile fewer steps"
        )
        findings.append(warning("irregular-steps", message))
    return kept


def _is_removal(tokens: Sequence[int], replacement: Replacement, pairing: Pairing) -> bool:
    """Kernels that only a few steps lack were not removed: those steps are irregular."""
    having = {pair.before for pair in pairing.pairs if np.isin(tokens, pair.old).all()}
    in_primary = any(pair.primary and pair.before in replacement.before for pair in pairing.pairs)
    # Work of every few steps, such as an optimiser's, is gone if no step after has it.
    nowhere = not any(np.isin(tokens, pair.new).all() for pair in pairing.pairs) and sum(map(len, having)) > 1
    return (in_primary or nowhere) and 2 * sum(map(len, replacement.before)) > sum(map(len, having))


def pooled(found: Sequence[Replacement], pairing: Pairing) -> list[Replacement]:
    """Join the rare shapes of each change."""
    pools: dict[object, Replacement] = defaultdict(Replacement)
    for each in found:
        is_rare = not often_enough(sum(map(len, each.before)), pairing.steps[0]) or _varies(each.before)
        pool = pools[(_operators(each.before), _operators(each.after)) if is_rare else each]
        for sites, own in ((pool.before, each.before), (pool.after, each.after)):
            for group, places in own.items():
                _extend(sites, group, places)
    return [
        Replacement(*({g: sorted(s) for g, s in side.items()} for side in (p.before, p.after)))
        for p in pools.values()
    ]


def _varies(sites: Sites) -> bool:
    return any(group.varies[places[0]].any() for group, places in sites.items())


def _operators(sites: Sites) -> frozenset[str]:
    return frozenset(group.kernel(place).op for group, places in sites.items() for place in places[0])


def survivors(replacement: Replacement, after: Sequence[SteppedCapture], kinds: Kinds) -> Counter[Capture]:
    """Unfused sites in each capture of the after arm, steps that were left out included."""
    group, sites = next(iter(replacement.before.items()))
    site = np.array(sites[0])
    computing = ~group.communication[site]
    # One kernel alone may run for any reason, and so may the like of what was removed.
    if computing.sum() < 2 or not replacement.after:
        return Counter()
    shapes: list[list[Integers]] = [[] for _ in site]
    for each, own in replacement.before.items():
        for places in (places for places in own if len(places) == len(site)):
            for seen, place in zip(shapes, places, strict=True):
                seen.append(each.kinds[:, place] if each.varies[place] else each.kinds[:1, place])
    offsets = site[computing] - site[computing][0]
    counts: Counter[Capture] = Counter()
    wanted = [np.unique(kinds.identity[np.concatenate(shapes[at])]) for at in np.flatnonzero(computing)]
    for run in after:
        starts = np.flatnonzero(np.isin(run.kinds[: max(len(run.kinds) - offsets[-1], 0)], wanted[0]))
        for offset, identities in zip(offsets[1:], wanted[1:], strict=True):
            starts = starts[np.isin(run.kinds[starts + offset], identities)]
        counts[run.capture] += len(starts)
    return counts - _inside_fused_sites(replacement, wanted, offsets) if counts.total() else Counter()


def _inside_fused_sites(
    replacement: Replacement, wanted: Sequence[Integers], offsets: Integers
) -> Counter[Capture]:
    """The new side may itself hold the old chain, with more around it."""
    counts: Counter[Capture] = Counter()
    for group, sites in replacement.after.items():
        for start in (place for site in sites for place in site if {*(place + offsets).tolist()} <= {*site}):
            held = group.known.identity[group.kinds[:, start + offsets]]
            holds = np.all([np.isin(held[:, at], each) for at, each in enumerate(wanted)], axis=0)
            for capture, (number, _) in group.rows.items():
                counts[capture] += int(holds[group.capture_numbers == number].sum())
    return counts
