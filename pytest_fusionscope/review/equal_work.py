"""Whether two sides do the same work, with the arithmetic shown. Neither side is read to fit the other."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import accumulate, product
from typing import NamedTuple

from pytest_fusionscope.base.tensors import holds_values_of
from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.dataflow.boundary import Amounts, Size
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.work import Work

_ROUNDING = 1e-9
UNEQUAL, UNVERIFIED, EQUAL = _WORST_FIRST = WorkStatus.UNEQUAL, WorkStatus.UNVERIFIED, WorkStatus.EQUAL
_Doubt = tuple[WorkStatus, str]


class WorkCheck(NamedTuple):
    status: WorkStatus
    # What is missing, if anything, and the figures of both sides.
    why: str
    sums: str = ""
    # The arms that do not record all their shapes.
    shapeless: tuple[str, ...] = ()
    # The elements at the boundary that only one side has.
    unmatched: float = 0.0
    # The before side's inputs that have no match after.
    unread: tuple[Size, ...] = ()

    @property
    def arithmetic(self) -> str:
        return ": ".join(filter(None, (self.why, self.sums)))

    @property
    def misfit(self) -> tuple[int, float]:
        """The lower, the better the two sides explain each other."""
        return -_WORST_FIRST.index(self.status), self.unmatched


def compare_work(
    before: Work,
    after: Work,
    calls: tuple[float, float] = (1, 1),
    *,
    averaged: bool = False,
    no_longer_saved: Collection[int] = (),
) -> WorkCheck:
    """Each side is a step's total over its `calls`. `averaged` says that its shapes vary between steps.

    A backward pass need not read what a changed forward pass no longer stores. Those are given by size.
    """
    if (
        before.applied
        and before.applied == after.applied
        and not (before.not_elementwise or after.not_elementwise)
    ):
        return WorkCheck(EQUAL, "", "the same element-wise operators run on as many elements")
    tolerance = thresholds.SAME_AMOUNT if averaged else _ROUNDING
    inputs, results = _Match({}, {}), _Match({}, {})
    old, new = before.tensors, after.tensors
    doubts: list[_Doubt] = []
    if not after.without_outputs:
        results = _matched(
            _plus(old.results, old.possible_results), _plus(new.results, new.possible_results), tolerance
        )
        doubts += _result_doubts(before, after, results, tolerance, no_longer_saved)
    if not after.without_inputs:
        wanted = _plus(old.inputs, old.possible_inputs)
        inputs = _matched(wanted, _plus(new.inputs, new.possible_inputs, new.indices), tolerance)
        doubts += _input_doubts(before, after, inputs, min(1.0, calls[1] / calls[0]), no_longer_saved)
    doubts = [*_product_doubts(before, after, inputs.missing), *doubts]
    if before.resizing_collectives and after.resizing_collectives and after.cubes >= min(before.cubes, 1):
        doubts = [(UNVERIFIED, f"{why}, which a gather or a scatter may explain") for _, why in doubts]
    if before.collectives and not after.collectives:
        why = "a collective is gone, and no kernel is known to communicate in its place"
        doubts.append((UNVERIFIED if after.custom else UNEQUAL, why))
    if (before.causal and after.never_causal) or (after.causal and before.never_causal):
        doubts.append((UNEQUAL, "only one side's attention is causal"))
    sides = {"before": before, "after": after}
    shapeless = tuple(arm for arm, work in sides.items() if work.without_inputs or work.without_outputs)
    sums = f"before {_sum(before, after, calls[0])}; after {_sum(after, before, calls[1])}"
    if shapeless:
        sums = f"calls a step: {calls[0]:g} before, {calls[1]:g} after"
        doubts.insert(0, (UNVERIFIED, f"shapes are not recorded {' and '.join(shapeless)}"))
        if calls[1] < calls[0]:
            doubts.append((UNEQUAL, "there are fewer calls"))
    status, why = min(doubts, key=lambda doubt: _WORST_FIRST.index(doubt[0]), default=(EQUAL, ""))
    unmatched = sum(abs(_elements(each.missing) - _elements(each.spare)) for each in (inputs, results))
    return WorkCheck(status, why, sums, shapeless, unmatched, tuple(inputs.missing))


class _Match(NamedTuple):
    """What is left of each side."""

    missing: Amounts
    spare: Amounts


def _sum(work: Work, other: Work, calls: float) -> str:
    counted = f"{calls:g} call{'s' * (calls != 1)}"
    if work.unread_cubes:
        return f"{counted} of unknown MACs"
    # A result that may not be needed counts as far as the other side gives it too.
    given = _elements(work.tensors.results)
    most = given + _elements(work.tensors.possible_results)
    elements = min(given, most, key=lambda own: abs(own - _elements(other.tensors.results)))
    amount, unit = (work.macs, "MACs") if work.macs else (elements, "output elements")
    return f"{counted} x {amount / calls:,.0f} {unit} = {amount:,.0f}"


def _product_doubts(before: Work, after: Work, unread: Amounts) -> Iterator[_Doubt]:
    if before.cubes and not (after.cubes or after.macs):
        # A kernel that still takes the weights may multiply on the vector unit.
        may_multiply = after.possible_cubes if after.without_inputs else not unread
        yield (
            UNVERIFIED if may_multiply else UNEQUAL,
            "a matrix product is gone, and none stands in its place",
        )
    elif before.unread_cubes or after.unread_cubes:
        side = "before" if before.unread_cubes else "after"
        yield UNVERIFIED, f"the operands of the {side} side do not give its MACs"
        # Written-out attention of one head would count among the dense products.
        had_attention = before.attention or before.macs > before.dense_macs
        is_attention_alone = had_attention and all(
            each.unread_cubes <= each.attention for each in (before, after)
        )
        if is_attention_alone and 0 < after.dense_macs < (1 - thresholds.SAME_AMOUNT) * before.dense_macs:
            yield UNEQUAL, "the MACs outside attention differ"
    elif (before.cubes or after.cubes) and abs(
        before.macs - after.macs
    ) > thresholds.SAME_AMOUNT * before.macs:
        # A kernel of one's own may list anything beside its product, so only its operands can convict it.
        confirmed = not (before.unconfirmed_cubes or after.unconfirmed_cubes or after.custom)
        lacks_a_weight = after.macs < before.macs and any(size.elements in before.weights for size in unread)
        yield UNEQUAL if before.cubes and (confirmed or lacks_a_weight) else UNVERIFIED, "the MACs differ"


def _input_doubts(
    before: Work, after: Work, match: _Match, share: float, no_longer_saved: Collection[int]
) -> Iterator[_Doubt]:
    """`share` is under 1 where fewer calls may read once what each call read before."""
    old, new = before.tensors, after.tensors
    # What may have been read twice, and what the after side makes on its way, is not surely gone.
    gone = {
        size: count
        - old.possible_inputs.get(size, 0)
        - (1 - share) * old.inputs.get(size, 0)
        - new.inner.get(size, 0)
        for size, count in match.missing.items()
        if size.elements not in no_longer_saved
    }
    gone = {size: count for size, count in gone.items() if count > _ROUNDING}
    # A mask may turn from additive to boolean, or back.
    was_boolean = {size.elements for size in before.masks if size.dtype == "BOOL"}
    masks = any(size.dtype in ("BOOL", "UINT8") or size.elements in was_boolean for size in match.spare)
    # The forward pass is where a mask is judged.
    masks = masks or bool(after.attention and any(map(is_backward, after.ops)))
    excused = before.masks if masks else before.square_masks if after.causal else set()
    gone = {size: count for size, count in gone.items() if size not in excused}
    for size in match.missing:
        # A new operand that is large enough may hold it, padded or packed with something else.
        holders = (each for each in match.spare if not each.dtype or holds_values_of(each.dtype, size.dtype))
        room = _elements({other: match.spare[other] for other in holders})
        is_lost = size in gone and room < _elements({s: n for s, n in gone.items() if s.dtype == size.dtype})
        if size in excused and not masks:
            yield UNVERIFIED, f"the mask {size} is gone, which is right only if it was the causal mask"
        else:
            yield _lost("input", size, match.spare, UNEQUAL if is_lost else UNVERIFIED)
    known = {
        size.elements for each in (old.inputs, old.inner, old.results, old.possible_results) for size in each
    }
    strange = {s: n for s, n in match.spare.items() if s.elements not in known and s not in new.indices}
    if _elements(strange) > thresholds.SAME_AMOUNT * _elements(_plus(old.inputs, old.possible_inputs)):
        yield UNVERIFIED, f"the after side takes a new input, {max(strange, key=_length)}"
    if old.indices and not (new.indices or any("INT" in size.dtype for size in match.spare)):
        yield UNEQUAL if before.ops == after.ops else UNVERIFIED, "the after side takes none of the indices"


def _result_doubts(
    before: Work, after: Work, match: _Match, tolerance: float, no_longer_saved: Collection[int]
) -> Iterator[_Doubt]:
    old, new = before.tensors, after.tensors
    missing, spare = match
    if missing:
        missing, spare = _matched(old.results, _plus(new.results, new.possible_results), tolerance)
    # Every kernel stores what it writes, so a chain gives its intermediates too, though maybe not these.
    unwritten = _matched(missing, new.inner, tolerance).missing
    for size in missing:
        # The backward pass of a written-out function branches, so its guessed links leave false ends.
        is_false_end = size.elements in no_longer_saved and size in new.results and not before.cubes
        # A packed product's result may hold it, where shapes do not show which kernel reads its parts.
        holders = {other: n for other, n in spare.items() if not other.elements % (size.elements or 1)}
        may_be_packed = before.cubes > after.cubes > 0 and _elements(holders) >= _elements(unwritten)
        is_lost = size in unwritten and not (is_false_end or may_be_packed)
        yield _lost("result", size, spare, UNEQUAL if is_lost else UNVERIFIED)
    for size in _matched(
        old.possible_results if match.missing else {}, _plus(spare, new.inner), tolerance
    ).missing:
        yield UNVERIFIED, f"{size} is no longer written, and may be read elsewhere"
    strange = _matched(old.inner, {s: n for s, n in match.spare.items() if s in new.results}, tolerance).spare
    if not missing and _elements(strange) > _elements(old.results) / 2:
        yield UNVERIFIED, f"the after side gives a new result, {max(strange, key=_length)}"


def _lost(role: str, size: Size, spare: Amounts, status: WorkStatus) -> _Doubt:
    retyped = [other.dtype.lower() for other in spare if other.dtype and other.elements == size.elements]
    what = f"became {retyped[0]}" if retyped else "has no match after"
    return status, f"the {role} {size} {what}"


def _matched(wanted: Amounts, offered: Amounts, tolerance: float) -> _Match:
    """Equal sizes cancel first, and then pieces that are packed or split. A wider dtype serves too."""
    missing, spare = dict(wanted), dict(offered)
    pairs = [(size, size) for size in wanted if size in offered]
    pairs += [
        (size, other)
        for size in wanted
        for other in offered
        if other != size and other.elements == size.elements and holds_values_of(other.dtype, size.dtype)
    ]
    for size, other in pairs:
        count = min(missing[size], spare[other])
        missing[size] -= count
        spare[other] -= count
    missing = {size: count for size, count in missing.items() if count > tolerance * wanted[size]}
    spare = {size: count for size, count in spare.items() if count > tolerance * offered[size]}
    for dtype in dict.fromkeys(size.dtype for size in missing):
        while packed := _packed(missing, spare, dtype, tolerance):
            missing = {size: count for size, count in missing.items() if size not in packed[0]}
            spare = {size: count for size, count in spare.items() if size not in packed[1]}
    return _Match(missing, spare)


def _packed(
    missing: Amounts, spare: Amounts, dtype: str, tolerance: float
) -> tuple[list[Size], list[Size]] | None:
    """The largest pieces of each side that add up to the same, so that a small operand spoils no sum."""
    one = sorted((size for size in missing if size.dtype == dtype), key=_length, reverse=True)
    other = sorted((size for size in spare if holds_values_of(size.dtype, dtype)), key=_length, reverse=True)
    allowed = thresholds.SAME_AMOUNT if any(size.padded for size in (*one, *other)) else tolerance
    old = list(accumulate(size.elements * missing[size] for size in one))
    new = list(accumulate(size.elements * spare[size] for size in other))
    if tolerance > _ROUNDING and old and new and abs(old[-1] - new[-1]) <= allowed * old[-1]:
        return one, other
    ends = [0, 0]
    while ends[0] < len(old) and ends[1] < len(new):
        was, now = old[ends[0]], new[ends[1]]
        if abs(was - now) <= allowed * was:
            return one[: ends[0] + 1], other[: ends[1] + 1]
        ends[now < was] += 1
    # Larger pieces that have no match spoil every such sum, but not that of like pieces.
    for size, pack in product(one, other):
        if size.elements * missing[size] == pack.elements * spare[pack]:
            return [size], [pack]
    return None


def _plus(*each: Amounts) -> Amounts:
    return {size: sum(amounts.get(size, 0.0) for amounts in each) for own in each for size in own}


def _length(size: Size) -> int:
    return size.elements


def _elements(amounts: Amounts) -> float:
    return sum(size.elements * count for size, count in amounts.items())
