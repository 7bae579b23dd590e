"""Profile a step on the device that torch is using. It needs torch."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_fusionscope.base.errors import FusionscopeError

Step = Callable[[], object]
DEVICES = ("npu", "cuda", "cpu")
# The clock of CPU time ticks every 10 ms, so a shorter time than this gives no share.
_LEAST_CPU_S = 0.2
_TRACE = "step.pt.trace.json"


def device_in_use() -> str:
    """A device is initialised by the first tensor that is put on it. ROCm is cuda to torch."""
    return next(
        (kind for kind in DEVICES[:-1] if hasattr(torch, kind) and getattr(torch, kind).is_initialized()),
        "cpu",
    )


def rank() -> int | None:
    """None in a job of one process."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        int(torch.distributed.get_rank())
        if is_distributed and torch.distributed.get_world_size() > 1
        else None
    )


def synchronised(step: Step, device: str) -> Step:
    """Each step then holds all its own kernels, and none of another's."""
    if device == "cpu":
        return step
    if not (hasattr(torch, device) and getattr(torch, device).is_available()):
        raise FusionscopeError(
            f"torch has no device {device!r} here; leave `device` out, or import its extension"
        )

    def run() -> None:
        step()
        getattr(torch, device).synchronize()

    return run


def timed(step: Step, steps: int, between: Step = lambda: None) -> tuple[list[float], float]:
    """Each step's time in us, and the operating system's share of their CPU time."""
    times_us, user_s, system_s = [], 0.0, 0.0
    for _ in range(steps):
        before, start = os.times(), time.perf_counter_ns()
        step()
        times_us.append((time.perf_counter_ns() - start) / 1000)
        after = os.times()
        user_s += after.user - before.user
        system_s += after.system - before.system
        between()
    return times_us, system_s / max(user_s + system_s, _LEAST_CPU_S)


def profile(step: Step, steps: int, device: str, folder: Path) -> float:
    """Returns the system's share, as `timed` does. One more step runs first, to pay for starting up."""
    with (
        _npu_profiler(steps, folder)
        if device == "npu"
        else _torch_profiler(steps, folder, device) as profiler
    ):
        step()
        profiler.step()
        _, system_share = timed(step, steps, profiler.step)
    # torch_npu's profiler logs its errors, and raises none.
    if not any(folder.glob("**/kernel_details.csv" if device == "npu" else _TRACE)):
        raise FusionscopeError(
            f"the profiler wrote no kernels; see its log above, and check that the step runs on the {device}"
        )
    return system_share


def _torch_profiler(steps: int, folder: Path, device: str) -> Any:
    activity = torch.profiler.ProfilerActivity
    return torch.profiler.profile(
        activities=[activity.CPU] if device == "cpu" else [activity.CPU, activity.CUDA],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(folder / _TRACE)),
        record_shapes=True,
    )


def _npu_profiler(steps: int, folder: Path) -> Any:
    """Level1 gives the shapes, and with PipeUtilization the counters that qualify a capture."""
    from torch_npu import profiler

    return profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder), worker_name="step"),
        record_shapes=True,
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1, aic_metrics=profiler.AiCMetrics.PipeUtilization
        ),
    )
