"""Theory and the probe, for their commands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.backends.torch_device import torch_device
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text
from pytest_fusionscope.base.peaks import PEAKS_NEEDED, load_peaks
from pytest_fusionscope.base.text import as_lines
from pytest_fusionscope.base.writing import write_atomically
from pytest_fusionscope.benefit.probe import probe
from pytest_fusionscope.benefit.theory import TheorySummary, capture_theory, summary_of
from pytest_fusionscope.report.documents import document_text
from pytest_fusionscope.report.terminal import theory_lines
from pytest_fusionscope.report.theory_csv import write_theory_csv


@dataclass(frozen=True)
class TheoryResult:
    captures: Sequence[TheorySummary]

    def json_text(self) -> str:
        return document_text({"captures": self.captures})

    def __str__(self) -> str:
        return as_lines(line for capture in self.captures for line in theory_lines(capture))


def theory(workspace: Workspace, path: Path, out: Path | None) -> TheoryResult:
    peaks = load_peaks(workspace.settings)
    if peaks is None:
        raise FusionscopeError(PEAKS_NEEDED)
    source, *others = workspace.sources(path)
    if out and others:
        raise FusionscopeError(f"{path} holds {len(others) + 1} runs, and one CSV takes one; name its folder")
    if out and out.resolve() in [file.resolve() for file in (*source.files, *source.counter_files)]:
        raise FusionscopeError(f"{out} is the capture itself; write the theory to another file")
    captures = workspace.captures(path)
    theories = [capture_theory(capture, peaks) for capture in captures]
    if out:
        write_theory_csv(theories, source.backend.saved_rows(source, captures), out)
    return TheoryResult(list(map(summary_of, theories)))


def measure_peaks(
    device: str | None, out: Path, max_bw_gbps: float | None, max_tflops: float | None
) -> dict[str, Any]:
    """Write a peak file, and return its content."""
    for flag, limit in (("--max-bw-gbps", max_bw_gbps), ("--max-tflops", max_tflops)):
        if limit is not None and not limit > 0:
            raise FusionscopeError(f"{flag} must be a number above 0, not {limit}")
    peaks = probe(torch_device(device), max_bw_gbps, max_tflops)
    write_atomically(out, json_text(peaks))
    return peaks
