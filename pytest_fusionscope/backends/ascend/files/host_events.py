"""Read the host-side launches, call stacks and modules of a run, from its trace or its database."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from pytest_fusionscope.backends.ascend.files.database import listed, open_database
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.json_depth import DepthLimited
from pytest_fusionscope.capture.opening import opened

_MODULE_PREFIX = "nn.Module: "
_TORCH_OP, _PYTHON_FUNCTION = 50001, 50003
# A flow's id is its kernel's start in Unix nanoseconds, which lies above this.
_TIMESTAMP_IDS = 2**53


class Moment(NamedTuple):
    thread: object
    ns: int


@dataclass
class HostEvents:
    launches: dict[int, Moment] = field(default_factory=dict)  # by kernel start
    stacks: dict[Moment, list[str]] = field(default_factory=dict)  # innermost frame first
    modules: dict[object, list[tuple[int, int, str]]] = field(default_factory=lambda: defaultdict(list))
    # By thread: the start and end of a backward op, and the forward op that it belongs to.
    backward: dict[object, list[tuple[int, int, Moment]]] = field(default_factory=lambda: defaultdict(list))


def _events(path: Path, progress: Progress) -> Iterator[dict[str, Any]]:
    import ijson

    size = path.stat().st_size
    with opened(path) as (content, raw):
        prefix = "item" if content.read(64).lstrip().startswith(b"[") else "traceEvents.item"
        content.seek(0)
        try:
            for count, event in enumerate(ijson.items(DepthLimited(content, path.name), prefix)):
                if not count % 2**14:
                    progress(path.name, raw.tell(), size)
                yield event
        except ijson.JSONError as error:
            raise FusionscopeError(f"{path.name} is cut off or is not JSON") from error


def _moment(event: Mapping[str, Any]) -> Moment:
    return Moment((event.get("pid"), event.get("tid")), _ns(event["ts"]))


def _ns(microseconds: Any) -> int:
    value = Decimal(microseconds)
    if value.adjusted() > 20:  # 1e999999 would take seconds to become an integer
        raise ValueError(f"{value:.3} is no time")
    return int(value * 1000)


def _flow_id(given: Any) -> int:
    """MindSpore gives the kernel's start in microseconds, as a decimal string."""
    return _ns(given) if "." in str(given) else int(given)


def from_trace(path: Path, starts: set[int], progress: Progress) -> HostEvents:
    """Two streamed passes: the flows say which ops matter, then only those ops are kept."""
    events = HostEvents()
    senders: dict[int, Moment | None] = {}
    arrivals: dict[int, int] = {}
    pairs: dict[str, dict[int, Moment]] = {"s": {}, "f": {}}
    try:
        for event in _events(path, progress):
            category, phase = event.get("cat"), event.get("ph")
            if category == "async_npu":
                flow = _flow_id(event["id"])
                if phase == "f" and _ns(event["ts"]) in starts:
                    arrivals[_ns(event["ts"])] = flow
                elif phase == "s" and (flow in starts or flow < _TIMESTAMP_IDS):
                    # Kernels that start together share an id, and then neither launcher is certain.
                    senders[flow] = None if flow in senders else _moment(event)
            elif category == "fwdbwd" and phase in pairs:
                pairs[phase][event["id"]] = _moment(event)
            elif category == "python_function" and event["name"].startswith(_MODULE_PREFIX):
                thread, begin = _moment(event)
                name = event["name"].removeprefix(_MODULE_PREFIX)
                events.modules[thread].append((begin, begin + _ns(event["dur"]), name))
        events.launches = {start: sender for start, flow in arrivals.items() if (sender := senders.get(flow))}
        forward_of = {moment: pairs["s"][flow] for flow, moment in pairs["f"].items() if flow in pairs["s"]}
        wanted = {*events.launches.values(), *forward_of.values()}
        for event in _events(path, progress) if events.launches else ():
            if event.get("cat") != "cpu_op":
                continue
            moment = _moment(event)
            if moment in wanted and (stack := event.get("args", {}).get("Call stack")):
                events.stacks[moment] = stack.split(";")
            if moment in forward_of:
                events.backward[moment.thread].append(
                    (moment.ns, moment.ns + _ns(event["dur"]), forward_of[moment])
                )
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise FusionscopeError(f"{path.name} holds a malformed event ({error!r})") from error
    return events


def from_database(path: Path, starts: set[int]) -> HostEvents:
    events = HostEvents()
    with open_database(path) as db:
        if not all(db.fields(table) for table in ("PYTORCH_API", "CONNECTION_IDS", "TASK")):
            return events
        # One launch may start several kernels.
        kernels = defaultdict(list)
        for start, connection in db.query(
            f"SELECT startNs, connectionId FROM TASK WHERE startNs IN ({listed(starts)})"
        ):
            kernels[connection].append(int(start))
        launched: dict[int, list[int]] = defaultdict(list)
        for own_id, connection in db.query(
            f"SELECT id, connectionId FROM CONNECTION_IDS WHERE connectionId IN ({listed(kernels)})"
        ):
            launched[own_id] += kernels[connection]
        modules = (key for key, text in db.strings.items() if str(text).startswith(_MODULE_PREFIX))
        chains: dict[Moment, int] = {}
        forward: dict[int, tuple[Moment, int]] = {}
        backward = []
        for begin, end, thread, own_id, name, chain, kind, sequence, forward_thread in db.query(
            "SELECT startNs, endNs, globalTid, connectionId, name, callchainId, type, sequenceNumber, "
            f"fwdThreadId FROM PYTORCH_API WHERE type = {_PYTHON_FUNCTION} AND name IN ({listed(modules)}) "
            f"OR type = {_TORCH_OP} AND (sequenceNumber >= 0 OR connectionId IN ({listed(launched)}))"
        ):
            moment = Moment(thread, int(begin))
            if kind == _PYTHON_FUNCTION:
                events.modules[thread].append(
                    (moment.ns, int(end), db.text(name).removeprefix(_MODULE_PREFIX))
                )
            else:
                for start in launched.get(own_id, ()):
                    chains[moment] = chain
                    events.launches[start] = moment
                if sequence is not None and int(sequence) >= 0:
                    if forward_thread and int(forward_thread):
                        backward.append((moment, int(end), sequence))
                    elif sequence not in forward or forward[sequence][0].ns < moment.ns:
                        forward[sequence] = (moment, chain)
        times = sorted(moment.ns for moment in events.launches.values())
        for moment, end, sequence in backward:
            if sequence in forward and bisect_left(times, moment.ns) < bisect_right(times, end):
                events.backward[moment.thread].append((moment.ns, end, forward[sequence][0]))
                chains[forward[sequence][0]] = forward[sequence][1]
        frames: dict[int, list[str]] = {chain: [] for chain in chains.values() if chain is not None}
        if db.fields("PYTORCH_CALLCHAINS"):
            for chain, frame in db.query(
                f"SELECT id, stack FROM PYTORCH_CALLCHAINS WHERE id IN ({listed(frames)}) "
                "ORDER BY id, stackDepth"
            ):
                frames[chain].append(db.text(frame))
        events.stacks = {moment: frames[chain] for moment, chain in chains.items() if chain in frames}
    return events
