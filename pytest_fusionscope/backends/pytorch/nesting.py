"""Which events of a thread enclose which."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.backends.pytorch.events import Events
from pytest_fusionscope.capture.table import Integers


def outer_first(events: Events) -> Events:
    """Thread by thread in order of start, each event before those inside it."""
    return events.take(np.lexsort((-events.end_ns, events.start_ns, events.lane)))


def parents(events: Events) -> Integers:
    """For events that are `outer_first`: the one that directly encloses each, or -1."""
    found: list[int] = []
    lanes, ends = events.lane.tolist(), events.end_ns.tolist()
    for index, start in enumerate(events.start_ns.tolist()):
        parent = index - 1
        while parent >= 0 and (lanes[parent] != lanes[index] or ends[parent] <= start):
            parent = found[parent]
        found.append(parent)
    return np.array(found, np.int64)


def outermost(events: Events) -> Events:
    events = outer_first(events)
    is_inside = np.zeros(len(events.lane), bool)
    for thread in _threads(events.lane):
        reach = np.maximum.accumulate(events.end_ns[thread])
        is_inside[thread][1:] = events.start_ns[thread][1:] < reach[:-1]
    return events.take(~is_inside)


def enclosing(events: Events, inner: Events, parent: Integers | None = None) -> Integers:
    """For each of `inner`, the innermost of the `outer_first` events in which it starts, or -1.

    `parent` is needed where those events nest.
    """
    found = np.full(len(inner.lane), -1)
    for thread in _threads(events.lane):
        asked = np.flatnonzero(inner.lane == events.lane[thread.start])
        before = np.searchsorted(events.start_ns[thread], inner.start_ns[asked], "right")
        found[asked] = np.where(before > 0, thread.start + before - 1, -1)
    waiting = np.flatnonzero(found >= 0)
    while len(waiting := waiting[events.end_ns[found[waiting]] < inner.start_ns[waiting]]):
        found[waiting] = -1 if parent is None else parent[found[waiting]]
        waiting = waiting[found[waiting] >= 0]
    return found


def _threads(lanes: Integers) -> list[slice]:
    edges = np.flatnonzero(np.diff(lanes, prepend=-1, append=-1)).tolist()
    return list(map(slice, edges, edges[1:]))
