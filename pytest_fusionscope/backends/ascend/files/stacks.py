"""Join kernels to the Python frames and modules that launched them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_fusionscope.backends.ascend.files.host_events import HostEvents, Moment, from_database, from_trace
from pytest_fusionscope.backends.ascend.files.run_info import settings_in
from pytest_fusionscope.base.origins import Origin, is_model_file, model_frames
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.model import Capture


def read_origins(capture: Capture, rows: Iterable[int], progress: Progress) -> dict[int, Origin]:
    """Origins of the given capture positions, where the run recorded them."""
    if not _may_have_stacks(capture.root):
        return {}
    start_ns = capture.recorded.table.start_ns[capture.stand_ins.source if capture.stand_ins else slice(None)]
    starts = {row: int(start_ns[row]) for row in rows}
    folder = capture.files[0].parent
    databases = (
        capture.files if capture.files[0].suffix == ".db" else sorted(folder.glob("ascend_pytorch*.db"))
    )
    if databases:
        events = from_database(databases[0], set(starts.values()))
    elif trace := next(iter(sorted(folder.glob("trace_view.json*"))), None):
        events = from_trace(trace, set(starts.values()), progress)
    else:
        return {}
    by_thread: list[list[Any]] = [*events.modules.values(), *events.backward.values()]
    for spans in by_thread:
        spans.sort(key=lambda span: (span[0], -span[1]))
    origins = {row: _origin(events, events.launches[s]) for row, s in starts.items() if s in events.launches}
    return {row: origin for row, origin in origins.items() if origin.frames or origin.module}


def _may_have_stacks(root: Path) -> bool:
    """A trace reaches gigabytes, so it is skipped when the run says that it recorded no Python events."""
    settings = settings_in(root)
    return settings.get("with_stack") != "False" or settings.get("with_modules") == "True"


def _enclosing(
    spans: Mapping[object, list[tuple[int, int, Any]]], moment: Moment
) -> tuple[int, int, Any] | None:
    own = spans.get(moment.thread, [])
    latest = bisect_right(own, moment.ns, key=lambda span: span[0])
    return next((own[at] for at in range(latest - 1, -1, -1) if own[at][1] >= moment.ns), None)


def _origin(events: HostEvents, launch: Moment) -> Origin:
    backward = None if events.stacks.get(launch) else _enclosing(events.backward, launch)
    moment = backward[2] if backward else launch
    stack = [text.strip() for text in events.stacks.get(moment, ()) if "): " in text]
    own = model_frames(stack)
    module = _enclosing(events.modules, moment)
    direct = own and not backward and is_model_file(stack[0])
    return Origin(own, module[2] if module else None, (own[:-1], own[-1][:2], module) if direct else None)
