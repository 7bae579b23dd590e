"""Open a capture's file within the limits on its size."""

from __future__ import annotations

import gzip
import io
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from pytest_fusionscope.base.errors import FusionscopeError

MAX_FILE_BYTES = 16 * 2**30
# Real exports pack 5 to 30 times, and the format allows 1,000.
MAX_GZIP_RATIO = 200
_ALWAYS_UNPACKED_BYTES = 4 * 2**20
_LFS_POINTER = b"version https://git-lfs."


@contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the file's content, unpacked if it is gzip, and the file itself for measuring progress."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise FusionscopeError(f"{path}: not a regular file; a capture is read twice, so save it first")
        if found.st_size > MAX_FILE_BYTES:
            raise FusionscopeError(f"{path}: larger than the limit of 16 GiB; profile fewer steps")
        with path.open("rb") as raw:
            head = raw.peek(len(_LFS_POINTER))
            if head.startswith(_LFS_POINTER):
                raise FusionscopeError(f"{path}: this is a Git LFS pointer, not the data; run `git lfs pull`")
            yield (cast(IO[bytes], _LimitedGzip(path, raw)) if head.startswith(b"\x1f\x8b") else raw), raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FusionscopeError(f"{path}: the gzip data is cut off or damaged; copy it again") from error
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot read it: {error.strerror or error}") from error


class _LimitedGzip(gzip.GzipFile):
    def __init__(self, path: Path, raw: io.BufferedReader) -> None:
        super().__init__(fileobj=raw)
        self._path, self._raw = path, raw

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        if self.tell() > min(_ALWAYS_UNPACKED_BYTES + MAX_GZIP_RATIO * self._raw.tell(), MAX_FILE_BYTES):
            raise FusionscopeError(
                f"{self._path}: it unpacks past the limit of {MAX_GZIP_RATIO} times its size, or 16 GiB; "
                "if it is a real capture, unpack it yourself"
            )
        return data
