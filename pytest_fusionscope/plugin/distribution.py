"""Spread captures over pytest-xdist workers.

Every worker must collect the same tests, and there is one per unit, so collection needs every analysis.
Each worker therefore reads only its share and swaps reports through the controller, over an execnet
channel that also reaches remote workers. Tests then go to the worker that holds their capture.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from pytest_fusionscope.api.profile import CaptureReading, from_wire, to_wire

_INPUT_KEY = "fusionscope"


@dataclass
class Gathered:
    """What the closing summary and the written reports are made from. Workers send theirs on."""

    by_id: dict[str, CaptureReading] = field(default_factory=dict)
    stale_records: set[str] = field(default_factory=set)
    # For each test of a capture, the index of the worker that read it.
    owners: dict[str, int] = field(default_factory=dict)

    def add(self, readings: Iterable[CaptureReading]) -> None:
        self.by_id |= {reading.report.id: reading for reading in readings}

    @property
    def readings(self) -> list[CaptureReading]:
        return sorted(self.by_id.values(), key=lambda reading: reading.source)


@dataclass(frozen=True)
class Worker:
    channel: Any
    index: int
    count: int

    @staticmethod
    def of(config: pytest.Config) -> Worker | None:
        given = getattr(config, "workerinput", {})
        return Worker(*given[_INPUT_KEY]) if _INPUT_KEY in given else None

    def owns(self, source: int) -> bool:
        return source % self.count == self.index

    def share(self, readings: Iterable[CaptureReading]) -> None:
        self.channel.send(to_wire(Gathered({reading.report.id: reading for reading in readings})))

    def exchange(self, readings: Iterable[CaptureReading]) -> list[CaptureReading]:
        self.share(readings)
        return from_wire(self.channel.receive(), list[CaptureReading])

    def announce(self, sources: Mapping[str, int], stale: list[str]) -> None:
        owners = {nodeid: source % self.count for nodeid, source in sources.items()}
        self.channel.send(to_wire(Gathered(stale_records=set(stale), owners=owners)))

    def close(self) -> None:
        self.channel.close()


class Controller:
    def __init__(self, found: Gathered) -> None:
        self._found = found
        self._lock = threading.Lock()  # execnet calls back on one thread per worker
        self._nodes: list[Any] = []
        self._expected = 0
        self._heard: set[int] = set()
        self._answered: set[int] = set()
        self._channels: dict[int, Any] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        index, channel = len(self._nodes), node.gateway.newchannel()
        self._nodes.append(node)
        self._channels[index], self._expected = channel, node.workerinput["workercount"]
        node.workerinput[_INPUT_KEY] = (channel, index, self._expected)
        channel.setcallback(partial(self._receive, index), endmarker=None)

    def _receive(self, index: int, data: bytes | None) -> None:
        """`data` is None when the worker is gone, so that the others never wait for it."""
        message = from_wire(data, Gathered) if data else Gathered()
        with self._lock:
            self._found.add(message.readings)
            self._found.stale_records |= message.stale_records
            self._found.owners |= message.owners
            self._heard.add(index)
            if self._heard.issuperset(range(self._expected)):
                for waiting in self._heard - self._answered:
                    self._answered.add(waiting)
                    with suppress(OSError):
                        self._channels[waiting].send(to_wire([each.brief() for each in self._found.readings]))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load":
            return None
        from pytest_fusionscope.plugin.scheduling import OwnerScheduling

        return OwnerScheduling(config, log, self._owner_of)

    def _owner_of(self, nodeid: str) -> Any:
        return self._nodes[self._found.owners[nodeid]] if nodeid in self._found.owners else None
