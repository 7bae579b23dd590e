"""Put tasks into a folder without losing anything that a user wrote there."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.writing import write_together

_SEAL = "# Written by `fusionscope tasks` ({}). Once you edit this file, it is never overwritten.\n"
_DIGEST = re.compile(rb"^# Written by `fusionscope tasks` \(([0-9a-f]+)\)", re.MULTILINE)


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()[:12]


def _sealed(source: str) -> str:
    return f"{source}\n\n{_SEAL.format(_digest(source))}"


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes().replace(b"\r\n", b"\n") if path.is_file() else b""
    except OSError as error:
        raise FusionscopeError(f"{path}: cannot read it: {error.strerror or error}") from error


def _is_free(path: Path) -> bool:
    """It is absent, or just as we wrote it."""
    if not path.exists() and not path.is_symlink():
        return True
    text = _contents(path).decode(errors="replace")
    return text == _sealed(text.rpartition("\n\n# Written by")[0])


def write_folder(folder: Path, sources: Mapping[str, str]) -> tuple[dict[str, Path | None], list[Path]]:
    """Returns the names of the edited files, and the tasks in the folder that this plan does not have.

    If an edited task is now another, the new one is written beside it, and is that name's value.
    """
    if folder.exists() and not folder.is_dir():
        raise FusionscopeError(f"{folder} is a file; name a folder for the tasks")
    files, kept = {}, dict[str, Path | None]()
    for name, source in sources.items():
        path = folder / name
        if _is_free(path):
            files[path] = _sealed(source)
        elif _digest(source).encode() in _DIGEST.findall(_contents(path)):
            kept[name] = None
        else:
            kept[name] = beside = next(filter(_is_free, _beside(path)))
            files[beside] = _sealed(source)
    write_together(files)
    others = (path for path in sorted(folder.glob("test_*.py")) if path.name not in sources)
    return kept, [path for path in others if _DIGEST.search(_contents(path))]


def _beside(path: Path) -> Iterator[Path]:
    """Names that pytest does not collect."""
    while True:
        path = path.with_name(f"{path.name}.new")
        yield path
