"""Time some functions against each other on one device.

It follows Triton's do_bench: a warm-up, a buffer that is overwritten before each run to empty the caches,
and the device's own events. That tool and torch.utils.benchmark time one function at a time, so a clock or a
load that drifts would fall on one side. Here the sides take turns.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Job = Callable[[], object]
# More than the last cache of any device that we know, as in do_bench.
_FLUSH_BYTES = 256 * 2**20
_WARM_UP = 3


def job_of(function: Callable[..., Any], inputs: Sequence[Any]) -> Job:
    """One call, with its backward pass if an input requires a gradient."""
    leaves = [each for each in inputs if each.requires_grad]
    incoming: list[Any] = []

    def forward() -> object:
        with torch.no_grad():
            return function(*inputs)

    def both() -> object:
        with torch.enable_grad():
            results = [each for each in tree_leaves(function(*inputs)) if each.requires_grad]
        if not incoming:
            incoming.extend(map(torch.randn_like, results))
        # What a candidate prepares once is part of every call's graph.
        return results and torch.autograd.grad(
            results, leaves, incoming, retain_graph=True, allow_unused=True
        )

    return both if leaves else forward


class Stopwatch:
    def __init__(self, device: str) -> None:
        kind = device.partition(":")[0]
        self._device, self._module = device, None if kind == "cpu" else getattr(torch, kind)
        self._flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)

    def rounds(self, jobs: Sequence[Job], count: int) -> list[list[float]]:
        """For each job, its microseconds in each round. Each round starts with another job."""
        for job in list(jobs) * _WARM_UP:
            job()
        readings: list[list[Callable[[], float]]] = [[] for _ in jobs]
        self._wait()
        for number in range(count):
            for turn in range(len(jobs)):
                at = (number + turn) % len(jobs)
                self._flush.zero_()
                readings[at].append(self._timed(jobs[at]))
        self._wait()
        return [[read() for read in each] for each in readings]

    def _wait(self) -> None:
        if self._module:
            self._module.synchronize(self._device)

    def _timed(self, job: Job) -> Callable[[], float]:
        """An event can be read only once the device has passed it."""
        if self._module is None:
            began = time.perf_counter()
            job()
            elapsed = time.perf_counter() - began
            return lambda: 1e6 * elapsed
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        start.record()
        job()
        end.record()
        return lambda: 1e3 * float(start.elapsed_time(end))


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Where the median lies with 95% confidence, by the sign test, which assumes no distribution."""
    ranked, count = sorted(samples), len(samples)
    outside, chance = 0, 0.5**count
    while (chance := chance + math.comb(count, outside + 1) * 0.5**count) <= 0.025:
        outside += 1
    return ranked[outside], ranked[-1 - outside]
