"""`collect`."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from pytest_fusionscope.api.recordings import recording_to
from pytest_fusionscope.base import collected
from pytest_fusionscope.base.collected import Collected, read_collected
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.dataflow.recording.file import DEFAULT_NAME


def collect(
    step: Callable[[], object],
    folder: str | os.PathLike[str],
    steps: int = 5,
    *,
    warmup: int = 2,
    device: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Profile `step`, record its dataflow, and time it without the profiler. Returns the capture's folder.

    It calls `step` warmup + 2 * steps + 2 times. Each rank of a job writes in a folder of its own.
    """
    _check(step, folder, steps, warmup)
    try:
        from pytest_fusionscope.backends import profiling
    except ImportError as error:
        raise FusionscopeError(
            f"collect needs torch 2.3 or later ({error}); run `pip install torch`. A CPU build is enough"
        ) from error
    if device not in (None, *profiling.DEVICES):
        raise FusionscopeError(f"device must be one of {', '.join(profiling.DEVICES)}, not {device!r}")
    target = Path(folder).expanduser().absolute()
    if (rank := profiling.rank()) is not None:
        target /= f"rank{rank}"
    earlier = _to_replace(target, overwrite=overwrite)
    # It is hidden from every reader until the step has ended well, and an earlier capture stays until then.
    with _scratch_in(target) as scratch:
        for _ in range(warmup):
            step()
        device = device or profiling.device_in_use()
        run, new = profiling.synchronised(step, device), Path(scratch, "new")
        new.mkdir()
        unprofiled_us, system_share = profiling.timed(run, steps)
        system_share = max(system_share, profiling.profile(run, steps, device, new))
        # Some profilers make a folder for each run, and a recording is looked for in there.
        home = next((entry for entry in new.iterdir() if entry.is_dir()), new)
        with recording_to(home / DEFAULT_NAME, sys._getframe(0), may_be_empty=True):
            step()
        if device == "cpu" and not (home / DEFAULT_NAME).exists():
            raise FusionscopeError(
                "the step ran no torch operator on this thread, so there is nothing to analyse"
            )
        written = sorted(entry.name for entry in new.iterdir())
        note = Collected(collected.COLLECTED_SCHEMA, device, unprofiled_us, round(system_share, 3), written)
        (new / collected.NAME).write_bytes(msgspec.json.format(msgspec.json.encode(note)) + b"\n")
        for entry in earlier:
            entry.rename(Path(scratch, f"old {entry.name}"))
        for entry in list(new.iterdir()):
            entry.rename(target / entry.name)
    return target


def _check(step: object, folder: object, steps: object, warmup: object) -> None:
    if not callable(step):
        raise FusionscopeError(
            f"step must be a function that runs one step, such as `lambda: model(batch)`, "
            f"not a {type(step).__name__}"
        )
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise FusionscopeError(f"{folder!r} is not a path; name the folder to write, such as profiles/before")
    for name, count in (("steps", steps), ("warmup", warmup)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise FusionscopeError(f"{name} must be a whole number of 1 or more, not {count!r}")


def _to_replace(folder: Path, *, overwrite: bool) -> list[Path]:
    """Only what an earlier call wrote is ever replaced."""
    present = [entry for entry in folder.glob("*") if not entry.name.startswith(".")]
    note = read_collected(folder)
    ours = (collected.NAME, *note.written) if note else ()
    if others := sorted(entry.name for entry in present if entry.name not in ours):
        raise FusionscopeError(
            f"{folder} holds {others[0]}, which collect did not write; name a new or an empty folder"
        )
    if present and not overwrite:
        raise FusionscopeError(
            f"{folder} holds a capture already; name another folder, or pass overwrite=True"
        )
    return present


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".collecting-", dir=folder)
    except OSError as error:
        raise FusionscopeError(f"{folder}: cannot write there: {error.strerror}") from error
