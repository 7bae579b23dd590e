"""The index arithmetic of a block that wraps round.

A repeating block is a ring, cut open into a line. A position past either end of the line lies in the
next or the previous repeat.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.table import Integers


class Ring(NamedTuple):
    length: int
    # The block position at which the line starts.
    opening: int = 0

    def fold(self, position: int) -> int:
        """The same kernel, in the line's own repeat."""
        return position % self.length

    def folded(self, positions: Iterable[int]) -> set[int]:
        return {position % self.length for position in positions}

    def in_block(self, positions: Iterable[int]) -> list[int]:
        return [(position + self.opening) % self.length for position in positions]

    def in_line(self, block_position: int) -> int:
        return (block_position - self.opening) % self.length

    def wraps(self, members: Sequence[int]) -> bool:
        """Whether they run past the block's end, and so occur only where another repeat follows."""
        return (members[0] + self.opening) // self.length != (members[-1] + self.opening) // self.length

    def repeats_and_columns(self, sites: Sequence[Sequence[int]]) -> tuple[Integers, Integers]:
        """For each member, its repeat counted from its site's first member, and its block position."""
        repeat, column = np.divmod(np.array(sites) + self.opening, self.length)
        return repeat - repeat[:, :1], column

    def cuts_crossed(self, spans: Iterable[tuple[int, int]]) -> list[int]:
        """For the cut just before each position, how many spans cross it. A span may leave the line."""
        change = np.zeros(3 * self.length + 1, np.int64)
        for first, last in spans:
            change[first + self.length + 1] += 1
            change[last + self.length + 1] -= 1
        return list(np.cumsum(change)[:-1].reshape(3, self.length).sum(axis=0).tolist())
