"""Gather the sites of each change, and count those that it missed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.arms import AlikeSteps, often_enough
from pytest_fusionscope.review.diff import Site, sites_of
from pytest_fusionscope.review.functions import is_renamed
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.pairing import Pairing, StepPair
from pytest_fusionscope.review.removals import PlannedRemovals
from pytest_fusionscope.review.scales import Places, Scales
from pytest_fusionscope.review.steps import SteppedCapture

# For each group of steps, the places of each site's kernels.
Sites = dict[AlikeSteps, list[Places]]


@dataclass(eq=False)
class Change:
    """At one shape, or at several that are each too rare for a review of their own.

    `after` is empty for a removal, and `before` for new work.
    """

    before: Sites = field(default_factory=dict)
    after: Sites = field(default_factory=dict)
    # Each site, with the pair of steps in which it shows.
    shown: list[tuple[StepPair, Places, Places]] = field(default_factory=list)
    # One kernel under another name. That is a change only if its time moved.
    is_rename: bool = False

    def add(self, pair: StepPair, removed: Places, added: Places) -> None:
        self.shown.append((pair, removed, added))

    def settled(self) -> Change:
        """A group that is in several pairs offers its sites several times, and keeps each once."""
        held: set[tuple[AlikeSteps, int]] = set()
        for pair, *sides in self.shown:
            for sites, group, places in zip(
                (self.before, self.after), (pair.before, pair.after), sides, strict=True
            ):
                if places and not any((group, place) in held for place in places):
                    sites.setdefault(group, []).append(places)
                    held.update((group, place) for place in places)
        for own in (*self.before.values(), *self.after.values()):
            own.sort()
        return self

    @property
    def is_rare(self) -> bool:
        """It shows only in steps that are alone of their kind, beside others that are more alike."""
        return all(
            not pair.primary and min(len(pair.before), len(pair.after)) == 1 for pair, _, _ in self.shown
        )


def changes_in(pairing: Pairing, planned: PlannedRemovals, named: Sequence[Change] = ()) -> list[Change]:
    """Every change but the `named` ones."""
    found: dict[object, Change] = {}
    for pair in pairing.pairs:
        scales = Scales(pair)
        old, new = (
            {
                place
                for change in named
                for site in (change.before, change.after)[side].get(group, ())
                for place in site
            }
            for side, (group, _) in enumerate(pair.sides)
        )
        for site in (
            part for whole in sites_of(scales, (old, new)) for part in _planned_apart(scales, whole, planned)
        ):
            was, now = scales.kernels(0, site.removed), scales.kernels(1, site.added)
            key = tuple(pair.old[site.removed].tolist()), tuple(pair.new[site.added].tolist())
            is_rename = len(was) == len(now) == 1 and is_renamed(was[0], now[0])
            found.setdefault(key, Change(is_rename=is_rename)).add(pair, site.removed, site.added)
        for labels, place, twin in _renamed(pair):
            if place not in old and twin not in new:
                found.setdefault(labels, Change(is_rename=True)).add(pair, [place], [twin])
    is_ragged = any(capture.lost_rows for side in (0, 1) for capture in pairing.captures(side).values())
    return pooled(
        [change for change in found.values() if not (is_ragged and _is_by_chance(change, pairing))], pairing
    )


def _planned_apart(scales: Scales, site: Site, planned: PlannedRemovals) -> Iterator[Site]:
    """A removal that the plan lists may stand beside a fusion, whose work it is no part of."""
    is_whole = site.removed and site.added
    if is_whole and (scales.check(site.removed, site.added).why or scales.lost(site.removed, site.added)):
        whole = scales.misfit(site.removed, site.added)
        gone = planned.among(scales.pair.before, site.removed)
        rest = [place for place in site.removed if place not in gone]
        if gone and rest and scales.misfit(rest, site.added) < whole:
            yield Site(site.gap, sorted(gone), [])
            site = Site(site.gap, rest, site.added)
    yield site


def _renamed(pair: StepPair) -> Iterator[tuple[object, int, int]]:
    """The untouched kernels whose names differ. The k-th launch before is the k-th after."""
    old, new = (np.flatnonzero(pair.untouched[tokens]) for _, tokens in pair.sides)
    old, new = old[np.argsort(pair.old[old], kind="stable")], new[np.argsort(pair.new[new], kind="stable")]
    label, tokens = pair.before.known.label, pair.old[old]
    was, now = label[pair.before.kinds[0, old]], label[pair.after.kinds[0, new]]
    # Names that only trade places, as streams interleave, are the same names.
    differing = tokens[was[np.lexsort((was, tokens))] != now[np.lexsort((now, tokens))]]
    for at in np.flatnonzero(np.isin(tokens, differing) & (was != now)).tolist():
        yield (int(tokens[at]), int(was[at]), int(now[at])), int(old[at]), int(new[at])


def _is_by_chance(change: Change, pairing: Pairing) -> bool:
    """Where steps lost rows that cannot be filled in, a real change shows in the other steps too."""
    first, removed, added = change.shown[0]
    if not (removed and added):
        # A lost row only ever lowers a count, so each arm's highest is the true one.
        identity = first.before.known.identity
        kernels = identity[np.append(first.before.kinds[0, removed], first.after.kinds[0, added])]
        old, new = (
            [
                max((identity[group.kinds] == each).sum(axis=1).max() for group in arm)
                for each in set(kernels.tolist())
            ]
            for arm in pairing.arms
        )
        return old == new
    showing = {pair for pair, _, _ in change.shown}
    able = [
        pair
        for pair in pairing.pairs
        if np.isin(first.old[removed], pair.old).all() and np.isin(first.new[added], pair.new).all()
    ]

    def steps(pairs: Iterable[StepPair], side: int) -> int:
        return sum(map(len, {pair.sides[side][0] for pair in pairs}))

    return any(2 * steps(showing, side) <= steps(able, side) for side in (0, 1))


def pooled(found: Sequence[Change], pairing: Pairing) -> list[Change]:
    """Join the rare shapes of each change."""
    pools: dict[object, Change] = {}
    for change in found:
        pair, removed, added = change.shown[0]
        steps = sum(map(len, {each.before for each, _, _ in change.shown}))
        is_rare = not often_enough(steps, pairing.steps[0]) or pair.before.varies[removed].any()
        sides = (pair.before, removed), (pair.after, added)
        operators = tuple(frozenset(group.kernel(place).op for place in places) for group, places in sides)
        key = (operators, change.is_rename) if is_rare else change
        pools.setdefault(key, Change(is_rename=change.is_rename)).shown += change.shown
    return [pool.settled() for pool in pools.values()]


def survivors(change: Change, after: Sequence[SteppedCapture], kinds: Kinds) -> Counter[Capture]:
    """Unfused sites in each capture of the after arm, steps that were left out included."""
    if not (change.before and change.after):
        return Counter()
    group, sites = next(iter(change.before.items()))
    site = np.array(sites[0])
    computing = ~group.communication[site]
    # One kernel alone may run for any reason.
    if computing.sum() < 2:
        return Counter()
    shapes: dict[int, list[Integers]] = defaultdict(list)
    for each, own in change.before.items():
        for places in (places for places in own if len(places) == len(site)):
            for at, place in enumerate(places):
                shapes[at].append(each.kinds[:, place] if each.varies[place] else each.kinds[:1, place])
    offsets = site[computing] - site[computing][0]
    wanted = [
        np.unique(kinds.identity[np.concatenate(shapes[at])]) for at in np.flatnonzero(computing).tolist()
    ]
    counts: Counter[Capture] = Counter()
    for run in after:
        starts = np.flatnonzero(np.isin(run.kinds[: max(len(run.kinds) - offsets[-1], 0)], wanted[0]))
        for offset, identities in zip(offsets[1:], wanted[1:], strict=True):
            starts = starts[np.isin(run.kinds[starts + offset], identities)]
        # Without ids, what stands before the capture's own steps is their warm-up.
        steps = run.capture.steps
        counts[run.capture] += int((steps.numbered | (starts >= steps.spans[0, 0])).sum())
    return counts - _inside_new_sites(change, wanted, offsets) if counts.total() else Counter()


def _inside_new_sites(change: Change, wanted: Sequence[Integers], offsets: Integers) -> Counter[Capture]:
    """The new side may itself hold the old chain, with more around it."""
    counts: Counter[Capture] = Counter()
    for group, sites in change.after.items():
        for start in (place for site in sites for place in site if {*(place + offsets).tolist()} <= {*site}):
            held = group.known.identity[group.kinds[:, start + offsets]]
            holds = np.all([np.isin(held[:, at], each) for at, each in enumerate(wanted)], axis=0)
            for capture, (number, _) in group.rows.items():
                counts[capture] += int(holds[group.capture_numbers == number].sum())
    return counts
