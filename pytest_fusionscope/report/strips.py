"""A block's kernels laid out in rows, as the page draws them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from pytest_fusionscope.analysis.results import AnalysedBlock, ShownKernel, Unit
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, SOFT_ANCHORS, VECTOR_FAMILIES
from pytest_fusionscope.dataflow.ring import Ring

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


@dataclass
class Strip:
    kernels: Sequence[ShownKernel]
    # A unit's number, the unit, and its members' columns.
    brackets: list[tuple[int, Unit, list[int]]] = field(default_factory=list)


class ItemPlace(NamedTuple):
    block: AnalysedBlock
    # The block position of the strip's first kernel.
    start: int
    strip: Strip


def block_strips(block: AnalysedBlock, numbers: Mapping[str, int]) -> list[Strip]:
    kernels = block.timeline
    strips = [Strip(kernels[at : at + _STRIP_KERNELS]) for at in range(0, len(kernels), _STRIP_KERNELS)]
    ring = Ring(block.kernels, block.opening)
    for unit in block.units:
        pieces = (piece for site in unit.sites for piece in _pieces(ring.in_block(site)))
        for piece in (piece for piece in pieces if piece[-1] < len(kernels)):
            columns = [position % _STRIP_KERNELS + 1 for position in piece]
            strips[piece[0] // _STRIP_KERNELS].brackets.append((numbers[unit.name], unit, columns))
    return strips


def _pieces(site: list[int]) -> list[list[int]]:
    """A bracket breaks at the end of a strip, and where the unit wraps round the block."""
    pieces = [site[:1]]
    for last, position in pairwise(site):
        if position < last or position // _STRIP_KERNELS != last // _STRIP_KERNELS:
            pieces.append([])
        pieces[-1].append(position)
    return pieces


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
            strip = Strip(block.timeline[start : start + _STRIP_KERNELS])
            found[rank].append((time_us, ItemPlace(block, start, strip)))
    return {rank: _main_places(places) for rank, places in found.items()}


def _main_places(places: list[tuple[float, ItemPlace]]) -> list[ItemPlace]:
    heaviest = sorted(places, key=lambda each: -each[0])[:_BLOCKS_AN_ITEM]
    return [place for time_us, place in heaviest if time_us >= _WORTH_A_STRIP * heaviest[0][0]]
