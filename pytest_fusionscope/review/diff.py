"""The sites at which two steps differ.

Launch order lines the steps up, and says which kernels have no match. Those between the same two neighbours
are one site. The graph and the work then say which sites are several, and which belong together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice, product

import numpy as np

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import stem
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.functions import computes, is_renamed
from pytest_fusionscope.review.pairing import StepPair
from pytest_fusionscope.review.scales import Places, Scales


@dataclass(eq=False)
class Site:
    """Places in the step before, and in the step after. One side is empty for a removal, or for new work."""

    # How many untouched kernels run ahead of it.
    gap: int
    removed: Places
    added: Places


def sites_of(scales: Scales, settled: tuple[set[int], set[int]]) -> list[Site]:
    """`settled` holds each step's places that the user named, which are no part of any other site."""
    sites = [
        Site(gap, *piece)
        for gap, (removed, added) in _gaps(scales.pair, settled)
        for piece in _pieces(scales, *_unmatched(scales, removed, added))
        if any(piece)
    ]
    sites = _compiled_as_one(scales, _joined(scales, _repacked(scales, _without_moved(scales.pair, sites))))
    return sorted(
        (piece for site in sites for piece in _doubles_apart(scales, site)), key=lambda site: site.gap
    )


def _repeats(numbers: Sequence[object]) -> int:
    lengths = (n for n in range(1, len(numbers) + 1) if not len(numbers) % n and numbers[n:] == numbers[:-n])
    return len(numbers) // next(lengths) if numbers else 0


def _gaps(pair: StepPair, settled: tuple[set[int], set[int]]) -> list[tuple[int, tuple[Places, Places]]]:
    """A kernel that both steps launch equally often is untouched. Those cut both into matching gaps."""
    # Other streams drift, so their kernels mark no position.
    off_stream = np.concatenate([tokens[~steps.critical] for steps, tokens in pair.sides])
    gaps: dict[int, tuple[Places, Places]] = defaultdict(lambda: ([], []))
    for side, (_, tokens) in enumerate(pair.sides):
        position = np.cumsum(pair.untouched[tokens] & ~np.isin(tokens, off_stream))
        for place in np.flatnonzero(~pair.untouched[tokens]).tolist():
            if place not in settled[side]:
                gaps[int(position[place])][side].append(place)
    return sorted(gaps.items())


def _unmatched(scales: Scales, removed: Places, added: Places) -> tuple[Places, Places]:
    """Less the kernels that stand on both sides, the longest stretches first, so that sites stay whole."""
    old = scales.pair.old[removed].tolist()
    gone, come = _edits(scales.pair, removed, added)
    # Of several like kernels, the one that stayed may be the last as well as the first.
    if gone and come and len(gone) < len(removed) and scales.check(gone, come).status is not WorkStatus.EQUAL:
        was, now = (side[::-1] for side in _edits(scales.pair, removed[::-1], added[::-1]))
        if was and now and scales.misfit(was, now) < scales.misfit(gone, come):
            gone, come = was, now
    # A loop and the one pass that replaces it may share a kernel, which then belongs to both.
    is_needed = gone and come and len(gone) < len(removed) and scales.pair.varying[old].all()
    if (
        is_needed
        and scales.check(gone, come).status is not WorkStatus.EQUAL is scales.check(removed, added).status
    ):
        return removed, added
    return gone, come


def _edits(pair: StepPair, removed: Places, added: Places) -> tuple[Places, Places]:
    matcher = SequenceMatcher(None, pair.old[removed].tolist(), pair.new[added].tolist(), autojunk=False)
    edits = [each for each in matcher.get_opcodes() if each[0] != "equal"]
    gone = [place for _, start, end, _, _ in edits for place in removed[start:end]]
    return gone, [place for _, _, _, start, end in edits for place in added[start:end]]


def _compiled_as_one(scales: Scales, sites: list[Site]) -> list[Site]:
    """A compiler moves work between its kernels, so one that replaces nothing is no new work."""
    compiled = [site for site in sites if any(k.launch.is_compiled for k in scales.kernels(1, site.added))]
    if all(site.removed for site in compiled):
        return sites
    removed = sorted(place for site in compiled for place in site.removed)
    added = sorted(place for site in compiled for place in site.added)
    return [Site(compiled[0].gap, removed, added), *(site for site in sites if site not in compiled)]


def _without_moved(pair: StepPair, sites: list[Site]) -> list[Site]:
    """A kernel that appears in one place and vanishes in another, as when it is hoisted, is untouched."""
    vanished: dict[int, list[tuple[Site, int]]] = defaultdict(list)
    for site in (site for site in sites if not site.added):
        for place in site.removed:
            vanished[int(pair.old[place])].append((site, place))
    for site in [site for site in sites if not site.removed]:
        for place in list(site.added):
            if twins := vanished[int(pair.new[place])]:
                home, twin = twins.pop(0)
                home.removed.remove(twin)
                site.added.remove(place)
    return [site for site in sites if site.removed or site.added]


def _repacked(scales: Scales, sites: list[Site]) -> list[Site]:
    """Once weights are packed, the optimiser runs the same operators on fewer and larger tensors."""
    alike: dict[frozenset[str], list[Site]] = defaultdict(list)
    for site in (site for site in sites if not (site.removed and site.added)):
        kernels = scales.kernels(0, site.removed) + scales.kernels(1, site.added)
        if all(kernel.family is OpFamily.ELEMENTWISE for kernel in kernels):
            alike[frozenset(kernel.op for kernel in kernels)].append(site)
    for own in alike.values():
        removed, added = ([at for site in own for at in getattr(site, side)] for side in ("removed", "added"))
        if removed and added and scales.check(removed, added).status is WorkStatus.EQUAL:
            own[0].removed, own[0].added = removed, added
            sites = [site for site in sites if site not in own[1:]]
    return sites


def _pieces(scales: Scales, removed: Places, added: Places) -> Iterator[tuple[Places, Places]]:
    """Several sites may stand side by side: the same change over and over, or different ones."""
    old, new = scales.kernels(0, removed), scales.kernels(1, added)
    if len(old) == len(new) and all(map(is_renamed, old, new)):
        yield from (([was], [now]) for was, now in zip(removed, added, strict=True))
        return
    if old and new:
        count = math.gcd(*(_repeats([kernel.op for kernel in side]) for side in (old, new)))
    else:
        count = _repeats(scales.pair.old[removed].tolist() + scales.pair.new[added].tolist())
    for index in range(count):
        rest = [
            side[index * len(side) // count : (index + 1) * len(side) // count] for side in (removed, added)
        ]
        while cut := scales.remembered(_first_cut, *rest):
            yield rest[0][: cut[0]], rest[1][: cut[1]]
            rest = [rest[0][cut[0] :], rest[1][cut[1] :]]
        yield rest[0], rest[1]


def _first_cut(scales: Scales, removed: Places, added: Places) -> tuple[int, int] | None:
    """Where the first of several different changes ends. Each must close on its own, or they stay one."""
    on_one_stream = scales.pair.before.critical[removed].all() and scales.pair.after.critical[added].all()
    if len(removed) * len(added) > thresholds.MOST_CUTS or not on_one_stream:
        return None
    every = product(range(1, len(removed)), range(1, len(added)))
    cuts = [cut for cut in every if _closes(scales, removed, added, *cut)]
    shorter = int(len(added) < len(removed))
    cuts = [cut for cut in cuts if cut[shorter] == min(each[shorter] for each in cuts)]
    if len(cuts) > 1:
        # Where one size runs through both chains, the fused kernel's name may spell its last member.
        old, new = scales.kernels(0, removed), scales.kernels(1, added)
        last = [(old[i - 1].op, new[j - 1].op) for i, j in cuts]
        spelt = [ops[shorter].lower().endswith(stem(ops[1 - shorter])) for ops in last]
        cuts = [cut for cut, is_spelt in zip(cuts, spelt, strict=True) if is_spelt]
    return cuts[0] if len(cuts) == 1 else None


def _closes(scales: Scales, removed: Places, added: Places, old: int, new: int) -> bool:
    """Each piece is a fusion or the undoing of one, and does its own work."""
    pieces = (removed[:old], added[:new]), (removed[old:], added[new:])
    counts = [[scales.launches(side, places) for side, places in enumerate(piece)] for piece in pieces]
    if not all(0 < was != now > 0 for was, now in counts):
        return False
    statuses = {scales.check(*piece).status for piece in pieces}
    is_closed = WorkStatus.EQUAL in statuses and WorkStatus.UNEQUAL not in statuses
    return is_closed and not any(scales.lost(*piece) for piece in pieces)


def _joined(scales: Scales, sites: list[Site]) -> list[Site]:
    """Members that ran apart from their fused kernel, and kernels that it brought, join its site."""
    homes = [site for site in sites if site.added and (site.removed or scales.launches(1, site.added))]
    apart = _attached(scales, homes, [site for site in sites if not (site.removed and site.added)])
    apart = [site for site in apart if not (site.removed and site.added)]
    whole = [site for site in homes if site.removed]
    return whole + _attached(scales, whole, apart, new_work_too=True)


def _attached(
    scales: Scales, homes: list[Site], leftovers: list[Site], *, new_work_too: bool = False
) -> list[Site]:
    """Returns the leftovers that fit no home."""
    gaps = np.array([home.gap for home in homes])
    apart = []
    for leftover in leftovers:
        start, end = np.searchsorted(
            gaps, (leftover.gap - thresholds.SITE_REACH, leftover.gap + thresholds.SITE_REACH + 1)
        )
        # On a tie, the later one: a fused kernel runs where its last member did.
        near = sorted(homes[start:end], key=lambda home: (abs(home.gap - leftover.gap), -home.gap))
        is_due = new_work_too or not leftover.added
        if is_due and (home := _home_of(scales, leftover, near)):
            home.removed, home.added = _together(home, leftover)
        else:
            apart.append(leftover)
    return apart


def _together(one: Site, other: Site) -> tuple[Places, Places]:
    return sorted(one.removed + other.removed), sorted(one.added + other.added)


def _home_of(scales: Scales, leftover: Site, near: Sequence[Site]) -> Site | None:
    """Between two layers, the nearer site may be the wrong one, so the next is asked too."""
    fitting = list(islice((home for home in near if _belongs(scales, leftover, home)), 2))
    if len(fitting) < 2 or not all(home.removed for home in fitting):
        return next(iter(fitting), None)
    return min(
        fitting, key=lambda home: scales.check(*_together(home, leftover)).status is WorkStatus.UNEQUAL
    )


def _belongs(scales: Scales, leftover: Site, home: Site) -> bool:
    own, theirs = scales.sizes(leftover.removed, leftover.added), scales.sizes(home.removed, home.added)
    # With no shapes, only a direct neighbour is taken to belong.
    is_blind = not (own and theirs)
    if abs(home.gap - leftover.gap) > 1 if is_blind else own.isdisjoint(theirs):
        return False
    if not home.removed or (leftover.added and not scales.launches(1, leftover.added)):
        return True  # a new copy is always charged
    removed, added = _together(home, leftover)
    alone, together = scales.misfit(home.removed, home.added), scales.misfit(removed, added)
    if together != alone:
        return together < alone
    if leftover.added:
        return len(removed) < len(added) - len(leftover.added) + 1 and scales.are_linked(
            1, leftover.added, home.added
        )
    if scales.is_read_before(leftover.removed, home.removed):
        return False  # that reader cannot wait for the fused kernel
    return is_blind or scales.are_linked(0, leftover.removed, home.removed)


def _doubles_apart(scales: Scales, site: Site) -> Iterator[Site]:
    """A kernel that merely runs again beside a fusion is new work, which the fusion's gain must not hide."""
    tokens = scales.pair.new
    for place in list(site.added) if site.removed and len(site.added) <= thresholds.SITE_REACH else ():
        twins = [at for at in (place - 1, place + 1) if 0 <= at < len(tokens) and tokens[at] == tokens[place]]
        rest = [other for other in site.added if other != place]
        [kernel] = scales.kernels(1, [place])
        # The dtypes show whether the fusion needs a Cast. Nothing shows that of a copy.
        if twins and rest and (computes(kernel) or "cast" in kernel.words):
            is_untouched = not set(twins) <= set(site.added)
            without, whole = scales.check(site.removed, rest), scales.check(site.removed, site.added)
            is_spare = without.misfit == whole.misfit and (is_untouched or without.status is WorkStatus.EQUAL)
            if without.misfit < whole.misfit or is_spare:
                site.added = rest
                yield Site(site.gap, [], [place])
    yield site
