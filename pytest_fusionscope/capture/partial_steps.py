"""Steps that launch only a part of what another step does, and the likeliest reason for each."""

from __future__ import annotations

from collections import Counter
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pytest_fusionscope.capture.lost_rows import BRANCH_SHARE, FEW_ROWS, MOST_LOST_A_STEP
from pytest_fusionscope.capture.table import Integers

if TYPE_CHECKING:
    from pytest_fusionscope.capture.model import Capture
    from pytest_fusionscope.capture.steps import Steps

# A step is set against so many others at most, so that the time grows with the steps and not their square.
_STEPS_COMPARED, _KINDS_COMPARED = 32, 4


class Fault(Enum):
    # The profiler began or stopped within it.
    CUT = auto()
    # It lacks a few rows.
    HOLES = auto()
    # It lacks a few rows, but went straight on where they would have run.
    SKIPPED = auto()
    # It has shapes of its own, as a prefill has, or lacks only an ending, such as the optimiser's.
    ANOTHER_KIND = auto()


class PartialStep(NamedTuple):
    number: int
    # The step that it is a part of.
    whole: int
    fault: Fault


def partial_steps(capture: Capture, steps: Steps) -> list[PartialStep]:
    """A step whose kind recurs is whole, however short it is."""
    times = np.bincount(steps.kinds)
    usual = [kind for kind in np.argsort(-times, kind="stable")[:_KINDS_COMPARED] if times[kind] > 1]
    wholes = [np.flatnonzero(steps.kinds == kind)[:_KINDS_COMPARED].tolist() for kind in usual]
    found = []
    for number in np.flatnonzero(times[steps.kinds] == 1).tolist():
        partial = _cut_short(capture, steps, number) if number in (0, len(steps) - 1) else None
        for alike in wholes:
            partial = partial or _with_holes(capture, steps, number, alike)
        if partial:
            found.append(partial)
    return found


def are_ragged(capture: Capture, steps: Steps) -> bool:
    """Whether the steps run the same operators, but no kind of step is the usual one."""
    times = np.bincount(steps.kinds)
    # Kinds that take turns, as under gradient accumulation, each come again.
    if 2 * times.max() > len(steps) or times.min() > 1:
        return False
    operators = capture.operators.codes[steps.rows]
    steps_with = np.zeros(len(capture.operators.values), int)
    for start, end in steps.spans.tolist():
        steps_with[operators[start:end]] += 1
    return bool((2 * steps_with[operators] > len(steps)).mean() >= 1 - FEW_ROWS)


def _rows(steps: Steps, number: int) -> Integers:
    start, end = steps.spans[number]
    return steps.rows[start:end]


def _beyond(tokens: Integers, others: Integers) -> int:
    """How many of `tokens` have no like among `others`, whatever their order."""
    return (Counter(tokens.tolist()) - Counter(others.tolist())).total()


def _begins_with(whole: Integers, short: Integers) -> bool:
    """In one order but for a few rows that either step lost, or in any order, as streams interleave."""
    begun = whole[: len(short)]
    # A step that lost a MatMul has the counts of one cut before its last MatMul, so a few must be in order.
    if len(short) < (1 - MOST_LOST_A_STEP) * len(whole) and not _beyond(short, begun):
        return True
    pairs = [(tokens[:-1].astype(np.int64) << 32) + tokens[1:] for tokens in (short, begun)]
    holes = min(np.ceil(FEW_ROWS * len(short)), (len(whole) - len(short)) / 4)
    return len(short) > 1 and _beyond(*pairs) <= 2 * holes and bool(np.isin(short, whole).all())


def _cut_short(capture: Capture, steps: Steps, number: int) -> PartialStep | None:
    """The last step may be just the beginning of longer ones, and the first just their end."""
    operators, lengths = capture.operators.codes, steps.lengths
    # Read backwards, a step that lacks its start lacks its end.
    direction = 1 if number else -1
    short = _rows(steps, number)
    wholes = {}
    for other in np.flatnonzero(lengths > len(short))[::-direction][:_STEPS_COMPARED].tolist():
        rows = _rows(steps, other)[::direction]
        if _begins_with(operators[rows], operators[short[::direction]]):
            wholes[other] = rows
    if not wholes:
        return None
    nearest, whole = next(iter(wholes.items()))
    # One longer step that ends in other kernels may be the optimiser's, under gradient accumulation.
    lacks_an_ending = len(wholes) == 1 and 2 * len(short) > len(whole)
    if lacks_an_ending:
        shapes = capture.signatures.codes
        lacks_an_ending = bool(np.isin(shapes[whole[len(short) :]], shapes[short]).mean() < 0.5)
    if lacks_an_ending or _has_its_own_shapes(
        capture, short, [rows[: len(short)] for rows in wholes.values()]
    ):
        return PartialStep(number, nearest, Fault.ANOTHER_KIND)
    return PartialStep(number, nearest, Fault.CUT)


def _with_holes(capture: Capture, steps: Steps, number: int, alike: list[int]) -> PartialStep | None:
    """`alike` holds some steps of one kind."""
    operators, short, whole = capture.operators.codes, _rows(steps, number), _rows(steps, alike[0])
    if not 0 < len(whole) - len(short) <= max(1, MOST_LOST_A_STEP * len(whole)):
        return None
    if _beyond(operators[short], operators[whole]):
        return None
    # Several kernels are seldom lost at the very end, and nothing else with them.
    ending = operators[whole[len(short) :]]
    lacks_an_ending = (
        len(ending) > 1
        and not _beyond(operators[short], operators[whole[: len(short)]])
        and not np.isin(ending, operators[short]).all()
    )
    if lacks_an_ending or _has_its_own_shapes(capture, short, [_rows(steps, other) for other in alike]):
        return PartialStep(number, alike[0], Fault.ANOTHER_KIND)
    return PartialStep(number, alike[0], Fault.HOLES if _left_a_gap(capture, short, whole) else Fault.SKIPPED)


def _has_its_own_shapes(capture: Capture, short: Integers, wholes: list[Integers]) -> bool:
    """Shapes tell nothing if every step has its own."""
    shapes = capture.signatures.codes

    def differ(rows: Integers, others: Integers) -> bool:
        return 2 * _beyond(shapes[rows], shapes[others]) > len(rows)

    return all(differ(short, whole) for whole in wholes) and not any(
        differ(wholes[0], whole) for whole in wholes[1:]
    )


def _left_a_gap(capture: Capture, short: Integers, whole: Integers) -> bool:
    """Whether the short step stood idle for about as long as its missing kernels take."""
    # Shapes tell a short launch from a long one of the same operator, unless they change from step to step.
    tokens = capture.signatures.codes
    if _beyond(tokens[short], tokens[whole]):
        tokens = capture.operators.codes
    calls = np.bincount(tokens[whole])
    lacking = (calls - np.bincount(tokens[short], minlength=len(calls))) / np.maximum(calls, 1)
    compute_us = np.where(capture.on_critical_stream[whole], capture.duration_us[whole], 0)
    missing_us = np.bincount(tokens[whole], compute_us) @ lacking
    idle_us, usual_us = (capture.idle_before_ns[rows[1:]].sum() / 1000 for rows in (short, whole))
    return bool(missing_us - max(idle_us - usual_us, 0) <= BRANCH_SHARE * compute_us.sum())
