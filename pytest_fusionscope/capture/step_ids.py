"""The steps that a capture's ids mark, and ids that are blank or skipped."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.table import Floats, Integers, KernelTable, Mask

STEPS_MISSING = "steps-missing"


def has_step_ids(table: KernelTable, communication: Mask) -> bool:
    return bool((~np.isnan(table.number("step")) & ~communication).any())


def after_warm_up(table: KernelTable, communication: Mask) -> Mask:
    """Where steps are recorded, the rows outside every step are from warm-up."""
    if has_step_ids(table, communication):
        return np.asarray(~np.isnan(table.number("step")))
    return np.ones(len(table), bool)


def rows_by_id(table: KernelTable, communication: Mask, repeated: Mask) -> tuple[Integers, Integers, Floats]:
    """The rows that have an id, step after step; the edges of the steps among them; and each step's id.

    An id under which nothing computes is no step, and its collectives go with the next one.
    """
    step = table.number("step")
    rows = np.flatnonzero(~np.isnan(step) & ~repeated).astype(np.int32)
    step = step[rows]
    if (step[1:] < step[:-1]).any():
        order = np.argsort(step, kind="stable")
        rows, step = rows[order], step[order]
    starts = np.flatnonzero(np.append(True, step[1:] != step[:-1]))
    computes = np.logical_or.reduceat(~communication[rows], starts)
    ends = np.append(starts[1:], len(rows))[computes]
    return rows, np.concatenate(([0], ends[:-1], [len(rows)])), step[starts[computes]]


def skipped_steps(table: KernelTable) -> list[Finding]:
    step = table.number("step")
    ids = np.unique(step[np.append(True, step[1:] != step[:-1]) & ~np.isnan(step)])
    gaps = np.flatnonzero(np.diff(ids) > 1)
    if not len(gaps):
        return []
    message = (
        f"the step ids jump from {ids[gaps[0]]:.0f} to {ids[gaps[0] + 1]:.0f}, and no period or idle time is "
        "taken across such a gap; profile consecutive steps to see the pause between them"
    )
    return [warning(STEPS_MISSING, message)]


def with_steps_filled(table: KernelTable) -> tuple[KernelTable, list[Finding]]:
    """With an id for each row after the warm-up, and no id for two steps."""
    table, filled = _without_blanks(table)
    table, restarted = _without_restarts(table)
    return table, filled + restarted


def _without_restarts(table: KernelTable) -> tuple[KernelTable, list[Finding]]:
    """Where streams interleave at a step's edge, an id comes back too, but only for a few rows."""
    step = table.number("step")
    starts = np.flatnonzero(np.append(True, step[1:] != step[:-1]) & ~np.isnan(step))
    ids, lengths = step[starts], np.diff(starts, append=len(step))
    drops = np.flatnonzero(np.diff(ids) < 0) + 1
    if not len(drops) or (ids[drops] != ids[0]).any() or (2 * lengths[drops] <= lengths[0]).any():
        return table, []
    # One id is skipped between two rounds, so that no period is taken across them.
    rounds = np.searchsorted(starts[drops], np.arange(len(step)), "right")
    renumbered = step + rounds * (ids.max() - ids[0] + 2)
    message = (
        f"the step ids begin again at {ids[0]:.0f}, as when exports are joined, "
        "so later steps are numbered on"
    )
    return replace(table, numbers={**table.numbers, "step": renumbered}), [
        warning("step-ids-restart", message)
    ]


def _without_blanks(table: KernelTable) -> tuple[KernelTable, list[Finding]]:
    """A profiler ends a step at its last kernel with a launch event, and a graph's replay has none.

    So a blank row belongs to the step that began before it. Those before the first step are warm-up.
    """
    step = table.number("step")
    known = ~np.isnan(step)
    blanks = int((~known[known.argmax() :]).sum()) if known.any() else 0
    if not blanks:
        return table, []
    filled = step[np.maximum.accumulate(np.where(known, np.arange(len(step)), 0))]
    message = (
        f"{blanks:,} of {len(step):,} rows have no step id though a step had begun, as after a graph replay, "
        "so each counts in the step before it; synchronise the device before `prof.step()` to be sure"
    )
    return replace(table, numbers={**table.numbers, "step": filled}), [warning("blank-step-ids", message)]
