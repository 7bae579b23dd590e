"""Measure one side of a replacement, per site."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Floats, Integers
from pytest_fusionscope.capture.timeline import Cover
from pytest_fusionscope.review.arms import Sites, per_site, site_rows
from pytest_fusionscope.review.equal_work import traffic_bytes
from pytest_fusionscope.review.replacements import site_count
from pytest_fusionscope.review.samples import Sample

PIPES = ("mac", "vec", "load", "store", "scalar")
_SAME_CLOCK = 0.95


@dataclass(frozen=True)
class Side:
    kernels: Sequence[Kernel]
    calls: int
    first_rows: tuple[int, ...]
    time: Sample
    # Every site of every step on its own, for the noise of an arm with too few steps.
    site_times: Sample
    # By pipe; a pipe whose counters are unavailable is absent.
    busy_cycles: dict[str, Sample]
    busy_us: dict[str, float]
    traffic_bytes: float | None
    blocks: int | None
    # The share of its time that ran beside the critical stream, and not on it.
    hidden_share: float

    @property
    def shape(self) -> str:
        ends = describe(self.kernels[0].inputs), describe(self.kernels[-1].outputs)
        return " to ".join(dict.fromkeys(ends))

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(kernel.op for kernel in self.kernels)

    def spread_over(self, sites: int) -> Side:
        """A step's totals shared among `sites`, for an arm that does the same work in other calls."""
        divisor = sites / self.calls
        return replace(
            self,
            time=self.time.divided(divisor),
            site_times=self.site_times.divided(divisor),
            busy_cycles={pipe: sample.divided(divisor) for pipe, sample in self.busy_cycles.items()},
            busy_us={pipe: time_us / divisor for pipe, time_us in self.busy_us.items()},
            traffic_bytes=self.traffic_bytes and self.traffic_bytes / divisor,
        )


def measure_side(sites: Sites, time_drift: float | None = None, cycle_drift: float | None = None) -> Side:
    capture, rows = next(site_rows(sites))
    kernels = median_kernels(capture, rows.reshape(-1, rows.shape[2]))
    on_cores = np.array([kernel.family != OpFamily.COMMUNICATION for kernel in kernels])
    counters = {}

    def summed(figure: str, pipe: str) -> Sample | None:
        def measure(capture: Capture, rows: Integers) -> Floats:
            key = capture, int(rows.flat[0])
            if key not in counters:
                counters[key] = capture.counters(rows[..., on_cores])
            return np.asarray(getattr(counters[key], figure)(pipe).sum(axis=2))

        return per_site(sites, measure) if on_cores.any() else None

    time = per_site(sites, _elapsed_us)
    assert time is not None
    cycles = {pipe: sample.divided(cycle_drift) for pipe in PIPES if (sample := summed("busy_cycles", pipe))}
    times = {pipe: sample.divided(time_drift).centre for pipe in PIPES if (sample := summed("time_us", pipe))}
    leading = [k.is_cube or k.family == OpFamily.FUSED_COMMUNICATION for k in kernels]
    leading = leading if any(leading) else [kernel.family != OpFamily.LAYOUT for kernel in kernels]
    blocks = np.nan_to_num(capture.table.number("block_dim")[rows[0, 0][leading]]).max(initial=0)
    return Side(
        kernels,
        site_count(sites),
        tuple(capture.table.row[rows[0, 0]].tolist()),
        time.divided(time_drift),
        Sample([_elapsed_us(*each).ravel() for each in site_rows(sites)]).divided(time_drift),
        cycles,
        times,
        traffic_bytes(kernels),
        int(blocks) or None,
        _hidden_share(capture, rows.ravel()),
    )


def _elapsed_us(capture: Capture, rows: Integers) -> Floats:
    """Summed durations. A collective that overlaps its own site's compute counts only where it does not."""
    if not capture.communication[rows[0, 0]].any():
        return np.asarray(capture.duration_us[rows].sum(axis=2))
    rows = np.sort(rows, axis=2)
    start, reach = capture.table.start_ns[rows], np.maximum.accumulate(capture.end_ns[rows], axis=2)
    start[..., 1:] = np.maximum(start[..., 1:], reach[..., :-1])
    return np.asarray((reach - start).sum(axis=2) / 1000)


def _hidden_share(capture: Capture, rows: Integers) -> float:
    start, end, critical = capture.table.start_ns, capture.end_ns, capture.critical.rows
    beside = rows[~np.isin(rows, critical)]
    if not len(beside):
        return 0.0
    covered = Cover(start[critical], end[critical]).overlap_ns(start[beside], end[beside]).sum()
    return float(covered / max((end[rows] - start[rows]).sum(), 1))


def cores_seen(captures: Sequence[Capture], *, cube: bool) -> int | None:
    """The most cores of one kind that any kernel shows to exist.

    Cycles over core time over blocks is the clock while every block has a core, and falls once blocks queue.
    """
    found = []
    for capture in captures:
        rows = np.arange(0, capture.rows, capture.rows // 20_000 + 1)
        counters, blocks = capture.counters(rows), capture.table.number("block_dim")[rows]
        usable = (counters.on_cube == cube) & (blocks > 0) & (counters.cycles > 0)
        found.append((blocks[usable], counters.cycles[usable] / counters.core_us[usable] / blocks[usable]))
    blocks, clock = map(np.concatenate, zip(*found, strict=True))
    return int(blocks[clock >= _SAME_CLOCK * np.percentile(clock, 90)].max()) if len(blocks) else None
