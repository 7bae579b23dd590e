"""`record_dataflow`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.writing import write_atomically
from pytest_fusionscope.dataflow.recording.file import DEFAULT_NAME, as_bytes


def record_dataflow(path: str | os.PathLike[str] = DEFAULT_NAME) -> AbstractContextManager[None]:
    """Note which operator feeds which while one step runs, and write that to `path` if the step ends well."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FusionscopeError(f"{path!r} is not a path; name the file to write, such as {DEFAULT_NAME}")
    if (target := Path(path).expanduser().absolute()).is_dir():
        raise FusionscopeError(f"{path} is a folder; name the file to write, such as {DEFAULT_NAME}")
    return recording_to(target, sys._getframe(1))


@contextmanager
def recording_to(path: Path, caller: FrameType, *, may_be_empty: bool = False) -> Iterator[None]:
    try:
        from pytest_fusionscope.dataflow.recording.mode import Recorder
    except ImportError as error:
        raise FusionscopeError(
            f"record_dataflow needs torch 2.3 or later ({error}); "
            "run `pip install torch`. A CPU build is enough"
        ) from error
    recorder = Recorder(caller)
    with recorder.running():
        yield
    recording = recorder.result()
    if not recording.operators and may_be_empty:  # as when a step only replays a graph
        return
    if not recording.operators:
        raise FusionscopeError(
            f"no torch operator ran inside record_dataflow, so {path.name} was not written; "
            "run the step inside the `with` block, on the same thread"
        )
    write_atomically(path, as_bytes(recording))
