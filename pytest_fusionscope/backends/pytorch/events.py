"""A trace's events by their role, held by column."""

from __future__ import annotations

import re
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_fusionscope.backends.pytorch.aten import COMPOSITES, NO_WORK
from pytest_fusionscope.backends.pytorch.trace_file import read_parts
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.origins import is_model_file
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.table import Floats, Integers

MAX_EVENTS = 100_000_000
MODULE = "nn.Module: "
_LONGEST_US = 1e12  # eleven days
_LATEST_US = 2**62 / 1000
_DEVICE_KINDS = {
    "kernel": "kernel",
    "memcpy": "memcpy",
    "gpu_memcpy": "memcpy",
    "memset": "memset",
    "gpu_memset": "memset",
}
_OPERATOR = re.compile(r"(\w+)::(\w+)")
_COMPILED = re.compile(r"## Call CompiledFxGraph|Torch-Compiled Region|CompiledFunction(Backward)?$")

OPTIONS = ("with_stack", "with_flops", "record_shapes", "profile_memory")


class Role(Enum):
    DEVICE = "a kernel, a copy or a fill on a GPU"
    LAUNCH = "a call to the GPU's runtime or driver"
    OPERATOR = "an ATen operator that computes, as the recorder sees them"
    COMPOSITE = "an ATen operator that runs as other operators"
    CUSTOM = "an operator of another library"
    COMPILED = "code that torch.compile made"
    BACKWARD = "autograd's engine at work on one node"
    COLLECTIVE = "a collective on a CPU"
    STEP = "a ProfilerStep on the host"
    FRAME = "a call of the model's own Python code"


class Described(NamedTuple):
    """What many events have in common. The last four are an operator's, the first three of them as JSON."""

    name: str
    category: str
    shapes: bytes = b"null"
    types: bytes = b"null"
    values: bytes = b"null"
    stack: str = ""


class Events(NamedTuple):
    """`lane` is a thread or a stream, and `what` a description. Both count in the trace's own lists."""

    start_ns: Integers
    end_ns: Integers
    lane: Integers
    what: Integers
    correlation: Integers

    def take(self, index: Any) -> Events:
        return Events(*(column[index] for column in self))

    def joined(self, *others: Events) -> Events:
        return Events(*map(np.concatenate, zip(self, *others, strict=True)))


@dataclass
class Trace:
    events: dict[Role, Events] = field(default_factory=dict)
    descriptions: list[Described] = field(default_factory=list)
    # Each as its pid and its tid.
    lanes: list[tuple[int | str, int | str]] = field(default_factory=list)
    # The GPUs of the machine, whether or not they were used.
    devices: list[dict[str, Any]] = field(default_factory=list)
    # The Unix time from which `start_ns` counts.
    origin_ns: int = 0
    rank: int | None = None
    # The profiler's options that were on.
    options: set[str] = field(default_factory=set)


@lru_cache(maxsize=2**14)
def _role(category: str, name: str) -> Role | None:
    category = category.lower()
    if category in _DEVICE_KINDS:
        return Role.DEVICE
    if category in ("cuda_runtime", "cuda_driver", "runtime"):
        return Role.LAUNCH
    if category == "python_function":
        return Role.FRAME if name.startswith(MODULE) or is_model_file(name) else None
    if category not in ("cpu_op", "operator", "user_annotation"):
        return None
    if re.fullmatch(r"ProfilerStep#\d{1,15}", name):
        return Role.STEP
    if name.startswith("autograd::engine::evaluate_function"):
        return Role.BACKWARD
    if name.startswith("gloo:"):
        return Role.COLLECTIVE
    if _COMPILED.match(name):
        return Role.COMPILED
    operator = _OPERATOR.fullmatch(name)
    if not operator or category == "user_annotation" or operator[1].endswith(("c10d", "c10d_functional")):
        return None
    if operator[1] != "aten":
        return None if operator[1] == "profiler" else Role.CUSTOM
    if operator[2] in NO_WORK:
        return None
    return Role.COMPOSITE if operator[2] in COMPOSITES else Role.OPERATOR


def read_trace(path: Path, progress: Progress) -> Trace:
    trace = Trace()
    lanes: dict[tuple[int | str, int | str], int] = {}
    numbers: dict[Hashable, int] = {}
    roles: list[Role] = []
    times, codes = array("d"), array("q")
    for part in read_parts(path, progress):
        trace.devices += part.device_properties
        trace.origin_ns += part.base_time_nanoseconds
        trace.options.update(name for name in OPTIONS if getattr(part, name))
        if isinstance(part.distributed_info, dict) and isinstance(part.distributed_info.get("rank"), int):
            trace.rank = part.distributed_info["rank"]
        for event in part.trace_events:
            if event.ph != "X" or (role := _role(event.cat, event.name)) is None:
                continue
            given = event.args
            key: tuple[Any, ...] = (event.name, event.cat)
            if role is Role.OPERATOR or role is Role.CUSTOM:
                key += (bytes(given.shapes), bytes(given.types), bytes(given.values), given.stack)
            if (number := numbers.get(key)) is None:
                number = numbers[key] = len(roles)
                roles.append(role)
                trace.descriptions.append(Described(*key))
            times.fromlist([event.ts, event.dur])
            codes.fromlist([lanes.setdefault((event.pid, event.tid), len(lanes)), number, given.correlation])
        if len(times) > 2 * MAX_EVENTS:
            raise FusionscopeError(f"{path}: past the limit of {MAX_EVENTS:,} events; profile fewer steps")
    trace.lanes = list(lanes)
    start_us, duration_us = np.frombuffer(times).reshape(-1, 2).T
    lane, what, correlation = np.frombuffer(codes, np.int64).reshape(-1, 3).T
    role_of = np.array([list(Role).index(role) for role in roles], np.int8)[what]
    # A launch or a frame that was still open when the profiler stopped may have any length.
    is_timed = (start_us >= 0) & (start_us < _LATEST_US) & (duration_us >= 0) & (duration_us < _LONGEST_US)
    is_work = np.isin(role_of, [list(Role).index(role) for role in (Role.DEVICE, Role.OPERATOR)])
    if (untimed := is_work & ~is_timed).any():
        name = trace.descriptions[what[untimed.argmax()]].name[:80]
        raise FusionscopeError(f"{path}: an event {name!r} has no valid ts or dur; profile again")
    first_us = int(start_us[is_timed].min()) if is_timed.any() else 0
    trace.origin_ns += 1000 * first_us
    for number, role in enumerate(Role):
        rows = np.flatnonzero((role_of == number) & is_timed)
        start_ns = _nanoseconds(start_us[rows] - first_us)
        end_ns = start_ns + _nanoseconds(duration_us[rows])
        trace.events[role] = Events(start_ns, end_ns, lane[rows], what[rows], correlation[rows])
    return trace


def _nanoseconds(microseconds: Floats) -> Integers:
    return np.asarray(np.rint(microseconds * 1000).astype(np.int64))


def device_kind(event: Described) -> str:
    """kernel, memcpy or memset."""
    return _DEVICE_KINDS[event.category.lower()]
