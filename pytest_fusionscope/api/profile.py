"""The captures under one folder, for a test run. Each is read and analysed once, when first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from pytest_fusionscope.analysis.pipeline import Workings
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.chains import Scope
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.reviews import ReviewResult, review_in
from pytest_fusionscope.api.workspace import Capture, Workspace
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture.sources import matching_ids, walk

__all__ = ["Analysis", "CaptureReading", "Profile", "from_wire", "to_wire"]

T = TypeVar("T")


def to_wire(value: Any) -> bytes:
    """Every field and every digit, for another process."""
    return msgspec.msgpack.encode(value, enc_hook=lambda numbers: numbers.tolist())


def from_wire(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, rows: np.array(rows, np.int64))


class CaptureReading(msgspec.Struct, frozen=True):
    """One capture's analysis, which workers exchange in place of the capture."""

    # Its run's place in `Profile.sources`.
    source: int
    report: Analysis
    readable: bool = True

    def brief(self) -> CaptureReading:
        """Enough to collect tests from."""
        blocks = tuple(
            replace(
                block,
                units=tuple(replace(unit, row_matrix=unit.row_matrix[:1], sites=()) for unit in block.units),
                refusals=(),
                timeline=(),
            )
            for block in self.report.blocks
        )
        return replace(self, report=replace(self.report, blocks=blocks, plan=()))


class Profile:
    """Public: `len`, iteration, indexing by position or id, and `ids`."""

    def __init__(
        self, path: Path, workspace: Workspace, survey: Callable[[Profile], list[CaptureReading]]
    ) -> None:
        """`survey` reads every run, or under xdist its own share, and learns of the rest."""
        _ = workspace.configuration  # a bad setting is the caller's error, not each capture's
        self.path = path
        self.workspace = workspace
        self.sources = workspace.sources(path)
        self._survey = survey
        self._captures: dict[int, list[Capture]] = {}
        self._worked_out: dict[str, Workings] = {}
        self._guards: dict[str, Guard] = {}
        self._reviews: dict[object, ReviewResult] = {}

    @cached_property
    def readings(self) -> dict[str, CaptureReading]:
        return {reading.report.id: reading for reading in self._survey(self)}

    @property
    def ids(self) -> list[str]:
        return list(self.readings)

    def __len__(self) -> int:
        return len(self.readings)

    def __iter__(self) -> Iterator[Capture]:
        return (self[capture_id] for capture_id in self.readings)

    def __getitem__(self, key: int | str) -> Capture:
        reading = self.readings[self.ids[key] if isinstance(key, int) else key]
        if not reading.readable:
            raise FusionscopeError(reading.report.error)
        return next(capture for capture in self._loaded(reading.source) if capture.id == reading.report.id)

    def _loaded(self, index: int) -> list[Capture]:
        if index not in self._captures:
            self._captures[index] = self.workspace.read(self.sources[index])
        return self._captures[index]

    def _workings(self, capture: Capture) -> Workings:
        if capture.id not in self._worked_out:
            self._worked_out[capture.id] = self.workspace.workings(capture)
        return self._worked_out[capture.id]

    def read(self, index: int) -> Iterator[CaptureReading]:
        """Analyse one run. A fault becomes that capture's error, and the others are still read."""
        try:
            captures = self._loaded(index)
        except FusionscopeError as error:
            yield CaptureReading(index, Analysis(id=self.sources[index].id, error=str(error)), readable=False)
            return
        for capture in captures:
            try:
                yield CaptureReading(index, self._workings(capture).analysis.portable())
            except FusionscopeError as error:
                yield CaptureReading(index, Analysis(id=capture.id, error=str(error)))

    def scope(self, capture_id: str) -> Scope:
        return Scope(self._workings(self[capture_id]))

    def guard(self, capture_id: str) -> Guard:
        if capture_id not in self._guards:
            self._guards[capture_id] = Guard(self.workspace, self[capture_id])
        return self._guards[capture_id]

    def review(
        self, before: str | Sequence[str], after: str | Sequence[str], replaced: str | None, fused: str | None
    ) -> ReviewResult:
        """Tests that name the same arms share one comparison."""
        key = tuple(self.matching(before)), tuple(self.matching(after)), replaced, fused
        if key not in self._reviews:
            self._reviews[key] = review_in(self.workspace, self.arm(before), self.arm(after), replaced, fused)
        return self._reviews[key]

    def scope_files(self) -> list[Path]:
        return (
            [path for path in walk(self.path) if path.name == "fusion_scope.md"] if self.path.is_dir() else []
        )

    def matching(self, globs: str | Sequence[str]) -> list[str]:
        found = []
        for glob in [globs] if isinstance(globs, str) else globs or [""]:
            if not (ids := matching_ids(self.ids, glob)):
                raise FusionscopeError(
                    f"no capture matches {glob!r}; the ids under {self.path} are {', '.join(self.ids[:40])}"
                )
            found += ids
        return list(dict.fromkeys(found))

    def arm(self, globs: str | Sequence[str]) -> list[Capture]:
        return [self[capture_id] for capture_id in self.matching(globs)]
