"""xdist's load scheduling, except that a test of a capture goes to the worker that read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling


class OwnerScheduling(LoadScheduling):  # type: ignore[misc]
    collection: list[str] | None
    maxschedchunk: int | None

    def __init__(self, config: pytest.Config, log: Any, owner_of: Callable[[str], Any]) -> None:
        super().__init__(config, log)
        self._owner_of = owner_of

    def schedule(self) -> None:
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = next(iter(self.node2collection.values()))
            self.maxschedchunk = self.maxschedchunk or len(self.collection or ())
            owners = [self._owner_of(nodeid) for nodeid in self.collection or ()]
            self.pending[:] = [index for index, owner in enumerate(owners) if owner not in self.node2pending]
            for node, queue in self.node2pending.items():
                if own := [index for index, owner in enumerate(owners) if owner is node]:
                    queue.extend(own)
                    node.send_runtest_some(own)
        super().schedule()  # with a collection in place, this only tops each worker up
        if not self.pending:
            for node in self.nodes:
                node.shutdown()
