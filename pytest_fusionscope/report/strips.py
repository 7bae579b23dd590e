"""A block's kernels laid out in rows, as the page draws them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.analysis.results import AnalysedBlock, ShownKernel
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, SOFT_ANCHORS, VECTOR_FAMILIES

_STRIP_KERNELS = 48
# An item shows this many of its blocks, and this many kernels before its first one.
_BLOCKS_AN_ITEM, _LEAD_IN = 2, 6
# A further block is shown if the item's time there is this share of its time in the first.
_WORTH_A_STRIP = 0.2
# Each is a class of page.css.
_COLOURS = {
    **dict.fromkeys(VECTOR_FAMILIES, "vector"),
    **dict.fromkeys(CUBE_FAMILIES, "cube"),
    **dict.fromkeys(SOFT_ANCHORS, "norm"),
    **dict.fromkeys((OpFamily.LAYOUT, OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL), "copy"),
    **dict.fromkeys((OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION), "communication"),
    OpFamily.ATTENTION: "attention",
}


def colour(family: OpFamily) -> str:
    return _COLOURS.get(family, "other")


class ItemPlace(NamedTuple):
    block: AnalysedBlock
    # The block position of the strip's first kernel.
    start: int
    kernels: Sequence[ShownKernel]


def block_strips(block: AnalysedBlock) -> list[Sequence[ShownKernel]]:
    kernels = block.timeline
    return [kernels[at : at + _STRIP_KERNELS] for at in range(0, len(kernels), _STRIP_KERNELS)]


def time_of(kernels: Sequence[ShownKernel]) -> float:
    return sum(kernel.duration_us for kernel in kernels)


def item_strips(blocks: Sequence[AnalysedBlock]) -> dict[int, list[ItemPlace]]:
    """By an item's rank: one strip from each of the blocks in which its kernels take most time."""
    found: dict[int, list[tuple[float, ItemPlace]]] = defaultdict(list)
    for block in blocks:
        held: dict[int, list[int]] = defaultdict(list)
        for position, kernel in enumerate(block.timeline):
            if kernel.item:
                held[kernel.item].append(position)
        for rank, positions in held.items():
            start = max(0, min(positions[0] - _LEAD_IN, len(block.timeline) - _STRIP_KERNELS))
            time_us = block.count * sum(block.timeline[at].duration_us for at in positions)
            strip = block.timeline[start : start + _STRIP_KERNELS]
            found[rank].append((time_us, ItemPlace(block, start, strip)))
    return {rank: _main_places(places) for rank, places in found.items()}


def _main_places(places: list[tuple[float, ItemPlace]]) -> list[ItemPlace]:
    heaviest = sorted(places, key=lambda each: -each[0])[:_BLOCKS_AN_ITEM]
    return [place for time_us, place in heaviest if time_us >= _WORTH_A_STRIP * heaviest[0][0]]
