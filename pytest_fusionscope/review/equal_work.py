"""Whether two sides do the same work, with the arithmetic shown. Neither side is read to fit the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.capture.boundary import Amounts, Size, Work, work_of
from pytest_fusionscope.capture.kernels import Kernel

# Tiles are padded, and shapes that vary agree only on average.
_SAME_AMOUNT = 0.02
# A tensor under this share of a side's inputs is a weight or a scale, which a fusion may fold away.
_SMALL = 0.02
_ROUNDING = 1e-9
_WORST_FIRST = (WorkStatus.UNEQUAL, WorkStatus.UNVERIFIED, WorkStatus.EQUAL)


class WorkCheck(NamedTuple):
    status: WorkStatus
    # What is missing, if anything, and the figures of both sides.
    why: str
    sums: str = ""
    # The arms that record no shapes.
    shapeless: tuple[str, ...] = ()
    # How many inputs and results the after side has beyond those of the before side.
    surplus: float = 0.0
    # Whether some input has no match after.
    operands_gone: bool = False

    @property
    def arithmetic(self) -> str:
        return ": ".join(filter(None, (self.why, self.sums)))

    @property
    def misfit(self) -> tuple[int, float]:
        """The lower, the better the two sides explain each other."""
        return -_WORST_FIRST.index(self.status), self.surplus


_Doubt = tuple[WorkStatus, str]


def names_of(kernels: Sequence[Kernel]) -> str:
    return " ".join(kernel.op for kernel in kernels)


def works_of(before: Sequence[Kernel], after: Sequence[Kernel]) -> tuple[Work, Work]:
    return work_of(before, computes=names_of(after)), work_of(after, computes=names_of(before))


def compare_work(
    before: Work, after: Work, calls: tuple[float, float] = (1, 1), *, averaged: bool = False
) -> WorkCheck:
    """Each side is a step's total over its `calls`. `averaged` says that its shapes vary between steps."""
    shapeless = tuple(arm for arm, work in (("before", before), ("after", after)) if work.shapeless)
    if shapeless:
        return _without_shapes(before, after, calls, shapeless)
    tolerance = _SAME_AMOUNT if averaged else _ROUNDING
    inputs, surplus_inputs = _input_doubts(before, after, min(1.0, calls[1] / calls[0]), tolerance)
    results, surplus_results = _result_doubts(before, after, tolerance)
    doubts = [*_cube_doubts(before, after, takes_everything=not inputs), *results, *inputs]
    if before.resizing_collectives and after.resizing_collectives and after.cubes >= min(before.cubes, 1):
        doubts = [
            (WorkStatus.UNVERIFIED, f"{why}, which a gather or a scatter may explain") for _, why in doubts
        ]
    doubts += _collective_doubts(before, after)
    status, why = min(doubts, key=lambda doubt: _WORST_FIRST.index(doubt[0]), default=(WorkStatus.EQUAL, ""))
    sums = f"before {_sum(before, calls[0])}; after {_sum(after, calls[1])}"
    return WorkCheck(status, why, sums, (), surplus_inputs + surplus_results, bool(inputs))


def removed_work(before: Work) -> WorkCheck:
    if before.cubes:
        return WorkCheck(WorkStatus.UNEQUAL, "Cube work is gone, and no kernel does it in its place")
    return WorkCheck(WorkStatus.UNVERIFIED, "a capture cannot show that the removed kernels changed no value")


def _without_shapes(
    before: Work, after: Work, calls: tuple[float, float], arms: tuple[str, ...]
) -> WorkCheck:
    if before.cubes and not (after.cubes or after.possible_cubes):
        return WorkCheck(
            WorkStatus.UNEQUAL, "Cube work is gone: no kernel of the after side uses the Cube", shapeless=arms
        )
    for status, why in _collective_doubts(before, after):
        if status is WorkStatus.UNEQUAL:
            return WorkCheck(status, why, shapeless=arms)
    counted = f"calls a step: {calls[0]:g} before, {calls[1]:g} after"
    if calls[1] < calls[0]:
        return WorkCheck(WorkStatus.UNEQUAL, counted, shapeless=arms)
    return WorkCheck(
        WorkStatus.UNVERIFIED, f"{counted}; shapes are not recorded {' and '.join(arms)}", shapeless=arms
    )


def _sum(work: Work, calls: float) -> str:
    amount, unit = (work.macs, "MACs") if work.macs else (_elements(work.results), "output elements")
    if work.unread_cubes:
        return f"{calls:g} call{'s' * (calls != 1)} of unknown MACs"
    return f"{calls:g} call{'s' * (calls != 1)} x {amount / calls:,.0f} {unit} = {amount:,.0f}"


def _collective_doubts(before: Work, after: Work) -> list[_Doubt]:
    status = WorkStatus.UNVERIFIED if after.custom else WorkStatus.UNEQUAL
    gone = before.collectives and not after.collectives
    return (
        [(status, "a collective is gone, and no kernel is known to communicate in its place")] if gone else []
    )


def _cube_doubts(before: Work, after: Work, *, takes_everything: bool) -> Iterator[_Doubt]:
    if before.cubes and not (after.cubes or after.macs):
        # A kernel that still takes the weights may multiply on the vector unit.
        status = WorkStatus.UNVERIFIED if takes_everything else WorkStatus.UNEQUAL
        yield status, "Cube work is gone, and no Cube work stands in its place"
    elif before.unread_cubes or after.unread_cubes:
        side = "before" if before.unread_cubes else "after"
        yield WorkStatus.UNVERIFIED, f"the operands of the {side} side do not give its MACs"
    elif (before.cubes or after.cubes) and abs(before.macs - after.macs) > _SAME_AMOUNT * before.macs:
        confirmed = not (before.unconfirmed_cubes or after.unconfirmed_cubes)
        sure = before.cubes and (confirmed or (after.macs < before.macs and not takes_everything))
        yield WorkStatus.UNEQUAL if sure else WorkStatus.UNVERIFIED, "the MACs differ"
    elif after.macs < before.macs and after.cubes < before.cubes and not takes_everything:
        yield WorkStatus.UNEQUAL, "a small product is gone with its operands"


def _input_doubts(before: Work, after: Work, share: float, tolerance: float) -> tuple[list[_Doubt], float]:
    """`share` is under 1 where fewer calls may read once what each call read before."""
    doubts: list[_Doubt] = []
    small = _SMALL * _elements(before.inputs)
    missing, spare = _unmatched(before.inputs, after.inputs, tolerance)
    # Two reads that only seemed different may be one input, so what is surely gone is counted apart.
    certain = _scaled(before.certain_inputs, share)
    taken = _plus(after.inputs, {size: count for size, count in after.inner.items() if size in certain})
    for size in missing:
        deficit = _elements(certain, size.dtype) - _elements(taken, size.dtype)
        is_mask = Size("BOOL", size.elements) in spare  # an additive mask may become a boolean one
        gone = size in certain and min(deficit, size.elements * missing[size]) > small and not is_mask
        doubts.append(_lost("input", size, spare, WorkStatus.UNEQUAL if gone else WorkStatus.UNVERIFIED))
    known = {size[:2] for size in (*before.inputs, *before.inner, *before.results, *before.possible_results)}
    strange = {size: count for size, count in spare.items() if size[:2] not in known}
    if _elements(strange) > small:
        doubts.append(
            (WorkStatus.UNVERIFIED, f"the after side takes a new input, {max(strange, key=_length)}")
        )
    if before.indexed and not after.indexed:
        doubts.append((WorkStatus.UNVERIFIED, "the after side takes none of the indices"))
    return doubts, sum(spare.values())


def _result_doubts(before: Work, after: Work, tolerance: float) -> tuple[list[_Doubt], float]:
    given = _plus(after.results, after.possible_results)
    wanted = _plus(before.results, before.possible_results)
    lacking, spare = _unmatched(wanted, given, tolerance)
    missing, spare = _unmatched(before.results, given, tolerance) if lacking else ({}, spare)
    # Every kernel stores what it writes, so a chain gives its intermediates too, though maybe not these.
    unwritten, _ = _unmatched(missing, after.inner, tolerance)
    doubts = [
        _lost("result", size, spare, WorkStatus.UNEQUAL if size in unwritten else WorkStatus.UNVERIFIED)
        for size in missing
    ]
    unkept, spare = _unmatched(
        before.possible_results if lacking else {}, _plus(spare, after.inner), tolerance
    )
    doubts += [
        (WorkStatus.UNVERIFIED, f"{size} is no longer written, and may be read elsewhere") for size in unkept
    ]
    _, spare = _unmatched(wanted, after.results, tolerance)
    _, strange = _unmatched(before.inner, spare, tolerance)
    if not missing and _elements(strange) > _elements(before.results) / 2:
        doubts.append(
            (WorkStatus.UNVERIFIED, f"the after side gives a new result, {max(strange, key=_length)}")
        )
    return doubts, sum(spare.values())


def _lost(role: str, size: Size, spare: Amounts, status: WorkStatus) -> _Doubt:
    retyped = [other.dtype.lower() for other in spare if other.elements == size.elements]
    what = f"became {retyped[0]}" if retyped else "has no match after"
    return status, f"the {role} {size} {what}"


def _unmatched(wanted: Amounts, offered: Amounts, tolerance: float) -> tuple[Amounts, Amounts]:
    """What is left of each once equal sizes cancel, and then pieces that are packed or split in one dtype."""
    missing, spare = _less(wanted, offered, tolerance), _less(offered, wanted, tolerance)
    for dtype in {size.dtype for size in missing}:
        while packed := _packed(missing, spare, dtype, tolerance):
            missing, spare = (
                {size: count for size, count in each.items() if size not in packed}
                for each in (missing, spare)
            )
    return missing, spare


def _packed(missing: Amounts, spare: Amounts, dtype: str, tolerance: float) -> list[Size]:
    """The largest pieces of each side that add up to the same, so that a small operand spoils no sum."""
    one, other = (
        sorted((s for s in each if s.dtype == dtype), key=_length, reverse=True) for each in (missing, spare)
    )
    allowed, counts = (
        _SAME_AMOUNT if any(size.padded for size in (*one, *other)) else tolerance,
        missing | spare,
    )
    totals = [list(accumulate(size.elements * counts[size] for size in sizes)) for sizes in (one, other)]
    ends = [0, 0]
    if (
        tolerance > _ROUNDING
        and all(totals)
        and abs(totals[0][-1] - totals[1][-1]) <= allowed * totals[0][-1]
    ):
        return one + other
    while ends[0] < len(one) and ends[1] < len(other):
        was, now = totals[0][ends[0]], totals[1][ends[1]]
        if abs(was - now) <= allowed * was:
            return one[: ends[0] + 1] + other[: ends[1] + 1]
        ends[now < was] += 1
    return []


def _less(amounts: Amounts, other: Amounts, tolerance: float) -> Amounts:
    left = {size: count - other.get(size, 0.0) for size, count in amounts.items()}
    return {size: count for size, count in left.items() if count > tolerance * amounts[size]}


def _plus(amounts: Amounts, other: Amounts) -> Amounts:
    return {size: amounts.get(size, 0.0) + other.get(size, 0.0) for size in (*amounts, *other)}


def _scaled(amounts: Amounts, factor: float) -> Amounts:
    return {size: count * factor for size, count in amounts.items()}


def _length(size: Size) -> int:
    return size.elements


def _elements(amounts: Amounts, dtype: str | None = None) -> float:
    return sum(size.elements * count for size, count in amounts.items() if dtype in (None, size.dtype))
