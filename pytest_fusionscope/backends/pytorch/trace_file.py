"""Decode a Chrome trace a few megabytes at a time, so that memory does not grow with the file."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct, field

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.opening import opened

CHUNK_BYTES = 2 * 2**20
# Of one event, and of what stands before or after the events.
MAX_PART_BYTES = 64 * 2**20
EXPORT = "give the file that torch.profiler's export_chrome_trace or tensorboard_trace_handler wrote"

_EVENTS_BEGIN = re.compile(rb'"traceEvents"\s*:\s*\[')
_OPENING = b'{"traceEvents":['
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*(?=\{)")
# An object's end may lie inside a name or a nested list, so several are tried.
_ENDS_TRIED = 4
# The profiler writes these for the bandwidth of a copy that took no time, though JSON has no such numbers.
_NO_NUMBER = re.compile(rb'(?<=":) ?-?(?:inf|nan|NaN|Infinity)(?=\s*[,}])')
_ABSENT = Raw(b"null")


class Arguments(Struct, frozen=True, gc=False):
    # It is equal for a device event and the call that launched it.
    correlation: int = -1
    # They stay undecoded, since most operators repeat another's.
    shapes: Raw = field(default=_ABSENT, name="Input Dims")
    types: Raw = field(default=_ABSENT, name="Input type")
    values: Raw = field(default=_ABSENT, name="Concrete Inputs")
    # Traces from before 2022 have no events for Python's frames, but this.
    stack: str = field(default="", name="Call stack")


class Event(Struct, gc=False):
    """Times are in microseconds. For a device event, `pid` is its device and `tid` its stream."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = -1.0
    dur: float = -1.0
    args: Arguments = Arguments()


class Document(Struct, rename="camel"):
    """Some of a trace's events, and what stands before or after them."""

    trace_events: list[Event] = []
    device_properties: list[dict[str, Any]] = []
    base_time_nanoseconds: int = 0
    distributed_info: Any = None
    # The profiler writes those of its options that are on.
    with_stack: Any = field(default=None, name="with_stack")
    with_flops: Any = field(default=None, name="with_flops")
    record_shapes: Any = field(default=None, name="record_shapes")
    profile_memory: Any = field(default=None, name="profile_memory")


_decode_document = msgspec.json.Decoder(Document).decode


def read_parts(path: Path, progress: Progress) -> Iterator[Document]:
    size = path.stat().st_size
    with opened(path) as (content, raw):
        try:
            for part in _parts(path, content):
                yield part
                progress(path.name, raw.tell(), size)
        except RecursionError:
            raise FusionscopeError(f"{path}: nested past the limit of about 1,000 levels; {EXPORT}") from None
        except msgspec.ValidationError as error:
            raise FusionscopeError(f"{path}: not a trace of torch.profiler ({error}); {EXPORT}") from error


def _parts(path: Path, content: IO[bytes]) -> Iterator[Document]:
    pending = content.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
    is_an_object = pending.lstrip().startswith(b"{")
    while not (begin := _EVENTS_BEGIN.search(pending)):
        if not is_an_object or len(pending) > MAX_PART_BYTES or not (more := content.read(len(pending))):
            what = 'it has no "traceEvents"' if pending.strip() else "the file is empty"
            raise FusionscopeError(f"{path}: not a trace of torch.profiler: {what}; {EXPORT}")
        pending += more
    yield _whole(path, pending[: begin.end()] + b"]}")
    pending = pending[begin.end() :]
    # Doubling what is pending keeps the time linear where no event ends.
    while len(pending) <= MAX_PART_BYTES and (more := content.read(max(CHUNK_BYTES, len(pending)))):
        pending += more
        for end in _last_object_ends(pending):
            try:
                part = _decoded(b"".join((_OPENING, memoryview(pending)[: end.start() + 1], b"]}")))
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:
                continue
            yield part
            pending = pending[end.end() :]
            break
    if len(pending) > MAX_PART_BYTES:
        raise FusionscopeError(f"{path}: damaged, or one event is past the limit of 64 MiB; profile again")
    yield _whole(path, _OPENING + pending)


def _last_object_ends(text: bytes) -> list[re.Match[bytes]]:
    reach = 2**14
    while len(ends := list(_BETWEEN_OBJECTS.finditer(text, max(0, len(text) - reach)))) < _ENDS_TRIED:
        if reach >= len(text):
            break
        reach *= 16
    return ends[: -_ENDS_TRIED - 1 : -1]


def _decoded(text: bytes) -> Document:
    try:
        return _decode_document(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # A kernel's name may hold bytes that are no UTF-8.
        return _decode_document(_NO_NUMBER.sub(b"null", text).decode(errors="replace"))


def _whole(path: Path, text: bytes) -> Document:
    try:
        return _decoded(text)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        cause = (
            "is cut short"
            if "truncated" in str(error)
            else f"is damaged ({str(error).partition(' (byte')[0]})"
        )
        raise FusionscopeError(
            f"{path}: the trace {cause}; copy it again, "
            "or let export_chrome_trace finish before the process ends"
        ) from error
