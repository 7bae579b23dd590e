"""The folder that `--out` names: nothing in it is lost, and nothing old passes for new."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_bytes, read_json
from pytest_fusionscope.base.writing import write_together

# Takes a sentence for the user.
Tell = Callable[[str], object]

_TABLE, _RANKS = "fusion_scope.md", "fusion_ranks.json"
_STAMP = re.compile(rb"<!-- written by fusionscope, digest (\w+) -->\n")
_NOTE = "escalation.md"
_OUR_NOTE = re.compile(rb"# \w+-defect: |No verdict of this review is a defect")
_MAX_REPORT_BYTES = 2**30


def write_analysis(folder: Path, files: Mapping[str, str], ids: Iterable[str], tell: Tell) -> list[Path]:
    reports = {folder / name: text.encode(errors="backslashreplace") for name, text in files.items()}
    stale = [path for path in analysis_reports(folder, ids) if path not in reports]
    saved, notes = {}, []
    for path in [path for path in reports if path.name == _TABLE]:
        earlier, content = _content(path), reports[path]
        reports[path] = _stamped(content)
        if _is_edited(earlier, content):
            saved[copy := _free_name(path, earlier)] = earlier
            notes.append(f"{path} had been edited, or not written by this release; its copy is {copy.name}")
    write_together(saved | reports)
    for note in [*notes, *stale_note(stale)]:
        tell(note)
    return list(reports)


def write_review(folder: Path, files: Mapping[str, str]) -> list[Path]:
    reports = {folder / name: text for name, text in files.items()}
    write_together(reports)
    # A note from an earlier review must not outlive its defect.
    if (note := folder / _NOTE) not in reports and _OUR_NOTE.match(_content(note)):
        note.unlink()
    return list(reports)


def analysis_reports(folder: Path, ids: Iterable[str] = ()) -> list[Path]:
    """What earlier analyses left there."""
    below = ["", *ids]
    with suppress(FusionscopeError, KeyError, TypeError):
        below += map(str, read_json(folder / _RANKS)["captures"]) if os.path.isfile(folder / _RANKS) else ()
    names = (_TABLE, "fusion_plan.md", "fusion_scope.json", "fusion_scope.html", _RANKS)
    paths = dict.fromkeys(folder / each / name for each in below for name in names)
    return [path for path in paths if os.path.isfile(path)]


def review_reports(folder: Path) -> list[Path]:
    names = ["fusion_review.json", "fusion_review.md", "fusion_review.html", _NOTE]
    return [folder / name for name in names if os.path.isfile(folder / name)]


def stale_note(paths: list[Path]) -> list[str]:
    more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
    return [f"stale, left from an earlier run: {', '.join(map(str, paths[:4]))}{more}"] if paths else []


@contextmanager
def naming_stale(folder: Path | None, reports: Callable[[Path], list[Path]]) -> Iterator[None]:
    """A run that fails writes nothing, so its error says which reports are not its own."""
    try:
        yield
    except FusionscopeError as error:
        if folder and (note := stale_note(reports(folder.expanduser()))):
            raise FusionscopeError(f"{error}; {note[0]}") from error
        raise


def _content(path: Path) -> bytes:
    return read_bytes(path, _MAX_REPORT_BYTES) if os.path.isfile(path) else b""


def _stamped(table: bytes) -> bytes:
    """A digest under the title lets a later run tell its own table from one that a person has worked on."""
    digest = hashlib.sha256(table).hexdigest()[:16].encode()
    return table.replace(b"\n", b"\n<!-- written by fusionscope, digest %s -->\n" % digest, 1)


def _is_edited(earlier: bytes, new: bytes) -> bool:
    earlier = earlier.replace(b"\r\n", b"\n")  # git may have changed the line ends
    return earlier not in (b"", new, _stamped(_STAMP.sub(b"", earlier, count=1)))


def _free_name(path: Path, content: bytes) -> Path:
    names = (path.with_name(f"fusion_scope.edited-{number}.md") for number in count(1))
    return next(name for name in names if not os.path.lexists(name) or _content(name) == content)
