"""A swap is one site of a change. Where it begins and ends is settled by the work of its two sides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import stem
from pytest_fusionscope.review.equal_work import WorkCheck, compare_work, works_of
from pytest_fusionscope.review.pairing import StepPair

Places = list[int]
# Past this many ways to cut a swap in two, it stays whole.
_MAX_CUTS = 512


@dataclass
class Swap:
    """Places in the step before, and in the step after. `gap` counts the untouched kernels ahead of it."""

    gap: int
    removed: Places
    added: Places


def repeat_count(numbers: Sequence[object]) -> int:
    lengths = (n for n in range(1, len(numbers) + 1) if not len(numbers) % n and numbers[n:] == numbers[:-n])
    return len(numbers) // next(lengths)


class Scales:
    """Weighs the work of places in one pair of steps."""

    def __init__(self, pair: StepPair) -> None:
        self.pair = pair
        self._checks: dict[object, WorkCheck] = {}
        self._cuts: dict[object, tuple[int, int] | None] = {}

    def kernels(self, side: int, places: Places) -> list[Kernel]:
        group, step = self.pair.sides[side][0], self.pair.example_steps[side]
        return [group.kernel(place, step) for place in places]

    def sizes(self, swap: Swap) -> set[int]:
        (before, _), (after, _) = self.pair.sides
        old, new = self.pair.example_steps
        return set().union(
            *(before.sizes(p, old) for p in swap.removed), *(after.sizes(p, new) for p in swap.added)
        )

    def _key(self, removed: Places, added: Places) -> object:
        old, new = self.pair.example_steps
        return self.pair.before.kinds[old, removed].tobytes(), self.pair.after.kinds[new, added].tobytes()

    def check(self, removed: Places, added: Places) -> WorkCheck:
        key = self._key(removed, added)
        if key not in self._checks:
            self._checks[key] = compare_work(*works_of(self.kernels(0, removed), self.kernels(1, added)))
        return self._checks[key]

    def split(self, removed: Places, added: Places) -> Iterator[tuple[Places, Places]]:
        """Different fusions may stand side by side. Each must close on its own, or they stay one."""
        while True:
            key = self._key(removed, added)
            if key not in self._cuts:
                self._cuts[key] = self._first_cut(removed, added)
            cut = self._cuts[key]
            if cut is None or not (
                self.pair.before.critical[removed].all() and self.pair.after.critical[added].all()
            ):
                yield removed, added
                return
            yield removed[: cut[0]], added[: cut[1]]
            removed, added = removed[cut[0] :], added[cut[1] :]

    def _first_cut(self, removed: Places, added: Places) -> tuple[int, int] | None:
        if len(removed) * len(added) > _MAX_CUTS:
            return None
        cuts = [
            cut
            for cut in product(range(1, len(removed)), range(1, len(added)))
            if self._closes(removed, added, *cut)
        ]
        shorter = int(len(added) < len(removed))
        cuts = [cut for cut in cuts if cut[shorter] == min(each[shorter] for each in cuts)]
        if len(cuts) > 1:
            # Where one size runs through both chains, the fused kernel's name may spell its last member.
            last = [(self.kernels(0, removed)[i - 1].op, self.kernels(1, added)[j - 1].op) for i, j in cuts]
            spelt = [ops[shorter].lower().endswith(stem(ops[1 - shorter])) for ops in last]
            cuts = [cut for cut, named in zip(cuts, spelt, strict=True) if named]
        return cuts[0] if len(cuts) == 1 else None

    def _closes(self, removed: Places, added: Places, old: int, new: int) -> bool:
        """Both pieces are fusions, or both are the undoing of one, and each does its own work."""
        pieces = (removed[:old], added[:new]), (removed[old:], added[new:])
        counts = [[self._computing(side, places) for side, places in enumerate(piece)] for piece in pieces]
        if not (all(was > now > 0 for was, now in counts) or all(0 < was < now for was, now in counts)):
            return False
        checks = [self.check(*piece) for piece in pieces]
        statuses = {check.status for check in checks}
        closed = WorkStatus.EQUAL in statuses and WorkStatus.UNEQUAL not in statuses
        return closed and sum(check.surplus for check in checks) <= self.check(removed, added).surplus + 1

    def _computing(self, side: int, places: Places) -> int:
        group = self.pair.sides[side][0]
        return sum(group.family(place) is not OpFamily.LAYOUT for place in places)
