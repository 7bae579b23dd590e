"""Spread the runs of a job over processes."""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

import msgspec

from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.base.allocator import reuse_large_blocks
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.sources import Source

T = TypeVar("T")
# A process takes 0.7 s to start, in which this one analyses about this much of a regular capture.
_WORTH_A_PROCESS_BYTES = 64 * 2**20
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
    work: Callable[[Workspace, Source], T], workspace: Workspace, sources: Sequence[Source], count: int
) -> list[T]:
    """Results in the order of `sources`. This process is one of the `count`, and works while others start."""
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Each process has one run to begin with, and takes another whenever it is free.
    waiting = deque(range(count, len(sources)))
    results: dict[int, T] = {}

    def work_from(index: int, do: Callable[[Source], T]) -> None:
        try:
            while True:
                results[index] = do(sources[index])
                try:
                    index = waiting.popleft()
                except IndexError:
                    return
        finally:
            waiting.clear()  # after a fault, the others stop too

    # Forking is unsafe once the CSV reader's threads have run.
    pool = ProcessPoolExecutor(count - 1, multiprocessing.get_context("spawn"), _start_a_worker)

    def elsewhere(source: Source) -> T:
        return pool.submit(_work_on, work, workspace.settings, source).result()

    with pool, ThreadPoolExecutor(count - 1) as threads:
        others = [threads.submit(work_from, index, elsewhere) for index in range(1, count)]
        work_from(0, partial(work, workspace))
        try:
            for other in others:
                other.result()
        except BrokenProcessPool as error:
            raise FusionscopeError(
                "a worker process died, perhaps for lack of memory; give fewer --jobs"
            ) from error
    return [results[index] for index in range(len(sources))]


def _start_a_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    reuse_large_blocks()


@cache
def _workspace(settings: Settings) -> Workspace:
    """Each worker loads the extensions and reads the recording once."""
    return Workspace(msgspec.structs.asdict(settings))


def _work_on(work: Callable[[Workspace, Source], T], settings: Settings, source: Source) -> T:
    return work(_workspace(settings), source)
