"""The recording that goes with a capture, if there is one, and how well it fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pytest_fusionscope.base.collected import collected_beside
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.validation import LaterSchemaError
from pytest_fusionscope.capture.blocks import Block, find_blocks
from pytest_fusionscope.capture.kernels import median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.dataflow.link_source import Clues
from pytest_fusionscope.dataflow.recording.explaining import Explainer, Part
from pytest_fusionscope.dataflow.recording.file import DEFAULT_NAME, RecordingFile, read_recording
from pytest_fusionscope.dataflow.recording.launches import Recording


@dataclass(frozen=True)
class Evidenced:
    clues: Clues
    # None without a recording that can be read.
    aligned_pct: float | None = None
    findings: tuple[Finding, ...] = ()


class _NamedFile(NamedTuple):
    name: str
    file: RecordingFile


class Recordings:
    def __init__(self, clues: Clues, named: str | None) -> None:
        """A file that the user names must be a recording. One that lies in a run's folder only warns."""
        self._clues = clues
        self._named = _read(Path(named).expanduser(), LaterSchemaError) if named else None
        self._answers: WeakKeyDictionary[Capture, Evidenced] = WeakKeyDictionary()

    def beside_each_capture(self) -> Recordings:
        """Without the one that the user named."""
        return Recordings(self._clues, None) if self._named else self

    def of_another(self, name: str, file: RecordingFile) -> Recordings:
        """The same evidence, but for the recording."""
        other = Recordings(self._clues, None)
        other._named = _NamedFile(name, file)
        return other

    def for_capture(self, capture: Capture, parts: Sequence[Part] | None = None) -> Evidenced:
        """`parts` are the capture's blocks, from a caller that has them already."""
        if capture not in self._answers:
            self._answers[capture] = self._evidenced(capture, parts)
        return self._answers[capture]

    def _evidenced(self, capture: Capture, parts: Sequence[Part] | None) -> Evidenced:
        beside = (folder / DEFAULT_NAME for folder in (capture.files[0].parent, capture.root))
        found = self._named or next((_read(path, FusionscopeError) for path in beside if path.exists()), None)
        if not isinstance(found, _NamedFile):
            return Evidenced(self._clues, None, (found,) if found else ())
        blocks = parts or [part_of(capture, block) for block in find_blocks(capture)]
        beside_the_blocks = int((capture.warm & ~capture.communication & ~capture.on_critical_stream).sum())
        kernels = sum(len(part.kernels) * part.repeats for part in blocks) + beside_the_blocks
        fits = ((each, each.fit(blocks, kernels)) for each in self._explainers(capture, found))
        explainer, fit = max(fits, key=lambda each: each[1].aligned_pct)
        return Evidenced(replace(self._clues, explainer=explainer if fit.aligned_pct else None), *fit)

    def _explainers(self, capture: Capture, found: _NamedFile) -> Iterator[Explainer]:
        """Code under torch.compile may have been fused, or run as it stands, as some of its backends do."""
        is_collected = not self._named and collected_beside(capture.files[0]) is not None
        as_recorded = capture.backend.runs_as_recorded
        for compiles in (True, False) if any(place.compiled for place in found.file.places) else (False,):
            recording = Recording(*found, runs_as_recorded=as_recorded, compiles=compiles)
            yield Explainer(recording, trains=capture.trains, is_collected=is_collected)


def part_of(capture: Capture, block: Block) -> Part:
    return Part(median_kernels(capture, block.rows), bool(block.continues.any()), len(block.rows))


def _read(path: Path, forgiven: type[FusionscopeError]) -> _NamedFile | Finding:
    try:
        return _NamedFile(path.name, read_recording(path))
    except forgiven as error:
        reason = str(error).replace(str(path), path.name)  # reports hold no machine's path
        return warning("dataflow-unreadable", f"{reason}. Until then, links are inferred from shapes")
