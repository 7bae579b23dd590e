"""Replacing files so that a failure leaves the earlier ones whole."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from pytest_fusionscope.base.errors import FusionscopeError

_STDOUT = 1


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and rename on success. A FIFO or a device is written through."""
    with _staging() as staged, _opened(path, staged) as file:
        yield file


def write_atomically(path: Path, content: str | bytes) -> None:
    write_together({path: content})


def write_together(files: Mapping[Path, str | bytes]) -> None:
    """Every file is on disk before any is replaced, so that old and new reports never stand side by side."""
    with _staging() as staged:
        for path, content in files.items():
            with _opened(path, staged) as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextmanager
def _staging() -> Iterator[dict[Path, Path]]:
    """Yields the scratch files, each with its target. If one cannot be renamed, the others are taken back."""
    staged: dict[Path, Path] = {}
    try:
        yield staged
        with ExitStack() as undo:
            for scratch, target in staged.items():
                existed = os.path.exists(target)
                with suppress(OSError):  # where there are no hard links, the rename is final
                    os.link(target, scratch.with_suffix(".old"))
                with _as_write_error(target):
                    os.replace(scratch, target)
                undo.callback(_take_back, scratch.with_suffix(".old") if existed else None, target)
            undo.pop_all()
    finally:
        for leftover in (*staged, *(scratch.with_suffix(".old") for scratch in staged)):
            with suppress(OSError):
                leftover.unlink()


def _take_back(earlier: Path | None, target: Path) -> None:
    with suppress(OSError):
        if earlier:
            earlier.rename(target)
        else:
            target.unlink()


@contextmanager
def _opened(path: Path, staged: dict[Path, Path]) -> Iterator[IO[bytes]]:
    with _as_write_error(path):
        if stream := _stream(path):
            with stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{os.urandom(8).hex()}.tmp")
        staged[scratch] = target
        with scratch.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode & 0o7777)


def _stream(path: Path) -> IO[bytes] | None:
    """`path` opened in place, unless it is an ordinary file or absent."""
    if not path.exists():
        return None
    found = path.stat()
    with suppress(OSError):  # stdout may be closed
        if os.path.samestat(found, os.fstat(_STDOUT)):  # as with `-o /dev/stdout >> log`
            return os.fdopen(os.dup(_STDOUT), "wb")
    return None if stat.S_ISREG(found.st_mode) else path.open("wb")


@contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot write it: {error.strerror or error}") from error
