"""Captures that run different kernels are different stages of a job. Each is compared with itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.review.steps import Runs, SteppedCapture


def paired_stages(before: Runs, after: Runs) -> list[tuple[Runs, Runs]]:
    ranks = [[run.capture.rank for run in arm] for arm in (before, after)]
    if None not in (*ranks[0], *ranks[1]) and max(len(set(each)) for each in ranks) > 1:
        old, new = ([part for group in _alike(arm) for part in _by_shapes(group)] for arm in (before, after))
        return _by_rank(old, new, dict(zip(before + after, ranks[0] + ranks[1], strict=True)))
    old, new = _alike(before), _alike(after)
    if len(old) != len(new):
        raise _not_repeats(*(group[0] for group in max(old, new, key=len)[:2]))
    pairs = []
    while old:
        one, other = max(
            ((a, b) for a in old for b in new), key=lambda pair: _likeness(pair[0][0], pair[1][0])
        )
        pairs.append((one, other))
        old.remove(one)
        new.remove(other)
    return sorted(pairs, key=lambda pair: before.index(pair[0][0]))


def _by_rank(
    old: list[Runs], new: list[Runs], rank: dict[SteppedCapture, int | None]
) -> list[tuple[Runs, Runs]]:
    homes: list[dict[int | None, Runs]] = [{}, {}]
    for home, groups in zip(homes, (old, new), strict=True):
        for run, group in {run: each for each in groups for run in each}.items():
            if home.setdefault(rank[run], group) is not group:
                raise _not_repeats(home[rank[run]][0], run)
    for arm, home, other in (("after", homes[1], homes[0]), ("before", homes[0], homes[1])):
        if absent := [run for each in other if each not in home for run in other[each] if rank[run] == each]:
            raise FusionscopeError(
                f"rank {rank[absent[0]]} ({absent[0].capture.id}) is missing from the {arm} arm; "
                "give both arms the same ranks"
            )
    stages = defaultdict(list)
    for each, group in homes[0].items():
        stages[id(group), id(homes[1][each])].append(each)

    def runs(home: dict[int | None, Runs], ranks: Sequence[int | None]) -> Runs:
        return [run for run in home[ranks[0]] if rank[run] in ranks]

    return [(runs(homes[0], ranks), runs(homes[1], ranks)) for ranks in stages.values()]


def _alike(runs: Runs) -> list[Runs]:
    """Captures are repeats if they launch the same operators, or have a whole step in common."""
    groups: list[tuple[set[object], Runs]] = []
    for run in runs:
        marks: set[object] = {*run.contents(run.names)}
        # Its steps differ or are a guess, so no two captures need have one in common.
        if len(marks) > 1 or not run.steps.numbered:
            marks.add(np.unique(run.names).tobytes())
        known = next((group for group in groups if not group[0].isdisjoint(marks)), None)
        if known is None:
            groups.append((marks, [run]))
        else:
            known[0].update(marks)
            known[1].append(run)
    return [members for _, members in groups]


def _by_shapes(runs: Runs) -> list[Runs]:
    """Ranks whose shapes never change, but differ from one another's, do different work."""
    shapes: dict[int | None, set[int]] = defaultdict(set)
    for run in runs:
        shapes[run.capture.rank].update(run.contents(run.kinds))
    if any(len(each) > 1 for each in shapes.values()) or any(len(run.steps) < 2 for run in runs):
        return [runs]
    groups: dict[int, Runs] = defaultdict(list)
    for run in runs:
        groups[min(shapes[run.capture.rank])].append(run)
    return list(groups.values())


def _likeness(one: SteppedCapture, other: SteppedCapture) -> float:
    counts = one.step_counts(), other.step_counts()
    return (counts[0] & counts[1]).total() / (counts[0] | counts[1]).total()


def _not_repeats(one: SteppedCapture, other: SteppedCapture) -> FusionscopeError:
    return FusionscopeError(
        f"{one.capture.id} and {other.capture.id} launch different kernels, "
        "so they are not repeats of one arm. "
        "If they are stages of a pipeline, give both arms every stage; "
        "otherwise name only captures of one variant"
    )
