"""Pair the kernels that vanished with those that appeared: by position, then by their work."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.review.pairing import StepPair
from pytest_fusionscope.review.swaps import Places, Scales, Swap, repeat_count

# How many untouched kernels may stand between the members of one site.
MAX_DISTANCE = 64
# With no shape in common, only a direct neighbour is taken to belong to a site.
_BLIND_DISTANCE = 1
_SITES_TRIED = 4


def find_swaps(pair: StepPair) -> list[Swap]:
    """One side of a swap is empty where kernels only vanished, or only appeared."""
    off_stream = np.concatenate([tokens[~group.critical] for group, tokens in pair.sides])
    gaps: dict[int, tuple[Places, Places]] = defaultdict(lambda: ([], []))
    for side, (_, tokens) in enumerate(pair.sides):
        # Untouched kernels cut both steps into matching gaps. Other streams drift, so they mark no position.
        position = np.cumsum(pair.untouched[tokens] & ~np.isin(tokens, off_stream))
        for place in np.flatnonzero(~pair.untouched[tokens]).tolist():
            gaps[int(position[place])][side].append(place)
    scales, swaps = Scales(pair), []
    for gap, (removed, added) in sorted(gaps.items()):
        if not _is_loop_replaced(pair, removed, added):
            removed, added = _without_survivors(pair, removed, added)
        swaps += [Swap(gap, *piece) for piece in _split(scales, removed, added) if any(piece)]
    return _with_leftovers_attached(scales, swaps)


def _is_loop_replaced(pair: StepPair, removed: Places, added: Places) -> bool:
    """A loop over varying shapes against one pass: a kernel that both have is a member, not a survivor."""
    if not (
        removed and added and pair.varying[pair.old[removed]].all() and pair.varying[pair.new[added]].all()
    ):
        return False
    loop, once = sorted(
        (pair.old[removed].tolist(), pair.new[added].tolist()), key=repeat_count, reverse=True
    )
    body = loop[: len(loop) // repeat_count(loop)]
    return repeat_count(loop) > 1 and 0 < len(set(body) & set(once)) < len(set(body))


def _without_survivors(pair: StepPair, removed: Places, added: Places) -> tuple[Places, Places]:
    """Cancel kernels that stand on both sides, a stretch at a time so that the rest stay whole sites."""
    text = "".join(chr(token + 1) for token in pair.old[removed].tolist())
    later = "".join(chr(token + 1) for token in pair.new[added].tolist())
    kept: Places = []
    index = 0
    while index < len(later):
        length = 0
        while (
            index + length < len(later)
            and length < MAX_DISTANCE
            and later[index : index + length + 1] in text
        ):
            length += 1
        if length:
            stretch = later[index : index + length]
            at = text.rfind(stretch) if kept else text.find(stretch)
            text = text[:at] + "\0" * length + text[at + length :]
        else:
            kept.append(added[index])
        index += length or 1
    return [place for place, letter in zip(removed, text, strict=True) if letter != "\0"], kept


def _split(scales: Scales, removed: Places, added: Places) -> Iterator[tuple[Places, Places]]:
    """Several sites may stand side by side: the same fusion over and over, or different ones."""
    pair = scales.pair
    ops = [
        [kernel.op for kernel in scales.kernels(side, places)] for side, places in enumerate((removed, added))
    ]
    if not removed or not added:
        count = repeat_count(pair.old[removed].tolist()) if removed else 1
    else:
        count = math.gcd(*map(repeat_count, ops))
    old, new = len(removed) // count, len(added) // count
    for index in range(count):
        yield from scales.split(
            removed[index * old : (index + 1) * old], added[index * new : (index + 1) * new]
        )


def _with_leftovers_attached(scales: Scales, swaps: list[Swap]) -> list[Swap]:
    """Members launched apart from their fused kernel, and kernels that it brought along, join its site."""
    after = scales.pair.after
    sites = [
        swap for swap in swaps if any(after.family(place) is not OpFamily.LAYOUT for place in swap.added)
    ]
    sites = sites or [swap for swap in swaps if swap.added and swap.removed]
    taken = set(map(id, sites))
    apart = _attached(scales, sites, [swap for swap in swaps if id(swap) not in taken])
    whole = [site for site in sites if site.removed]
    apart += _attached(scales, whole, [site for site in sites if not site.removed])
    return sorted(whole + apart, key=lambda swap: swap.gap)


def _attached(scales: Scales, sites: list[Swap], leftovers: list[Swap]) -> list[Swap]:
    """Returns the leftovers that fit no site."""
    gaps, sizes = np.array([site.gap for site in sites]), list(map(scales.sizes, sites))
    apart = []
    for swap in leftovers:
        own = scales.sizes(swap)
        near = range(*np.searchsorted(gaps, (swap.gap - MAX_DISTANCE, swap.gap + MAX_DISTANCE + 1)))
        fitting = [
            index
            for index in near
            if own & sizes[index]
            or (not (own and sizes[index]) and abs(gaps[index] - swap.gap) <= _BLIND_DISTANCE)
        ]
        # On a tie, the later site: a fused kernel runs where its last member did.
        fitting.sort(key=lambda index: (abs(gaps[index] - swap.gap), -index))
        site = next((sites[i] for i in fitting[:_SITES_TRIED] if _belongs(scales, swap, sites[i])), None)
        if site:
            site.removed, site.added = sorted(site.removed + swap.removed), sorted(site.added + swap.added)
        else:
            apart.append(swap)
    return apart


def _belongs(scales: Scales, swap: Swap, site: Swap) -> bool:
    """A new kernel is always charged. A vanished one is credited only if the site's work asks for it."""
    if not swap.removed or not site.removed:
        return True
    alone = scales.check(site.removed, site.added)
    together = scales.check(sorted(site.removed + swap.removed), sorted(site.added + swap.added))
    if together.misfit != alone.misfit:
        return together.misfit < alone.misfit
    # The work cannot tell. They are one chain if nothing between them could have taken the tensor over.
    first, second = sorted((swap.removed, site.removed))
    between = [place for place in range(first[-1] + 1, second[0]) if scales.pair.before.critical[place]]
    return alone.status is not WorkStatus.EQUAL or not scales.sizes(swap) & scales.sizes(Swap(0, between, []))


def describe_swaps(pair: StepPair, swaps: Sequence[Swap]) -> str:
    vanished = Counter(pair.before.kernel(place).op for swap in swaps for place in swap.removed)
    appeared = Counter(pair.after.kernel(place).op for swap in swaps for place in swap.added)
    return "; ".join(
        f"{verb}: " + ", ".join(f"{op} x{count}" for op, count in ops.most_common(8))
        for verb, ops in (("vanished", vanished), ("appeared", appeared))
        if ops
    )
