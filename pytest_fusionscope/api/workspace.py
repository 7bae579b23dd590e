"""What one call, command or pytest run works with: its settings, its extensions and its progress bar."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.pipeline import Workings, work_out
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.extension_modules import imported
from pytest_fusionscope.api.extensions import is_extension, load_extensions
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.base.settings import load_settings
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import Source, find_sources
from pytest_fusionscope.report.progress_bar import reading_progress

__all__ = ["Capture", "PathLike", "Where", "Workspace", "as_path", "is_extension"]

PathLike = str | os.PathLike[str]
# A file, a folder above captures, a capture that is loaded already, or several of these.
Where = PathLike | Capture | Iterable[PathLike | Capture]
T = TypeVar("T")


class Workspace:
    def __init__(
        self,
        settings: Mapping[str, Any],
        extensions: Iterable[object] = (),
        *,
        folder: Path | None = None,
        show_progress: bool = False,
    ) -> None:
        """`settings` override those of the pyproject.toml nearest to `folder`."""
        self.settings = load_settings(folder).overridden(**settings)
        is_one = isinstance(extensions, str) or not isinstance(extensions, Iterable)
        given = [extensions] if is_one else list(extensions)
        self.catalogue, self._backends = load_extensions(imported([*self.settings.extensions, *given]))
        self._show_progress = show_progress

    @cached_property
    def configuration(self) -> Configuration:
        """Late, since reading a capture needs neither the peak file nor the model's source."""
        return Configuration.of(self.settings, self.catalogue)

    def sources(self, path: PathLike) -> list[Source]:
        return find_sources(as_path(path), self._backends, self.catalogue.readers)

    def read(self, source: Source) -> list[Capture]:
        if source.fault:
            raise FusionscopeError(source.fault)
        with self._progress() as progress:
            return source.backend.read(source, self.catalogue, progress)

    def analysis(self, capture: Capture) -> Analysis:
        return self.workings(capture).analysis

    def workings(self, capture: Capture) -> Workings:
        with self._progress() as progress:
            return work_out(capture, self.configuration, progress)

    def captures(self, where: Where) -> list[Capture]:
        """Each capture once: one named twice would pass for two repeats that agree perfectly."""
        found = (
            c for run in self._runs(where) for c in (self.read(run) if isinstance(run, Source) else [run])
        )
        distinct: dict[object, Capture] = {}
        for capture in found:
            distinct.setdefault(capture.identity, capture)
        return list(distinct.values())

    def each(
        self,
        where: Where,
        use: Callable[[Capture], T],
        failed: Callable[[str, str], T],
        *,
        whole_exports: bool = False,
    ) -> Iterator[T]:
        """One run at a time, so that a cluster need not fit in memory, and one bad run hides no other.

        `failed` takes the id and the message. If there is only one run, its error is raised.
        With `whole_exports`, a slice of a table stands for all of that table, which is read once.
        """
        runs = self._runs(where)
        if whole_exports:
            whole = [run.backend.whole_export(run) if isinstance(run, Source) else run for run in runs]
            runs = [run for at, run in enumerate(whole) if isinstance(run, Capture) or run not in whole[:at]]
        for run in runs:
            yield from self.each_in(run, use, failed if len(runs) > 1 else None)

    def each_in(
        self, run: Source | Capture, use: Callable[[Capture], T], failed: Callable[[str, str], T] | None
    ) -> Iterator[T]:
        try:
            yield from map(use, self.read(run) if isinstance(run, Source) else [run])
        except FusionscopeError as error:
            if failed is None:
                raise
            yield failed(run.id, str(error))

    def _runs(self, where: Where) -> Sequence[Source | Capture]:
        items = list(where) if isinstance(where, Iterable) and not isinstance(where, str | bytes) else [where]
        if not items:
            raise FusionscopeError("no capture was given; name a capture's file or a folder above one")
        runs: list[Source | Capture] = []
        for item in items:
            runs += [item] if isinstance(item, Capture) else self.sources(item)
        return runs

    def _progress(self) -> AbstractContextManager[Progress]:
        return reading_progress() if self._show_progress else nullcontext(silent)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FusionscopeError(f"{path!r} is not a path; name a capture's file or a folder above one")
    return Path(os.path.expanduser(path))
