"""Pair the steps of two arms like with like: a prefill with a prefill, and a length with that length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.functions import less_sizes
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.samples import LEFT_OUT, Sample
from pytest_fusionscope.review.tokens import Tokens


@dataclass(frozen=True, eq=False)
class StepPair:
    before: AlikeSteps
    after: AlikeSteps
    # A number for each place, equal where the kernel is the same.
    old: Integers
    new: Integers
    # By token: whether its shapes change from step to step.
    varying: Mask
    # False if one of the two has a nearer partner: it is an irregular step, or one that took another route.
    primary: bool

    @cached_property
    def untouched(self) -> Mask:
        """By token."""
        size = len(self.varying)
        return np.asarray(np.bincount(self.old, minlength=size) == np.bincount(self.new, minlength=size))

    @property
    def sides(self) -> tuple[tuple[AlikeSteps, Integers], tuple[AlikeSteps, Integers]]:
        return (self.before, self.old), (self.after, self.new)

    @cached_property
    def one_load(self) -> bool:
        """False for a prefill against a decode: most kernels that share a name do not share a shape."""
        old, new = (group.known.operator[group.kinds[0]] for group, _ in self.sides)
        same_name = np.isin(old, new).sum() + np.isin(new, old).sum()
        return bool(2 * (np.isin(self.old, self.new).sum() + np.isin(self.new, self.old).sum()) >= same_name)

    @cached_property
    def is_only_resized(self) -> bool:
        """The same launches in the same order, but for copies, of which a batch of one needs fewer.

        At other sizes, kernels whose shapes agree by chance cut a step into sites that do not match.
        """
        steps = (map(group.kernel, range(len(tokens))) for group, tokens in self.sides)
        old, new = (less_sizes([each for each in step if "tensormove" not in each.words]) for step in steps)
        return len(self.new) <= len(self.old) and old == new

    @cached_property
    def sizes(self) -> tuple[Integers, Integers]:
        """A figure for each step's load: the middle half of the outputs of untouched kernels that vary.

        Where there are none, the step's last varying output stands in.
        """
        figures = []
        for group, tokens in self.sides:
            places = np.flatnonzero(self.varying[tokens] & self.untouched[tokens])
            places = places if self.has_witnesses else np.flatnonzero(self.varying[tokens])[-1:]
            outputs = np.sort(group.known.output_elements[group.kinds[:, places]], axis=1)
            figures.append(outputs[:, len(places) // 4 : len(places) - len(places) // 4].sum(axis=1))
        return figures[0], figures[1]

    @cached_property
    def has_witnesses(self) -> bool:
        return bool((self.varying & self.untouched)[self.old].any())

    @cached_property
    def example_steps(self) -> tuple[int, int]:
        """A step of each arm, as near as can be in load."""
        old, new = self.sizes
        step = int(np.isin(old, new).argmax())
        return step, int(np.abs(new - old[step]).argmin())


@dataclass(frozen=True)
class Pairing:
    pairs: Sequence[StepPair]
    # For each step of each paired group: a number that it shares with the steps of its kind in both arms.
    strata: dict[AlikeSteps, Integers]
    # The groups whose loads could not be paired, so that only their means compare.
    mixed: set[AlikeSteps]
    # Of each arm: its steps, and how many of them have no like in the other.
    steps: tuple[int, int]
    left_out: tuple[int, int]
    # Every group of each arm, paired or not.
    arms: tuple[Sequence[AlikeSteps], Sequence[AlikeSteps]]

    def groups(self, side: int) -> list[AlikeSteps]:
        return list(dict.fromkeys(pair.sides[side][0] for pair in self.pairs))

    def captures(self, side: int) -> dict[int, Capture]:
        """By their numbers in the arm."""
        return {number: c for group in self.groups(side) for c, (number, _) in group.rows.items()}

    def samples(self, value: Callable[[AlikeSteps], Floats]) -> tuple[Sample, Sample]:
        """Of a figure for each step."""
        old, new = (
            Sample.joined(
                [
                    Sample(value(g), g.capture_numbers, self.strata[g], g in self.mixed)
                    for g in self.groups(side)
                ]
            )
            for side in (0, 1)
        )
        return old, new

    def unpaired(self, side: int) -> list[tuple[AlikeSteps, Mask]]:
        """The groups that hold steps with no like in the other arm, and which steps those are."""
        left = (
            (g, self.strata[g] == LEFT_OUT if g in self.strata else np.ones(len(g), bool))
            for g in self.arms[side]
        )
        return [(group, steps) for group, steps in left if steps.any()]


def pair_steps(before: Sequence[AlikeSteps], after: Sequence[AlikeSteps], kinds: Kinds) -> Pairing:
    tokens = Tokens(kinds, [*before, *after])
    varying = tokens.varies(np.arange(len(tokens)))
    likeness = _likeness(before, after) if len(before) * len(after) > 1 else np.ones((1, 1))

    def pair(old: int, new: int, primary: bool) -> StepPair:
        return StepPair(before[old], after[new], *tokens.of(before[old], after[new]), varying, primary)

    pairs = [pair(old, new, True) for old, new in _one_to_one(likeness)]
    # If no steps are alike, they are compared all the same, and the work will say whether that is fair.
    families = [[each] for each in pairs if each.one_load] or [[each] for each in pairs]
    home = {group: family for family in families for group, _ in family[0].sides}
    paired = [[index for index, group in enumerate(arm) if group in home] for arm in (before, after)]
    further = [
        pair(old, max(paired[1], key=likeness[old].item), False)
        for old, g in enumerate(before)
        if g not in home
    ]
    further += [
        pair(max(paired[0], key=likeness[:, new].item), new, False)
        for new, g in enumerate(after)
        if g not in home
    ]
    for each in further:
        if (each.one_load or not families[0][0].one_load) and (
            _sizes(each.before) & _sizes(each.after) or not kinds.with_shapes
        ):
            (home.get(each.before) or home[each.after]).append(each)

    strata: dict[AlikeSteps, Integers] = {}
    mixed: set[AlikeSteps] = set()
    numbers: dict[tuple[int, int], int] = {}
    for index, family in enumerate(families):
        sizes, matched = _matched_sizes(family)
        for group, own in sizes.items():
            labels = [numbers.setdefault((index, size), len(numbers)) for size in own.tolist()]
            strata[group] = np.where(own < 0, LEFT_OUT, labels)
        mixed |= set() if matched else set(sizes)
    old, new = (sum(map(len, arm)) for arm in (before, after))
    kept = [sum(int((strata[g] != LEFT_OUT).sum()) for g in arm if g in strata) for arm in (before, after)]
    return Pairing(
        [each for family in families for each in family],
        strata,
        mixed,
        (old, new),
        (old - kept[0], new - kept[1]),
        (before, after),
    )


def _matched_sizes(family: Sequence[StepPair]) -> tuple[dict[AlikeSteps, Integers], bool]:
    """Each step's load, or -1 if the other arm has none like it; and whether loads could be paired at all."""
    sizes: dict[int, dict[AlikeSteps, Integers]] = defaultdict(dict)
    for pair in family:
        for side, (group, _) in enumerate(pair.sides):
            sizes[side].setdefault(group, pair.sizes[side])
    old, new = (np.concatenate(list(sizes[side].values())) for side in (0, 1))
    common = np.intersect1d(old, new)
    covered = min(np.isin(old, common).mean(), np.isin(new, common).mean())
    # A size read from the changed kernels themselves may be unmatched because they do other work.
    can_spare = family[0].has_witnesses and (covered >= 0.5 or len(common) >= thresholds.ENOUGH_LOADS)
    every = sizes[0] | sizes[1]
    if covered == 1 or can_spare:
        return {group: np.where(np.isin(own, common), own, -1) for group, own in every.items()}, True
    return {group: np.zeros_like(own) for group, own in every.items()}, False


def _one_to_one(likeness: Floats) -> list[tuple[int, int]]:
    """The most alike first, and equals in the order given, which is that of how often they run."""
    pairs: dict[int, int] = {}
    taken = set()
    for flat in np.argsort(-likeness.round(12), axis=None, kind="stable").tolist():
        old, new = divmod(flat, likeness.shape[1])
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
            if len(pairs) == min(likeness.shape):
                break
    return sorted(pairs.items())


def _sizes(group: AlikeSteps) -> set[int]:
    return set().union(*map(group.known.sizes, np.unique(group.kinds).tolist()))


def _likeness(before: Sequence[AlikeSteps], after: Sequence[AlikeSteps]) -> Floats:
    """By the same kernels first, then by tensor sizes, then by operators."""
    groups, known = [*before, *after], before[0].known
    features = (
        [known.identity[group.kinds[0]] for group in groups],
        [
            np.array(sorted(set().union(*map(known.sizes, set(group.kinds[0].tolist())))), np.int64)
            for group in groups
        ],
        [known.operator[group.kinds[0]] for group in groups],
    )
    likeness = np.zeros((len(before), len(after)))
    for feature in reversed(features):
        seen = np.unique(np.concatenate(feature))
        counts = np.array([np.bincount(np.searchsorted(seen, own), minlength=len(seen)) for own in feature])
        unit = counts / np.maximum(np.linalg.norm(counts, axis=1, keepdims=True), 1)
        likeness = unit[: len(before)] @ unit[len(before) :].T + likeness / 4
    return np.asarray(likeness)
