"""The note that `collect` leaves beside a capture."""

from __future__ import annotations

from pathlib import Path

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json

NAME = "fusion_collected.json"
COLLECTED_SCHEMA = 1


class Collected(msgspec.Struct):
    schema: int
    # cpu, cuda or npu. ROCm is cuda to torch.
    device: str
    # The time of each of some steps that ran without the profiler.
    unprofiled_us: list[float]
    # Of their CPU time, the share that the operating system took.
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
