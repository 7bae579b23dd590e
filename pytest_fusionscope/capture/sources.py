"""Find the runs under a path. Each backend says which files are its own."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.extension_types import CaptureReader

if TYPE_CHECKING:
    from pytest_fusionscope.capture.backend import Backend

MAX_DEPTH = 32
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages", "FRAMEWORK"})


@dataclass(frozen=True)
class Source:
    """The files of one run. It gives one capture for each device in them."""

    backend: Backend
    id: str
    root: Path
    files: tuple[Path, ...]
    # A second table of the same kernels, whose counters win.
    counter_files: tuple[Path, ...] = ()
    reader: CaptureReader | None = None
    # Why it has no files: a run was recorded here, but its kernel table is absent.
    fault: str | None = None


def find_sources(path: Path, backends: Sequence[Backend], readers: Sequence[CaptureReader]) -> list[Source]:
    try:
        return _find_sources(Path(os.path.abspath(path)), backends, readers)
    except OSError as error:
        raise FusionscopeError(f"{error.filename or path}: cannot read it: {error.strerror}") from error


def _find_sources(path: Path, backends: Sequence[Backend], readers: Sequence[CaptureReader]) -> list[Source]:
    if not path.exists():
        raise FusionscopeError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [next(source for backend in backends if (source := backend.source_of(path, readers)))]
    files = list(walk(path))
    sources = [source for backend in backends for source in backend.sources_in(path, files, readers)]
    if not sources:
        reasons = "; ".join(backend.why_no_source(path, files) for backend in reversed(backends))
        raise FusionscopeError(f"{path}: no capture found; {reasons}")
    return sorted(sources, key=lambda source: natural_key(source.id))


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every file below `folder`, following links but not loops."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > MAX_DEPTH:
        raise FusionscopeError(f"{folder}: nested past the limit of {MAX_DEPTH} folders; name a nearer one")
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise FusionscopeError(f"{folder}: cannot list it: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS:
            continue
        if entry.is_dir():
            yield from walk(Path(entry.path), (*above, real))
        else:
            yield Path(entry.path)


def natural_key(text: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", text)]


def matching_ids(ids: Iterable[str], glob: str) -> list[str]:
    """Ids that match `glob` or lie in a folder that does."""
    glob = glob.rstrip("/").removeprefix("./")
    return [i for i in ids if glob in (".", i) or fnmatchcase(i, glob) or fnmatchcase(i, f"{glob}/*")]


def is_listed(capture_id: str, root: Path, globs: Iterable[str]) -> bool:
    """An id depends on the path that a command was given, so the end of the run's own path counts too."""
    return any(
        matching_ids([capture_id], glob) or fnmatchcase(root.as_posix(), f"*/{glob}") for glob in globs
    )


def as_unicode(name: str) -> str:
    """A folder named in another encoding holds bytes that no report could be written with."""
    return os.fsencode(name).decode(errors="backslashreplace")
