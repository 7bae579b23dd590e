"""The operators that are in no family, and how much of the time they take."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.analysis.results import UnknownOperator
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.model import Capture


def unknown_operators(capture: Capture) -> tuple[UnknownOperator, ...]:
    """The longest first."""
    unknown = capture.in_families(OpFamily.UNKNOWN)
    if not unknown.any():
        return ()
    unknown &= capture.warm
    total_us = capture.duration_us[capture.warm & ~capture.communication].sum()
    times_us = np.bincount(capture.op.codes[unknown], capture.duration_us[unknown])
    codes = sorted(np.unique(capture.op.codes[unknown]).tolist(), key=lambda code: -times_us[code])
    return tuple(
        UnknownOperator(
            op=capture.op.values[code], time_pct=float(100 * times_us[code] / total_us) if total_us else None
        )
        for code in codes
    )
