"""The least time that the device's peaks allow a kernel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.base.fields import Result
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import TENSOR_COLUMNS, Floats, Mask, group_rows
from pytest_fusionscope.capture.work import macs, touched_bytes

# Their shapes do not say how much they read or compute.
_NO_FORMULA = frozenset(
    {
        OpFamily.ATTENTION,
        OpFamily.COMMUNICATION,
        OpFamily.FUSED_COMMUNICATION,
        OpFamily.OTHER,
        OpFamily.UNKNOWN,
    }
)


@dataclass(frozen=True)
class Theory:
    memory_us: float
    # Matrix work only: the peak is the Cube's.
    compute_us: float

    @property
    def time_us(self) -> float:
        return max(self.memory_us, self.compute_us)


def theory_of(kernel: Kernel, peaks: Peaks) -> Theory | str:
    """The kernel's theory, or why it has none."""
    if kernel.family in _NO_FORMULA:
        return f"no formula ({kernel.family})"
    touched = touched_bytes(kernel)
    if touched is None:
        return "shapes or dtypes unknown"
    multiplies = macs(kernel) if kernel.is_cube else 0
    if multiplies is None:
        return "FLOPs unknown"
    theory = Theory(peaks.memory_us(sum(touched[0]) + sum(touched[1])), peaks.compute_us(2 * multiplies))
    return theory if theory.time_us else "shapes or dtypes unknown"


@dataclass(frozen=True)
class CaptureTheory:
    """Arrays in the capture's order; NaN is unknown."""

    capture: Capture
    memory_us: Floats
    compute_us: Floats
    overhead_us: Floats
    supported: Mask
    unanchored_us: dict[str, float]
    # Of the supported rows with counters: how many, and on how many `memory_bound` says otherwise.
    cross_checked: int
    disagreeing: Counter[str]

    @property
    def unanchored_pct(self) -> float | None:
        anchored = self.anchored_pct()
        return None if anchored is None else 100 - anchored

    def anchored_pct(self, *, outside_attention: bool = False) -> float | None:
        counted = ~self.capture.communication
        if outside_attention:
            counted &= ~self.capture.in_families(OpFamily.ATTENTION)
        total = self.capture.duration_us[counted].sum()
        return (
            float(100 * self.capture.duration_us[counted & self.supported].sum() / total) if total else None
        )


class TheorySummary(Result, frozen=True, kw_only=True):
    id: str
    unanchored_pct: float | None
    anchored_outside_attention_pct: float | None
    unanchored_us: dict[str, float]
    bound_type_checked: int
    bound_type_disagrees: dict[str, int]


def summary_of(theory: CaptureTheory) -> TheorySummary:
    return TheorySummary(
        id=theory.capture.id,
        unanchored_pct=theory.unanchored_pct,
        anchored_outside_attention_pct=theory.anchored_pct(outside_attention=True),
        unanchored_us=theory.unanchored_us,
        bound_type_checked=theory.cross_checked,
        bound_type_disagrees=dict(theory.disagreeing.most_common()),
    )


def capture_theory(capture: Capture, peaks: Peaks) -> CaptureTheory:
    table, duration = capture.table, capture.duration_us
    groups, first = group_rows(capture.op, *(table.text(column) for column in ("core", *TENSOR_COLUMNS)))
    theories = [theory_of(kernel, peaks) for kernel in median_kernels(capture, first[None, :])]
    times = np.array(
        [(t.memory_us, t.compute_us) if isinstance(t, Theory) else (np.nan, np.nan) for t in theories]
    )
    memory_us, compute_us = times[groups].T
    supported = duration >= np.maximum(memory_us, compute_us)

    unanchored: dict[str, float] = {}
    lost = ~supported & ~capture.communication
    for theory, time_us in zip(theories, np.bincount(groups[lost], duration[lost], len(first)), strict=True):
        if time_us:
            why = theory if isinstance(theory, str) else "faster than theory (cache)"
            unanchored[why] = unanchored.get(why, 0.0) + float(time_us)

    counters = capture.counters(np.arange(capture.rows))
    checked = supported & ~np.isnan(counters.load)
    measured_memory_bound = counters.load > np.maximum(counters.mac, counters.vec)
    differs = checked & (measured_memory_bound != (memory_us >= compute_us))
    if peaks.fixed_overhead_us is None:
        overhead_us = np.where(counters.core_us < duration, duration - counters.core_us, np.nan)
    else:
        overhead_us = np.where(capture.communication, np.nan, peaks.fixed_overhead_us)
    disagreeing = Counter(capture.op.values[code] for code in capture.op.codes[differs].tolist())
    return CaptureTheory(
        capture, memory_us, compute_us, overhead_us, supported, unanchored, int(checked.sum()), disagreeing
    )
