"""A capture may begin or end in mid-step. Such a step would lower every mean."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.findings import warning
from pytest_fusionscope.capture.lost_rows import STEPS_DIFFER, with_lost_rows_filled
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.signatures import signatures
from pytest_fusionscope.capture.table import Integers

INCOMPLETE_STEPS = "incomplete-steps"
_STEPS_COMPARED = 32
# The share of a cut step that may fail to match because rows were lost as well.
_FEW_ROWS = 0.04


class _ShortEnd(NamedTuple):
    step: float
    kernels: int
    of: int
    # False where it may as well be another kind of step.
    is_cut: bool
    begins_like_another: bool = False


def with_whole_steps(capture: Capture) -> Capture:
    """Cut steps are left out as warm-up is, and lost rows are filled in."""
    ends = _short_ends(capture)
    if any(end.is_cut for end in ends):
        return with_lost_rows_filled(_without(capture, ends))
    # Holes in the other steps may have hidden a cut.
    filled = with_lost_rows_filled(capture)
    return _without(filled, _short_ends(filled) if filled.stand_ins else ends)


def other_kinds_of_step(capture: Capture) -> set[float]:
    """The ids of end steps that are short, but may be whole: a prefill, or a step without the optimiser."""
    return {end.step for end in _short_ends(capture) if not end.is_cut and end.begins_like_another}


def _short_ends(capture: Capture) -> list[_ShortEnd]:
    rows = capture.critical.rows
    step = capture.table.number("step")[rows]
    if not len(rows) or np.isnan(step[0]):
        return []
    starts = np.flatnonzero(np.diff(step)) + 1
    lengths = np.diff(starts, prepend=0, append=len(rows))
    if lengths[0] == lengths[-1] == lengths.max():
        return []
    steps = np.split(rows, starts)
    # Read backwards, a step that lacks its start lacks its end.
    found = _short_end(capture, steps[0][::-1], [each[::-1] for each in steps[1:]])
    return [end for end in (found, _short_end(capture, steps[-1], steps[-2::-1])) if end]


def _short_end(capture: Capture, own: Integers, others: list[Integers]) -> _ShortEnd | None:
    """`own` is cut if longer steps begin with just its kernels, and no other step stops where it does."""
    longer = [each for each in others if len(each) > len(own)][:_STEPS_COMPARED]
    if not longer:
        return None

    def misfits(codes: Integers, one: Integers, other: Integers) -> int:
        """Order is ignored, since streams interleave differently from step to step."""
        counts = np.bincount(codes[one])
        begun = np.bincount(codes[other[: len(own)]], minlength=len(counts))[: len(counts)]
        return int(np.maximum(counts - begun, 0).sum())

    ops, step = capture.op.codes, float(capture.table.number("step")[own[0]])
    if any(len(each) == len(own) and not misfits(ops, own, each) for each in others):
        return None
    wholes = [each for each in longer if not misfits(ops, own, each)]
    if not wholes:
        nearest = min(longer, key=lambda each: misfits(ops, own, each))
        allowed = min(_FEW_ROWS * len(own), (len(nearest) - len(own)) / 4)
        return (
            _ShortEnd(step, len(own), len(nearest), False) if misfits(ops, own, nearest) <= allowed else None
        )
    shapes, whole = signatures(capture).codes, wholes[0]
    # A decode may begin as a prefill does, at other shapes. They tell nothing if every step has its own.
    same_load = any(not misfits(shapes, own, each) for each in wholes) or any(
        misfits(shapes, whole[: len(own)], each) for each in wholes[1:]
    )
    # One longer step that ends in other kernels may be the optimiser's, under gradient accumulation.
    has_own_ending = len(wholes) == 1 and 2 * len(own) > len(whole)
    has_own_ending = has_own_ending and np.isin(shapes[whole[len(own) :]], shapes[own]).mean() < 0.5
    return _ShortEnd(step, len(own), len(whole), same_load and not has_own_ending, True)


def _without(capture: Capture, ends: list[_ShortEnd]) -> Capture:
    if any(finding.code == STEPS_DIFFER for finding in capture.findings):
        ends = [end for end in ends if end.is_cut]
    if not ends:
        return capture
    findings = list(capture.findings)
    for end in ends:
        which = f"step {end.step:.0f} has {end.kernels:,} of another step's {end.of:,} kernels"
        doubt = (
            f"{which}, and is analysed as it stands. If the profiler cut it short, the figures are too low; "
            "profile more steps to be sure"
        )
        findings.append(
            warning(INCOMPLETE_STEPS, f"{which}, so it is taken as cut short and left out")
            if end.is_cut
            else warning(STEPS_DIFFER, doubt)
        )
    step = capture.table.number("step")
    step = np.where(np.isin(step, [end.step for end in ends if end.is_cut]), np.nan, step)
    table = replace(capture.table, numbers={**capture.table.numbers, "step": step})
    return replace(capture, table=table, findings=tuple(findings))
