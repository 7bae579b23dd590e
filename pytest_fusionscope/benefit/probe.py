"""Measure a device's peaks with torch, by synchronised wall clock."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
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
MIN_SCALING = 1.5

Job = Callable[[], object]


@dataclass(frozen=True)
class Device:
    name: str
    copy: Callable[[int], Job]
    matmul: Callable[[int, int], Job]
    synchronize: Job
    clock: Callable[[], float] = time.perf_counter


def torch_device(name: str | None) -> Device:
    try:
        import torch
    except ImportError as error:
        raise FusionscopeError(
            "the probe needs torch: install this package with its `probe` extra"
        ) from error
    with suppress(ImportError):
        import_module("torch_npu")  # registers torch.npu
    present = [
        kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()
    ]
    if name is None and not present:
        raise FusionscopeError("no NPU or GPU is visible; give --device cpu to measure the CPU on purpose")
    name = name or present[0]
    kind = name.partition(":")[0]
    if kind not in (*present, "cpu"):
        raise FusionscopeError(
            f"device {name!r} is not available here; choose from {', '.join([*present, 'cpu'])}"
        )

    def copy(size: int) -> Job:
        source = torch.ones(max(size // 4, 1), device=name)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    def matmul(rows: int, width: int) -> Job:
        left, right = (torch.randn(n, width).to(name, torch.bfloat16) for n in (rows, width))
        return lambda: left @ right

    return Device(
        name, copy, matmul, lambda: None if kind == "cpu" else getattr(torch, kind).synchronize(name)
    )


def probe(device: Device) -> dict[str, Any]:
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
    except RuntimeError as error:
        raise FusionscopeError(f"the probe failed on {device.name}: {error}") from error
    copy_s = [median(times) for times in copies]
    scaling = {"copy": copy_s[-1] / copy_s[-2], "matmul": products[-1] / products[-2]}
    return {
        "schema": PEAKS_SCHEMA,
        "device": device.name,
        # A copy reads each byte and writes it.
        "bw_gbps": 2 * COPY_BYTES[-1] / copy_s[-1] / 1e9,
        "tflops_bf16": max(2 * count * width * width / s for count, s in zip(rows, products, strict=True))
        / 1e12,
        "fixed_overhead_us": launch_s * 1e6,
        "noise_floor_pct": 100 * 1.5 * stdev(copies[-1]) / copy_s[-1],
        "plausible": min(scaling.values()) >= MIN_SCALING,
        "scaling": scaling,
    }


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
