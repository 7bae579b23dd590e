"""Find the runs under a path, and choose one copy of each run's kernels. Opens no file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from pytest_fusionscope.capture.backend import Backend
from pytest_fusionscope.capture.sources import Source, as_unicode, natural_key, walk
from pytest_fusionscope.catalogue.extension_types import CaptureReader

_CSV = r"\.(?:csv|tsv)(?:\.gz)?"
_DETAILS = re.compile(rf"(kernel_details.*?){_CSV}", re.IGNORECASE)
_SUMMARY = re.compile(rf"op_summary(.*?)(?:_slice_(\d+))?(?:_(\d{{14,17}}))?{_CSV}", re.IGNORECASE)
_DATABASE = re.compile(r"(ascend_(pytorch|mindspore)_profiler(_\d+)?|msprof_\d+)\.db")
_RUN_INFO = re.compile(r"profiler_info(_\d+)?\.json")
_OLD_EXPORT = re.compile(r"_(\d+)(?:_\d+)?_(\d+)")  # device, model, iteration
_OUTPUT_FOLDERS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")


def runs_in(
    backend: Backend, path: Path, files: list[Path], readers: Sequence[CaptureReader]
) -> list[Source]:
    by_root = defaultdict(list)
    for file in files:
        if _reader_for(file, readers) or any(p.fullmatch(file.name) for p in (_DETAILS, _SUMMARY, _DATABASE)):
            by_root[_run_root(file)].append(file)
    sources = []
    for root, found in by_root.items():
        folder_id = "" if path.is_relative_to(root) else _posix(root, path)
        sources += _choose(backend, root, found, folder_id, readers)
    for root in _runs_without_a_table(path, files, set(by_root)) if sources else ():
        fault = f"{root}: this run has no kernel table; {why_none(root, list(walk(root)))}"
        sources.append(Source(backend, _posix(root, path), root, (), fault=fault))
    return sources


def _runs_without_a_table(path: Path, files: list[Path], found: set[Path]) -> list[Path]:
    """A rank that was never parsed must not drop out of a job in silence."""
    roots = {file.parent for file in files if _RUN_INFO.fullmatch(file.name)}
    for folder in {root.parent for root in found if root != path and root.is_relative_to(path)}:
        roots.update(each for each in folder.glob("*_ascend_*") if each.is_dir())
        # A process that never used a device leaves a PROF folder too.
        roots.update(device.parent for device in folder.glob("PROF_*/device_*"))
    above = {parent for root in found for parent in root.parents}
    return [root for root in roots - found - above if not (roots | found) & set(root.parents) - above]


def summary_parts(file: Path) -> tuple[int, int | None]:
    """An op_summary's slice number and, where an old export has a file per iteration, that iteration."""
    match = _SUMMARY.fullmatch(file.name)
    old = match and _OLD_EXPORT.fullmatch(match[1])
    return int(match[2] or 0) if match else 0, int(old[2]) if old else None


def _posix(path: Path, base: Path) -> str:
    return as_unicode(path.relative_to(base).as_posix())


def _reader_for(file: Path, readers: Sequence[CaptureReader]) -> CaptureReader | None:
    return next((reader for reader in readers if fnmatchcase(file.name, reader.glob)), None)


def _run_root(file: Path) -> Path:
    folder = file.parent
    if folder.name in _OUTPUT_FOLDERS:
        folder = folder.parent
    elif folder.name == "summary" and re.fullmatch(r"device_\d+", folder.parent.name):
        folder = folder.parent.parent
    in_framework_run = folder.name.startswith("PROF_") and (folder.parent / _OUTPUT_FOLDERS[0]).is_dir()
    return folder.parent if in_framework_run else folder


def named_file(backend: Backend, file: Path, readers: Sequence[CaptureReader]) -> Source:
    root = _run_root(file)
    counter_files: tuple[Path, ...] = ()
    if file.name.lower().startswith("kernel_details.csv"):
        nearby = [*root.glob("*"), *root.glob("*/op_summary*"), *root.glob("PROF_*/*/op_summary*")]
        exports = _summary_exports([other for other in nearby if _run_root(other) == root])
        counter_files = next(iter(exports.values())) if len(exports) == 1 else ()
    return Source(
        backend, as_unicode(root.name or file.name), root, (file,), counter_files, _reader_for(file, readers)
    )


def _choose(
    backend: Backend, root: Path, files: list[Path], folder_id: str, readers: Sequence[CaptureReader]
) -> list[Source]:
    summaries = _summary_exports(files)
    details: dict[str, tuple[Path, ...]] = {}
    for file in files:
        if match := _DETAILS.fullmatch(file.name):
            details.setdefault(match[1], (file,))
    custom = {file.stem: (file,) for file in files if _reader_for(file, readers)}
    databases = sorted(file for file in files if _DATABASE.fullmatch(file.name))
    framework = {file.stem: (file,) for file in databases if file.name.startswith("ascend_")}
    chosen = custom or details or summaries or framework or {"": tuple(databases[-1:])}
    paired = chosen is details and len(details) == 1 and len(summaries) == 1
    return [
        Source(
            backend,
            as_unicode((folder_id or root.name) if len(chosen) == 1 else f"{folder_id}/{label}".lstrip("/")),
            root,
            paths,
            next(iter(summaries.values())) if paired else (),
            _reader_for(paths[0], readers),
        )
        for label, paths in chosen.items()
    ]


def _summary_exports(files: Iterable[Path]) -> dict[str, tuple[Path, ...]]:
    """The newest export of each op_summary, by label. An old export's iterations are joined per device."""
    matches = [(file, match) for file in files if (match := _SUMMARY.fullmatch(file.name))]
    if any(file.parent.name != "summary" for file, _ in matches):
        matches = [(file, match) for file, match in matches if file.parent.name != "summary"]
    versions = defaultdict(list)
    for file, match in matches:
        versions[match[1]].append((file, match))
    exports: dict[str, tuple[Path, ...]] = defaultdict(tuple)
    for infix in sorted(versions, key=natural_key):
        old = _OLD_EXPORT.fullmatch(infix)
        exports[f"device_{old[1]}" if old else f"op_summary{infix}"] += _exports(versions[infix])[-1]
    return dict(exports)


def _exports(versions: Iterable[tuple[Path, re.Match[str]]]) -> list[tuple[Path, ...]]:
    """The slices of each export of one table, the oldest export first."""
    exports: list[tuple[Path, ...]] = []
    last = -1
    # Slices of one export may carry different stamps, so an export ends where the numbering restarts.
    for _, number, file in sorted((match[3] or "", int(match[2] or 0), file) for file, match in versions):
        if exports and number > last:
            exports[-1] += (file,)
        else:
            exports.append((file,))
        last = number
    return exports


def with_every_slice(source: Source) -> Source:
    """Where it is one slice of an op_summary, the export that the slice belongs to."""
    named = len(source.files) == 1 and not source.reader and _SUMMARY.fullmatch(source.files[0].name)
    if not named:
        return source
    beside = ((file, _SUMMARY.fullmatch(file.name)) for file in source.files[0].parent.glob("*"))
    exports = _exports((file, match) for file, match in beside if match and match[1] == named[1])
    return replace(source, files=next((files for files in exports if source.files[0] in files), source.files))


def why_none(path: Path, files: list[Path]) -> str:
    if any(re.fullmatch(r"op_summary.*\.json", file.name) for file in files):
        return "the summaries were exported as JSON: run `msprof --export=on --summary-format=csv` on it"
    if any(path.glob("PROF_*")) or any(path.glob("*/PROF_*")) or path.name.startswith("PROF_"):
        return (
            "the raw data is not parsed yet: run `torch_npu.profiler.profiler.analyse(path)` "
            "or `msprof --export=on --output=<PROF folder>`"
        )
    return "expected a kernel_details.csv, an op_summary*.csv or a profiler .db in or below it"
