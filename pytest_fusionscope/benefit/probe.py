"""Measure a device's peaks by synchronised wall clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median, stdev
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.peaks import PEAKS_SCHEMA

# Each size is four times the work of the one before. The largest copy is past any cache.
COPY_BYTES = (2**25, 2**27, 2**29)
_MATMUL_ROWS = (1, 4, 16)  # in quarters of the matrix's width
_MATMUL_WIDTHS = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_S = 0.004
_LAUNCHES = 200
_REPEATS = 7
# If four times the work takes less than this, the clock is not seeing the device.
_MIN_SCALING = 1.5
# The wall clock also counts a launch and a wait, which is a few percent of the longest jobs.
_MAX_CLOCK_RATIO = 1.25

Job = Callable[[], object]


@dataclass(frozen=True)
class Device:
    name: str
    copy: Callable[[int], Job]
    matmul: Callable[[int, int], Job]
    synchronize: Job
    clock: Callable[[], float] = time.perf_counter
    # Runs a job between two device events. None where the device has no events.
    event_seconds: Callable[[Job], float] | None = None
    matmul_dtype: str = "bf16"


def simulated_device(bw_gbps: float, tflops: float) -> Device:
    """A device with exactly these peaks, on a clock of its own."""
    now = [0.0]

    def taking(seconds: float) -> Job:
        return lambda: now.append(now.pop() + seconds)

    return Device(
        "simulated",
        lambda size: taking(2 * size / bw_gbps / 1e9),
        lambda rows, width: taking(2 * rows * width * width / tflops / 1e12),
        lambda: None,
        lambda: now[0],
    )


def probe(
    device: Device, max_bw_gbps: float | None = None, max_tflops: float | None = None
) -> dict[str, Any]:
    """The content of a peak file."""
    try:
        copies = [_seconds(device, device.copy(size)) for size in COPY_BYTES]
        # Wide enough to fill a fast device, without keeping a slow one for minutes.
        long_enough = (
            w for w in _MATMUL_WIDTHS if median(_seconds(device, device.matmul(w, w))) >= _LONG_ENOUGH_S
        )
        width = next(long_enough, _MATMUL_WIDTHS[-1])
        rows = [quarters * width // 4 for quarters in _MATMUL_ROWS]
        products = [median(_seconds(device, device.matmul(count, width))) for count in rows]
        launch_s = median(_seconds(device, device.copy(4), _LAUNCHES))
        wall_over_events = {
            "copy": _over_events(device, device.copy(COPY_BYTES[-1]), median(copies[-1])),
            "matmul": _over_events(device, device.matmul(rows[-1], width), products[-1]),
        }
    except Exception as error:  # drivers fail in many ways
        cause = " ".join(str(error).split()) or type(error).__name__
        raise FusionscopeError(f"the probe failed on {device.name}: {cause}") from error
    copy_s = [median(times) for times in copies]
    scaling = {"copy": copy_s[-1] / copy_s[-2], "matmul": products[-1] / products[-2]}
    peaks = {
        "schema": PEAKS_SCHEMA,
        "device": device.name,
        # A copy reads each byte and writes it.
        "bw_gbps": 2 * COPY_BYTES[-1] / copy_s[-1] / 1e9,
        "tflops_bf16": max(2 * count * width * width / s for count, s in zip(rows, products, strict=True))
        / 1e12,
        "fixed_overhead_us": launch_s * 1e6,
        "noise_floor_pct": 100 * 1.5 * stdev(copies[-1]) / copy_s[-1],
        "matmul_dtype": device.matmul_dtype,
        "scaling": scaling,
        "wall_over_events": wall_over_events,
    }
    doubts = list(_doubts(peaks, max_bw_gbps, max_tflops))
    return peaks | {"plausible": not doubts, "doubts": doubts}


def _doubts(peaks: dict[str, Any], max_bw_gbps: float | None, max_tflops: float | None) -> Iterator[str]:
    for job, scaling in peaks["scaling"].items():
        if scaling < _MIN_SCALING:
            yield f"four times the work took only {scaling:.2f} times as long in a {job}"
    for job, ratio in peaks["wall_over_events"].items():
        if ratio is not None and not 1 / _MAX_CLOCK_RATIO <= ratio <= _MAX_CLOCK_RATIO:
            yield f"the wall clock gave a {job} {ratio:.2f} times the time that device events gave it"
    for found, limit, unit in (
        (peaks["bw_gbps"], max_bw_gbps, "GB/s"),
        (peaks["tflops_bf16"], max_tflops, "TFLOP/s"),
    ):
        if limit is not None and found > limit:
            yield f"{found:,.1f} {unit} is above the given limit of {limit:,g}"


def _over_events(device: Device, job: Job, wall_s: float) -> float | None:
    if device.event_seconds is None:
        return None
    return wall_s / max(median(device.event_seconds(job) for _ in range(_REPEATS)), 1e-9)


def _seconds(device: Device, job: Job, launches: int = 1) -> list[float]:
    times = []
    for _ in range(_REPEATS + 1):
        device.synchronize()
        began = device.clock()
        for _ in range(launches):
            job()
        device.synchronize()
        times.append(max(device.clock() - began, 1e-9) / launches)
    return times[1:]  # the first run compiles and touches the memory
