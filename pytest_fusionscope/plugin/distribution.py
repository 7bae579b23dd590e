"""Spread captures over pytest-xdist workers.

Every worker must collect the same tests, and there is one per unit, so collection needs every analysis.
Each worker therefore reads only its share and swaps digests through the controller, over an execnet
channel that also reaches remote workers. Tests then go to the worker that holds their capture.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from pytest_fusionscope.report.digest import Reports
from pytest_fusionscope.report.scope_json import Json

_INPUT_KEY = "fusionscope"
Read = Iterable[tuple[Json, Reports]]


@dataclass
class Findings:
    """What the closing summary and the written reports are made from."""

    by_id: dict[str, Json] = field(default_factory=dict)
    reports: dict[str, Reports] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)

    def add(self, read: Read) -> None:
        for digest, reports in read:
            self.by_id[digest["id"]], self.reports[digest["id"]] = digest, reports

    @property
    def digests(self) -> list[Json]:
        return sorted(self.by_id.values(), key=lambda digest: digest["source"])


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

    def share(self, read: Read) -> None:
        self.channel.send(json.dumps({"read": read}))

    def exchange(self, read: Read) -> list[Json]:
        self.share(read)
        return list(json.loads(self.channel.receive()))

    def announce(self, sources: Mapping[str, int], stale: list[str]) -> None:
        owners = {nodeid: source % self.count for nodeid, source in sources.items()}
        self.channel.send(json.dumps({"owners": owners, "stale": stale}))

    def close(self) -> None:
        self.channel.close()


class Controller:
    def __init__(self, found: Findings) -> None:
        self._found = found
        self._lock = threading.Lock()  # execnet calls back on one thread per worker
        self._nodes: list[Any] = []
        self._expected = 0
        self._heard: set[int] = set()
        self._answered: set[int] = set()
        self._channels: dict[int, Any] = {}
        self._owners: dict[str, int] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        index, channel = len(self._nodes), node.gateway.newchannel()
        self._nodes.append(node)
        self._channels[index], self._expected = channel, node.workerinput["workercount"]
        node.workerinput[_INPUT_KEY] = (channel, index, self._expected)
        channel.setcallback(partial(self._receive, index), endmarker=None)

    def _receive(self, index: int, text: str | None) -> None:
        """`text` is None when the worker is gone, so that the others never wait for it."""
        message = json.loads(text) if text else {}
        with self._lock:
            self._found.add(message.get("read", ()))
            self._found.stale.update(message.get("stale", ()))
            self._owners |= message.get("owners", {})
            self._heard.add(index)
            if self._heard.issuperset(range(self._expected)):
                for waiting in self._heard - self._answered:
                    self._answered.add(waiting)
                    with suppress(OSError):
                        self._channels[waiting].send(json.dumps(self._found.digests))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load":
            return None
        from pytest_fusionscope.plugin.scheduling import OwnerScheduling

        return OwnerScheduling(config, log, self._owner_of)

    def _owner_of(self, nodeid: str) -> Any:
        return self._nodes[self._owners[nodeid]] if nodeid in self._owners else None
