"""Pair the kernels that vanished with those that appeared: by full name and shape, then by position."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.catalogue.operators import stem
from pytest_fusionscope.review.arms import AlikeSteps

Places = list[int]
# How many untouched kernels may stand between the members of one site.
MAX_DISTANCE = 64
# With no shape in common, only a direct neighbour is taken to belong to a site.
_BLIND_DISTANCE = 1


@dataclass
class Swap:
    """One site: places in the step before, and in the step after."""

    gap: int
    removed: Places
    added: Places


def untouched_kinds(before: AlikeSteps, after: AlikeSteps) -> Mask:
    size = int(max(before.kinds.max(), after.kinds.max())) + 1
    return np.asarray(np.bincount(before.kinds, minlength=size) == np.bincount(after.kinds, minlength=size))


def find_swaps(before: AlikeSteps, after: AlikeSteps) -> tuple[list[Swap], list[Swap]]:
    """The sites, and the changes that belong to none. Untouched kernels cut both steps into matching gaps."""
    untouched = untouched_kinds(before, after)
    off_stream = np.concatenate((before.kinds[~before.critical], after.kinds[~after.critical]))
    gaps: dict[int, tuple[Places, Places]] = defaultdict(lambda: ([], []))
    for side, form in enumerate((before, after)):
        # Other streams drift against the critical one, so they cannot mark a position.
        position = np.cumsum(untouched[form.kinds] & ~np.isin(form.kinds, off_stream))
        for place in np.flatnonzero(~untouched[form.kinds]).tolist():
            gaps[int(position[place])][side].append(place)
    swaps = []
    for gap, (removed, added) in sorted(gaps.items()):
        removed, added = _without_survivors(before, after, removed, added)
        swaps += [Swap(gap, *piece) for piece in _split(before, after, removed, added) if any(piece)]
    return _attach_leftovers(before, after, swaps)


def _without_survivors(
    before: AlikeSteps, after: AlikeSteps, removed: Places, added: Places
) -> tuple[Places, Places]:
    """Cancel kernels that stand on both sides, a stretch at a time so that the rest stay whole sites."""
    text = "".join(chr(kind + 1) for kind in before.kinds[removed].tolist())
    later = "".join(chr(kind + 1) for kind in after.kinds[added].tolist())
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


def _repeat_count(ops: Sequence[str]) -> int:
    lengths = (n for n in range(1, len(ops) + 1) if not len(ops) % n and ops[n:] == ops[:-n])
    return len(ops) // next(lengths)


def _split(
    before: AlikeSteps, after: AlikeSteps, removed: Places, added: Places
) -> Iterator[tuple[Places, Places]]:
    """Several sites may stand side by side: the same fusion over and over, or different ones."""
    if not removed or not added:
        yield removed, added
        return
    count = int(
        np.gcd(_repeat_count([before.op(p) for p in removed]), _repeat_count([after.op(p) for p in added]))
    )
    old, new = len(removed) // count, len(added) // count
    for index in range(count):
        yield from _split_by_output(
            before, after, removed[index * old : (index + 1) * old], added[index * new : (index + 1) * new]
        )


def _split_by_output(
    before: AlikeSteps, after: AlikeSteps, removed: Places, added: Places
) -> Iterator[tuple[Places, Places]]:
    """Each fused kernel ends where the old chain gives its result. One that split in two stays one site."""
    cores = [index for index, place in enumerate(added) if after.family(place) != OpFamily.LAYOUT]
    start = 0
    for number, core in enumerate(cores[:-1]):
        result, following = after.sizes(added[core], outputs_only=True), after.sizes(added[cores[number + 1]])
        last_end = len(removed) - 2 * (len(cores) - number - 1)
        ends = [
            end
            for end in range(2, last_end + 1)
            if before.sizes(removed[end - 1], outputs_only=True) & result
        ]
        ends = [end for end in ends if before.sizes(removed[end]) & following]
        # Where one size runs through both chains, the fused kernel's name may still spell its last member.
        ends = [
            end for end in ends if after.op(added[core]).lower().endswith(stem(before.op(removed[end - 1])))
        ] or ends
        end = _only_end(
            ends, sizes_differ=not result & after.sizes(added[cores[number + 1]], outputs_only=True)
        )
        if end is None:
            break
        yield removed[:end], added[start : core + 1]
        removed, start = removed[end:], core + 1
    yield removed, added[start:]


def _only_end(ends: list[int], *, sizes_differ: bool) -> int | None:
    """The first chain runs as far as its result's size does. If the next shares that size, do not guess."""
    unbroken = [end for offset, end in enumerate(ends) if end == ends[0] + offset]
    return unbroken[-1] if len(unbroken) == 1 or (unbroken and sizes_differ) else None


def _attach_leftovers(
    before: AlikeSteps, after: AlikeSteps, swaps: list[Swap]
) -> tuple[list[Swap], list[Swap]]:
    """Members launched apart from their fused kernel, and layout kernels that it brought, join its site."""
    sites = [s for s in swaps if any(after.family(place) != OpFamily.LAYOUT for place in s.added)]
    sites = sites or [swap for swap in swaps if swap.added and swap.removed]
    gaps = np.array([site.gap for site in sites])
    sizes = [set().union(*map(after.sizes, s.added), *map(before.sizes, s.removed)) for s in sites]
    identities = set(map(id, sites))
    unmatched = []
    for swap in swaps:
        if id(swap) in identities:
            continue
        own = set().union(*map(after.sizes, swap.added), *map(before.sizes, swap.removed))
        near = range(*np.searchsorted(gaps, (swap.gap - MAX_DISTANCE, swap.gap + MAX_DISTANCE + 1)))
        fitting = [
            index
            for index in near
            if own & sizes[index]
            or (not (own and sizes[index]) and abs(gaps[index] - swap.gap) <= _BLIND_DISTANCE)
        ]
        if fitting:
            # On a tie, the later site: a fused kernel runs where its last member did.
            site = sites[min(fitting, key=lambda index: (abs(gaps[index] - swap.gap), -index))]
            site.removed, site.added = sorted(site.removed + swap.removed), sorted(site.added + swap.added)
        elif swap.added and swap.removed:
            sites.append(swap)
        else:
            unmatched.append(swap)
    return [site for site in sites if site.removed], unmatched + [site for site in sites if not site.removed]


def describe_unmatched(before: AlikeSteps, after: AlikeSteps, unmatched: Sequence[Swap]) -> str:
    vanished = Counter(before.op(place) for swap in unmatched for place in swap.removed)
    appeared = Counter(after.op(place) for swap in unmatched for place in swap.added)
    return "; ".join(
        f"{verb}: " + ", ".join(f"{op} x{count}" for op, count in ops.most_common(8))
        for verb, ops in (("vanished", vanished), ("appeared", appeared))
        if ops
    )
