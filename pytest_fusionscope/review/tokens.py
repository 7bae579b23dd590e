"""When a place in a step before and a place in a step after hold the same kernel.

They must have one name and one shape, a dimension that changes from step to step aside.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.signatures import DIMENSION, VARYING
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.kinds import Kinds


class _Pattern(NamedTuple):
    name: int
    # The shape's text with its dimensions taken out, and those dimensions.
    skeleton: str
    dimensions: tuple[str, ...]

    def covers(self, other: _Pattern) -> bool:
        if self.skeleton == VARYING:
            return True
        pairs = zip(self.dimensions, other.dimensions, strict=False)
        return self.skeleton == other.skeleton and all(own in (VARYING, theirs) for own, theirs in pairs)

    @property
    def freedom(self) -> float:
        return math.inf if self.skeleton == VARYING else self.dimensions.count(VARYING)


def masked(texts: Iterable[str]) -> str:
    """One text for several that differ in their dimensions, which become `*`."""
    first, *others = texts
    dimensions = DIMENSION.findall(first)
    for other in others:
        dimensions = [
            own if own == theirs else VARYING
            for own, theirs in zip(dimensions, [*DIMENSION.findall(other), *dimensions], strict=False)
        ]
    remaining = iter(dimensions)
    return DIMENSION.sub(lambda _: next(remaining), first)


class Tokens:
    """Gives each place a number, equal where the kernel is the same."""

    def __init__(self, kinds: Kinds, groups: Sequence[AlikeSteps]) -> None:
        self._kinds = kinds
        self._numbers: dict[_Pattern, int] = {}
        self._by_kinds: dict[tuple[int, ...], int] = {}
        # For each varying pattern, the identities of the kernels that it was seen to stand for.
        self._seen: dict[int, set[int]] = defaultdict(set)
        self._own = {group: self._patterns_of(group) for group in groups}
        self._patterns = list(self._numbers)
        self._varying: dict[int, list[int]] = defaultdict(list)
        for number in sorted(self._seen, key=lambda number: -self._patterns[number].freedom):
            self._varying[self._patterns[number].name].append(number)

    def __len__(self) -> int:
        return len(self._patterns)

    def varies(self, tokens: Integers) -> np.ndarray:
        return np.isin(tokens, list(self._seen))

    def _patterns_of(self, group: AlikeSteps) -> Integers:
        kinds, places = np.unique(group.kinds[0], return_inverse=True)
        numbers = np.array([self._number((kind,)) for kind in kinds.tolist()])[places]
        for place in np.flatnonzero(group.varies).tolist():
            own = np.unique(group.kinds[:, place])
            numbers[place] = number = self._number(tuple(own.tolist()))
            self._seen[number].update(self._kinds.identity[own].tolist())
        return np.asarray(numbers)

    def _number(self, kinds: tuple[int, ...]) -> int:
        if kinds not in self._by_kinds:
            texts = list(map(self._kinds.shape_text, kinds))
            skeletons = {DIMENSION.sub("#", text) for text in texts}
            columns = zip(*map(DIMENSION.findall, texts), strict=False)
            dimensions = tuple(column[0] if len(set(column)) == 1 else VARYING for column in columns)
            name = int(self._kinds.operator[kinds[0]])
            pattern = (
                _Pattern(name, VARYING, ())
                if len(skeletons) > 1
                else _Pattern(name, skeletons.pop(), dimensions)
            )
            self._by_kinds[kinds] = self._numbers.setdefault(pattern, len(self._numbers))
        return self._by_kinds[kinds]

    def of(self, before: AlikeSteps, after: AlikeSteps) -> tuple[Integers, Integers]:
        """A fixed shape takes a varying pattern's number if it is one of its shapes, or pairs off with it."""
        own = self._own[before], self._own[after]
        counts = [Counter(numbers.tolist()) for numbers in own]
        if not self._seen:
            return own
        identity = {
            number: each
            for group, numbers in zip((before, after), own, strict=True)
            for number, each in zip(
                numbers.tolist(), self._kinds.identity[group.kinds[0]].tolist(), strict=True
            )
        }
        covered = defaultdict(list)
        # A shape that is fixed in both, and runs as often, needs no pattern.
        for number in (n for n in identity if n in self._seen or not (counts[0][n] and counts[1][n])):
            pattern = self._patterns[number]
            wider = (n for n in self._varying[pattern.name] if self._patterns[n].covers(pattern))
            covered[next(wider, number)].append(number)
        renumbered = np.arange(len(self))
        for wide, numbers in covered.items():
            pairs_off = len({sum(count[number] for number in numbers) for count in counts}) == 1
            for number in numbers:
                if pairs_off or number in self._seen or identity[number] in self._seen.get(wide, ()):
                    renumbered[number] = wide
        return renumbered[own[0]], renumbered[own[1]]
