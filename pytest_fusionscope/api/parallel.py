"""Spread the runs of a job over processes."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.base.allocator import reuse_large_blocks
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.sources import Source

T = TypeVar("T")
# A process takes half a second to start, in which this one reads about this much.
_WORTH_A_PROCESS_BYTES = 32 * 2**20
# Each holds a whole capture in memory.
_MOST_BY_DEFAULT = 8


def process_count(sources: Sequence[Source], jobs: int | None) -> int:
    if jobs is None:
        size = 0
        with suppress(OSError):  # reading the run will say what is wrong with it
            size = sum(file.stat().st_size for source in sources for file in source.files)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jobs = max(min(cores, _MOST_BY_DEFAULT, size // _WORTH_A_PROCESS_BYTES), 1)
    if jobs < 1:
        raise FusionscopeError(f"--jobs must be 1 or more, not {jobs}")
    # An extension's reader may be a closure, which cannot be sent to another process.
    return 1 if any(source.reader for source in sources) else min(jobs, len(sources))


def in_processes(
    work: Callable[[Workspace, Source], T], settings: Settings, sources: Sequence[Source], count: int
) -> list[T]:
    """Results in the order of `sources`. Each process loads the extensions for itself."""
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Forking is unsafe once the CSV reader's threads have run.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, _start_a_worker) as pool:
        try:
            return list(pool.map(partial(_work_on, work, settings), sources))
        except BrokenProcessPool as error:
            raise FusionscopeError(
                "a worker process died, perhaps for lack of memory; give fewer --jobs"
            ) from error


def _start_a_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    reuse_large_blocks()


def _work_on(work: Callable[[Workspace, Source], T], settings: Settings, source: Source) -> T:
    return work(Workspace(msgspec.structs.asdict(settings)), source)
