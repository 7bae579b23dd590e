"""Step ids that are blank or skipped, in a capture that records steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.table import KernelTable

STEPS_MISSING = "steps-missing"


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
    """torch_npu ends a step at its last kernel with a launch event, and a graph's replay has none.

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
