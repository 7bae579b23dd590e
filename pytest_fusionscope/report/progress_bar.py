"""Show that a long read advances."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.base.text import printable

_PROGRESS_AFTER_S = 0.5


@contextmanager
def reading_progress(stream: Any = None) -> Iterator[Progress]:
    """A bar that appears once a read has lasted, and only on a terminal."""
    stream = stream or sys.stderr
    if not (stream and stream.isatty()):
        yield silent
        return
    began = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def report(label: str, done: int, total: int) -> None:
            if not bars and time.monotonic() - began >= _PROGRESS_AFTER_S:
                from rich import progress
                from rich.console import Console

                columns = (
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(),
                    progress.DownloadColumn(),
                )
                bar = progress.Progress(
                    *columns,
                    console=Console(file=stream),
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                bars.extend((stack.enter_context(bar), bar.add_task("")))
            if bars:
                bars[0].update(
                    bars[1], description=f"reading {printable(label)}", completed=done, total=total
                )

        yield report
