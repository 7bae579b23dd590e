"""The reference fp32 pairwise sum, and its cut into subtrees that cores can sum apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Split = Callable[[int], int]
LEAF = 128


def half(length: int) -> int:
    return length // 2


def _middle(start: int, end: int, split: Split) -> int:
    left = split(end - start)
    if not 0 < left < end - start:
        raise ValueError(f"split({end - start}) gave {left}; it must leave elements on both sides")
    return start + left


def tree_sum(values: ArrayLike, *, leaf: int = LEAF, split: Split = half) -> NDArray[np.float32]:
    """Sum the last axis in fp32. A node of more than `leaf` elements splits; a leaf sums in order."""
    if leaf < 1:
        raise ValueError(f"leaf must be 1 or more, not {leaf}")
    data = np.asarray(values).astype(np.float32)

    def node(start: int, end: int) -> Any:
        if end - start <= leaf:
            # `accumulate` is sequential, where `sum` would use a tree of its own.
            return np.add.accumulate(data[..., start:end], axis=-1)[..., -1]
        middle = _middle(start, end, split)
        return node(start, middle) + node(middle, end)

    return np.asarray(node(0, data.shape[-1])) if data.shape[-1] else np.zeros(data.shape[:-1], np.float32)


def subtrees(length: int, k: int, *, leaf: int = LEAF, split: Split = half) -> list[tuple[int, int]]:
    """Start and end of the 2**k nodes at depth `k` of the tree over `length` elements."""
    nodes = [(0, length)]
    for depth in range(k):
        if any(end - start <= leaf for start, end in nodes):
            raise ValueError(
                f"{length} elements reach a leaf of {leaf} at depth {depth}, so k can be {depth} at most"
            )
        nodes = [child for s, e in nodes for child in ((s, _middle(s, e, split)), (_middle(s, e, split), e))]
    return nodes


def merge_partials(partials: Sequence[ArrayLike]) -> NDArray[np.float32]:
    """Merge the subtrees' sums, given in order, pairwise up the same tree."""
    if not len(partials) or len(partials) & (len(partials) - 1):
        raise ValueError(f"there must be 2**k partials, not {len(partials)}")
    level = np.asarray(partials, np.float32)
    while len(level) > 1:
        level = level[0::2] + level[1::2]
    return np.asarray(level[0])
