"""From a plan to the files of its tasks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_fusionscope.analysis.allocation import Pool
from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.pipeline import Workings, work_out
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.fields import Result
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.dataflow.recording.file import RECORDING_SCHEMA, RecordingFile
from pytest_fusionscope.tasks.folder import write_folder
from pytest_fusionscope.tasks.names import task_files, variant_file, why_no_task
from pytest_fusionscope.tasks.sites import Occurrence, occurrences
from pytest_fusionscope.tasks.source import task_source
from pytest_fusionscope.tasks.variants import Variant, from_the_capture

if TYPE_CHECKING:
    from pytest_fusionscope.tasks.recorded_variants import RecordedVariants

_NO_RECORDING = "the capture has no recording. A recording would supply the reference: see record_dataflow"
_NO_FIT = (
    "the recording does not fit the capture. A recording of the profiled step would supply the reference"
)
_UNEXPLAINED = "the recording lacks some of these kernels, or has them at other shapes"


class Task(Result, frozen=True, kw_only=True):
    title: str
    kind: ItemKind
    # Of its heaviest sites. None if the item cannot be a program.
    file: str | None
    # Why there is no file, or what that file lacks.
    reason: str | None = None
    has_reference: bool = False
    # For sites that need other code.
    more_files: tuple[str, ...] = ()


class Written(Result, frozen=True, kw_only=True):
    capture: str
    tasks: tuple[Task, ...]
    # Edited files that were left alone, the new versions beside some of them, and tasks of another plan.
    kept: tuple[str, ...]
    new_versions: tuple[str, ...]
    stale: tuple[str, ...]


class TaskWriter:
    def __init__(
        self, workings: Workings, configuration: Configuration, import_vendor: Callable[[str], Any]
    ) -> None:
        self._workings, self._configuration, self._import_vendor = workings, configuration, import_vendor
        self._libraries = workings.capture.backend.libraries
        self._steps = workings.analysis.step.count if workings.analysis.step else 1

    def write(self, folder: Path) -> Written:
        plan, tasks, sources = self._workings.analysis.plan, [], {}
        for item, pool, name in zip(plan, self.pools, task_files(plan), strict=True):
            if name is None:
                tasks.append(Task(title=item.title, kind=item.kind, file=None, reason=why_no_task(item)))
                continue
            variants = self.variants(pool)
            names = [variant_file(name, number) for number in range(1, len(variants) + 1)]
            time_us = sum(each.time_us for each in variants) or 1.0
            for own, variant in zip(names, variants, strict=True):
                others = [each for each in names if each != own]
                sources[own] = task_source(item, variant, variant.time_us / time_us, others, self._libraries)
            tasks.append(_task(item, variants[0], [str(folder / each) for each in names]))
        kept, stale = write_folder(folder, sources)
        return Written(
            capture=self._workings.analysis.id,
            tasks=tuple(tasks),
            kept=tuple(str(folder / name) for name in kept),
            new_versions=tuple(str(path) for path in kept.values() if path),
            stale=tuple(map(str, stale)),
        )

    @cached_property
    def pools(self) -> list[Pool]:
        """Each item's proposals. With schema 1, snippets are bound anew, once its arguments have names."""
        workings, recording = self._workings, self._workings.recording
        if recording is None or recording.schema > 1:
            return list(workings.pools)
        file = RecordingFile(RECORDING_SCHEMA, recording.file.places, list(self.recorded.memory.operators))
        recordings = self._configuration.recordings.of_another(recording.name, file)
        again = work_out(workings.capture, replace(self._configuration, recordings=recordings))
        bound = {
            (item.title, item.row_matrix.tobytes()): pool
            for item, pool in zip(again.analysis.plan, again.pools, strict=True)
        }
        items = zip(workings.analysis.plan, workings.pools, strict=True)
        return [bound.get((item.title, item.row_matrix.tobytes()), pool) for item, pool in items]

    def variants(self, pool: Pool) -> list[Variant]:
        """Those with a reference first, and of those the heaviest."""
        capture, aligned_pct = self._workings.capture, self._workings.analysis.aligned_pct
        found = list(occurrences(capture, pool, self._steps))
        failed: dict[str, list[Occurrence]] = defaultdict(list)
        for each in (each for each in found if not each.is_recorded):
            failed[_UNEXPLAINED if aligned_pct else _NO_RECORDING if aligned_pct is None else _NO_FIT].append(
                each
            )
        recorded = [each for each in found if each.is_recorded]
        variants = list(self.recorded.of(recorded, failed)) if recorded else []
        variants += from_the_capture(capture, failed, self._steps)
        return sorted(variants, key=lambda each: (each.reference is None, -each.time_us))

    @cached_property
    def recorded(self) -> RecordedVariants:
        try:
            from pytest_fusionscope.tasks.recorded_variants import RecordedVariants
        except ImportError as error:
            raise FusionscopeError(
                f"writing a reference from a recording needs torch 2.3 or later ({error}); "
                "run `pip install torch`. A CPU build is enough"
            ) from error
        recording = self._workings.recording
        assert recording
        # Importing a library may patch others, so only those that the plan calls are loaded.
        snippets = "".join(item.snippet for item in self._workings.analysis.plan)
        needed = [name for at, name in enumerate(self._libraries) if at == 0 or name in snippets]
        modules = {name: self._import_vendor(name) for name in needed}
        return RecordedVariants(recording.operators, recording.schema, modules)


def _task(item: Item, first: Variant, files: Sequence[str]) -> Task:
    lacks = {
        "no reference": first.no_reference,
        "no candidate": first.no_candidate,
        "no check": first.no_comparison,
    }
    return Task(
        title=item.title,
        kind=item.kind,
        file=files[0],
        reason=next((f"{what}: {why}" for what, why in lacks.items() if why), None),
        has_reference=first.reference is not None,
        more_files=tuple(files[1:]),
    )
