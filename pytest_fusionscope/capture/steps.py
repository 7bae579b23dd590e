"""A capture's steps: the one definition that analyses, reviews and guards ask.

Ids mark the steps, or else their repeating does. Steps that launch the same operators are of one kind.
A step that is only a part of another is cut short or has lost rows, and is mended or left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.lost_rows import LostRows, find_lost_rows
from pytest_fusionscope.capture.partial_steps import Fault, PartialStep, are_ragged, partial_steps
from pytest_fusionscope.capture.repeats import contents, numbered_as_they_appear, scrambled, spans_between
from pytest_fusionscope.capture.step_ids import has_step_ids, rows_by_id
from pytest_fusionscope.capture.step_repeats import find_repeats
from pytest_fusionscope.capture.table import Floats, Integers, Mask

if TYPE_CHECKING:
    from pytest_fusionscope.capture.model import Capture

ROWS_LOST, INCOMPLETE_STEPS, STEPS_DIFFER = "rows-lost", "incomplete-steps", "steps-differ"
ABOUT_LOST_ROWS = (ROWS_LOST, INCOMPLETE_STEPS, STEPS_DIFFER)
STEPS_INFERRED, STEPS_UNKNOWN = "steps-inferred", "steps-unknown"
_STEPS_NAMED = 3


@dataclass(frozen=True, eq=False)
class Steps:
    """The steps that count, in order. Warm-up, and steps that were left out, are in `rows` at most."""

    # False where the capture has no step ids.
    numbered: bool
    # Capture positions after the warm-up, step after step, with each collective once.
    rows: Integers
    # For each step: its start and end in `rows`, its id, and its kind. Kinds count from 0, as they appear.
    spans: Integers
    ids: Floats
    kinds: Integers
    # By capture position: communication that another row already states.
    repeated: Mask
    findings: tuple[Finding, ...] = ()
    # What `Capture.mended` fills in. The kinds are those of the mended steps.
    lost: LostRows | None = None
    # Without ids: the spans of what repeats, whether or not it was taken for the steps.
    repeats: Integers | None = None
    # False where neither ids nor pauses show at which kernel a step begins.
    edges_known: bool = True

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def lengths(self) -> Integers:
        return np.asarray(self.spans[:, 1] - self.spans[:, 0])

    @property
    def consecutive(self) -> Mask:
        """For each step but the last, whether the next one ran right after it."""
        return np.asarray(np.diff(self.ids) <= 1)

    @cached_property
    def numbers(self) -> Integers:
        """By capture position: the row's step, counted from 0, or -1."""
        stretches = np.diff(self.spans.ravel(), prepend=0, append=len(self.rows))
        labels = np.full(len(stretches), -1, np.int32)
        labels[1::2] = np.arange(len(self))
        numbers = np.full(len(self.repeated), -1, np.int32)
        numbers[self.rows] = np.repeat(labels, stretches)
        if self.repeated.any():  # such a row goes with the one before it
            numbers = numbers[np.maximum.accumulate(np.where(self.repeated, 0, np.arange(len(numbers))))]
        return numbers

    def by_repeats(self) -> Steps:
        """With what repeats as the steps. A second capture may show what one alone cannot."""
        return self if self.repeats is None else self.cut_at(self.repeats)

    def as_one(self) -> Steps:
        """The whole of a capture without ids."""
        return self.cut_at(np.array([[0, len(self.rows)]]))

    def cut_at(self, spans: Integers) -> Steps:
        """A capture without ids, with these like and consecutive stretches of `rows` as its steps."""
        if len(spans) > 1:
            findings = [_inferred(spans, len(self.rows))]
        else:
            findings = [] if self.repeats is None else [_unknown(self.repeats)]
        ids, kinds = np.arange(len(spans), dtype=np.float64), np.zeros(len(spans), np.int32)
        return replace(self, spans=spans, ids=ids, kinds=kinds, findings=tuple(findings))

    def in_copy(self, mended: Capture) -> Steps:
        """The same steps, in the copy that holds stand-ins for their lost rows."""
        rows, edges, ids = rows_by_id(mended.table, mended.communication, mended.repeated)
        spans = spans_between(edges)[np.isin(ids, self.ids)]
        return replace(self, rows=rows, spans=spans, repeated=mended.repeated, lost=None)


def find_steps(capture: Capture) -> Steps:
    if has_step_ids(capture.table, capture.communication):
        return _by_ids(capture)
    rows = np.flatnonzero(~capture.repeated)
    whole = Steps(
        False, rows, np.array([[0, len(rows)]]), np.zeros(1), np.zeros(1, np.int32), capture.repeated
    )
    found = find_repeats(capture, rows)
    if found is None:
        return whole
    whole = replace(whole, repeats=found.spans, edges_known=found.pause_between)
    return whole.by_repeats() if found.are_steps else whole.as_one()


def _by_ids(capture: Capture) -> Steps:
    rows, edges, ids = rows_by_id(capture.table, capture.communication, capture.repeated)
    spans, operators = spans_between(edges), capture.operators.codes
    launched = contents(operators[rows], spans)
    recorded = Steps(True, rows, spans, ids, numbered_as_they_appear(launched), capture.repeated)
    # Steps that each lost a launch of one operator are of one kind, but differ in their order.
    if (
        not recorded.kinds.any()
        and (operators[rows].reshape(len(ids), -1) == operators[rows[: edges[1]]]).all()
    ):
        return recorded

    partial = partial_steps(capture, recorded)
    may_be_mended = np.ones(len(ids), bool)
    may_be_mended[[step.number for step in partial if step.fault in (Fault.CUT, Fault.ANOTHER_KIND)]] = False
    lost = find_lost_rows(capture, ids[may_be_mended])
    findings = []
    if lost:
        mended = np.searchsorted(ids, lost.step_ids)
        np.add.at(launched, mended, scrambled(operators[lost.donors]))
        partial = [step for step in partial if step.number not in mended]
        findings.append(_rows_lost(capture, lost))

    left_out = [step for step in partial if step.fault in (Fault.CUT, Fault.HOLES)]
    kept = np.delete(np.arange(len(ids)), [step.number for step in left_out])
    steps = replace(
        recorded, spans=spans[kept], ids=ids[kept], kinds=numbered_as_they_appear(launched[kept]), lost=lost
    )
    findings += _left_out(left_out, recorded)
    if doubted := [step for step in partial if step.fault in (Fault.ANOTHER_KIND, Fault.SKIPPED)]:
        findings.append(_doubted(doubted, recorded))
    elif are_ragged(capture, steps):
        findings.append(_ragged(steps))
    return replace(steps, findings=tuple(findings))


def _repeats_text(spans: Integers) -> str:
    return f"{len(spans):,} repeats of a {spans[0, 1] - spans[0, 0]:,}-kernel sequence"


def _inferred(spans: Integers, rows: int) -> Finding:
    message = f"there are no step ids, so each of {_repeats_text(spans)} counts as a step"
    if outside := rows - int(spans[-1, 1] - spans[0, 0]):
        message += f", which leaves out {outside:,} of the {rows:,} rows"
    advice = "If they are the layers of one step, the figures are a layer's; profile with step ids to be sure"
    return warning(STEPS_INFERRED, f"{message}. {advice}")


def _unknown(repeats: Integers) -> Finding:
    message = (
        f"there are no step ids, and {_repeats_text(repeats)} may be steps or the parts of one, "
        "so the whole capture counts as one step; profile with step ids to be sure"
    )
    return warning(STEPS_UNKNOWN, message)


def _rows_lost(capture: Capture, lost: LostRows) -> Finding:
    message = (
        f"{len(lost.donors):,} kernels that the other steps run are missing from {len(set(lost.step_ids)):,} "
        "of the steps, as when the profiler's buffer drops rows. Each is counted with its median from the "
        f"other steps, {capture.duration_us[lost.donors].sum():,.0f} us in all. If the model really skips "
        "them, the figures are that much too high; profile fewer steps to be sure"
    )
    return warning(ROWS_LOST, message)


def _described(partial: Sequence[PartialStep], recorded: Steps) -> str:
    ids, lengths = recorded.ids, recorded.lengths
    named = [
        f"step {ids[step.number]:.0f} has {lengths[step.number]:,} "
        f"of another step's {lengths[step.whole]:,} kernels"
        for step in partial[:_STEPS_NAMED]
    ]
    if len(partial) > _STEPS_NAMED:
        named.append(f"{len(partial) - _STEPS_NAMED:,} more steps are short too")
    return " and ".join(named)


def _left_out(partial: Sequence[PartialStep], recorded: Steps) -> list[Finding]:
    messages = [
        f"{_described([step], recorded)}, so it is taken as cut short and left out"
        for step in partial
        if step.fault is Fault.CUT
    ]
    if damaged := [step for step in partial if step.fault is Fault.HOLES]:
        messages.append(
            f"{_described(damaged, recorded)}, as when the profiler's buffer drops rows. The rows cannot be "
            "filled in, so such a step is left out; profile fewer steps to be sure"
        )
    return [warning(INCOMPLETE_STEPS, message) for message in messages]


def _doubted(partial: Sequence[PartialStep], recorded: Steps) -> Finding:
    message = (
        f"{_described(partial, recorded)}. Such a step may be of another kind, and is taken as it stands. "
        "If the profiler cut it short or dropped rows, the figures are too low; profile more steps to be sure"
    )
    return warning(STEPS_DIFFER, message)


def _ragged(steps: Steps) -> Finding:
    message = (
        f"the steps run the same operators, in between {steps.lengths.min():,} and {steps.lengths.max():,} "
        "kernels, but no step is the usual one, so they are taken as they stand. Unless the model branches, "
        "the profiler's buffer dropped rows and the figures are too low; profile fewer steps to be sure"
    )
    return warning(STEPS_DIFFER, message)
