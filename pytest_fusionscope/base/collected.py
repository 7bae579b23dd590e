"""The note that `collect` leaves beside a capture."""

from __future__ import annotations

from pathlib import Path

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json

NAME = "fusion_collected.json"
COLLECTED_SCHEMA = 1
# Kernels that outlast a step without the profiler by less than this show only what moves between runs.
SLOWER_WHEN_PROFILED = 1.25


class Collected(msgspec.Struct):
    schema: int
    # cpu, cuda or npu. ROCm is cuda to torch.
    device: str
    # The time of each of some steps that ran without the profiler.
    unprofiled_us: list[float]
    # The operating system's share of their CPU time, or of the profiled steps' if that is more.
    system_share: float
    # The files and folders that were written beside this note.
    written: list[str]


def collected_beside(file: Path) -> Collected | None:
    """The note that lists this file, or a folder above it. One that cannot be read says nothing."""
    for entry in (file, *file.parents[:2]):
        if (note := read_collected(entry.parent)) and entry.name in note.written:
            return note
    return None


def read_collected(folder: Path) -> Collected | None:
    try:
        note = msgspec.convert(read_json(folder / NAME), Collected)
    except (FusionscopeError, msgspec.ValidationError):
        return None
    return note if note.schema == COLLECTED_SCHEMA else None
