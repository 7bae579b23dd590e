"""Rows that the profiler dropped are no change in the code."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.steps import INCOMPLETE_STEPS, STEPS_DIFFER
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.replacements import Replacement


def doubt_of_removal(removal: Replacement, pairing: Pairing, findings: Sequence[Finding]) -> str | None:
    """Where rows could not be filled in, only its showing in step after step tells a removal from a loss."""
    if removal.after:
        return None
    steps, lacking, mostly_run = {}, {}, True
    for pair in (pair for pair in pairing.pairs if pair.before in removal.before):
        tokens = pair.old[np.concatenate(removal.before[pair.before])]
        old, new = (np.bincount(own, minlength=len(pair.varying))[tokens] for _, own in pair.sides)
        steps[pair.after] = len(pair.after)
        if (new < old).all():
            lacking[pair.after] = len(pair.after)
            mostly_run &= bool((2 * new >= old).all())
    some, every = sum(lacking.values()), sum(steps.values())
    codes = {finding.code for finding in findings}
    is_ragged = STEPS_DIFFER in codes or (INCOMPLETE_STEPS in codes and every < MIN_REPEATS)
    if 2 * some > every and not (mostly_run and (some < every or every == 1 or is_ragged)):
        return None
    where = "the after arm's only step" if every == 1 else f"only {some} of the after arm's {every} steps"
    where = "the steps of a capture that has other holes too" if some == every > 1 else where
    return (
        f"the kernels are missing from {where}, as when the profiler drops rows; profile three or more "
        "steps with a Step Id or, if they were removed, name them with replaced"
    )
