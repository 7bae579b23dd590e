"""Lay out an item's dataflow from top to bottom. Lengths are pixels of the page's SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.base.vocabulary import OpFamily

_MAX_MEMBERS, _MAX_LETTERS = 32, 30
_HEIGHT, _ROW_GAP, _GAP, _MARGIN = 34, 26, 10, 2
# Wide enough for a letter of the usual fonts, and for an arrow that only passes through a row.
_LETTER, _PADDING, _LANE = 6.6, 16, 6
# A member, or an arrow's place in a row that it passes through.
_Slot = int | tuple[int, int, int]


class Box(NamedTuple):
    op: str
    shape: str
    family: OpFamily
    x: int
    y: int
    width: int
    height: int = _HEIGHT


class Picture(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    # SVG paths, each from a writer down to a reader.
    arrows: list[str]


def flow_picture(item: Item, families: Mapping[str, OpFamily]) -> Picture:
    ops = item.members[:_MAX_MEMBERS]
    links = sorted({(writer, reader) for writer, reader in item.links if writer < reader < len(ops)})
    labels = [(_clipped(op), _clipped(shape)) for op, shape in zip(ops, item.member_shapes, strict=False)]
    depth = _depths(len(ops), links)
    routes: list[list[_Slot]] = [
        [writer, *((writer, reader, row) for row in range(depth[writer] + 1, depth[reader])), reader]
        for writer, reader in links
    ]
    row_of: dict[_Slot, int] = dict(enumerate(depth))
    row_of |= {slot: slot[2] for route in routes for slot in route if isinstance(slot, tuple)}
    width = round(_PADDING + _LETTER * max(len(text) for label in labels for text in label))
    widths = {slot: width if isinstance(slot, int) else _LANE for slot in row_of}
    centres = _centres(row_of, routes, widths)
    tops = {slot: _MARGIN + row * (_HEIGHT + _ROW_GAP) for slot, row in row_of.items()}
    boxes = [
        Box(*labels[at], families.get(op, OpFamily.UNKNOWN), centres[at] - width // 2, tops[at], width)
        for at, op in enumerate(ops)
    ]
    return Picture(
        max(centres[slot] + widths[slot] // 2 for slot in row_of) + _MARGIN + 1,
        max(tops.values()) + _HEIGHT + _MARGIN,
        boxes,
        [_path([(centres[slot], tops[slot]) for slot in route]) for route in routes],
    )


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else f"{text[: _MAX_LETTERS - 3]}..."


def _depths(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """A reader stands below its writers, and a writer just above its first reader."""
    if not links:  # nothing is known but the launch order
        return list(range(count))
    depth = [0] * count
    for writer, reader in links:
        depth[reader] = max(depth[reader], depth[writer] + 1)
    for member in reversed(range(count)):
        if readers := [depth[reader] for writer, reader in links if writer == member]:
            depth[member] = min(readers) - 1
    return depth


def _centres(
    row_of: Mapping[_Slot, int], routes: Sequence[list[_Slot]], widths: Mapping[_Slot, int]
) -> dict[_Slot, int]:
    """From the last row up, each slot goes as near as it can to what it feeds, so that few arrows cross."""
    below: dict[_Slot, list[_Slot]] = defaultdict(list)
    for upper, lower in (pair for route in routes for pair in pairwise(route)):
        below[upper].append(lower)
    centres: dict[_Slot, float] = {}
    for row in sorted(set(row_of.values()), reverse=True):
        wanted = {
            slot: fmean([centres[each] for each in below[slot]] or [0])
            for slot, at in row_of.items()
            if at == row
        }
        edge = -float("inf")
        for slot in sorted(wanted, key=wanted.__getitem__):
            centres[slot] = max(wanted[slot], edge + widths[slot] / 2)
            edge = centres[slot] + widths[slot] / 2 + _GAP
        pushed = fmean(centres[slot] - wanted[slot] for slot in wanted)
        centres |= {slot: centres[slot] - pushed for slot in wanted}
    left = min(centres[slot] - widths[slot] / 2 for slot in centres)
    return {slot: round(centre - left) + _MARGIN for slot, centre in centres.items()}


def _path(points: Sequence[tuple[int, int]]) -> str:
    """`points` are the middles of the slots' tops. The last stretch is straight, for the arrow's head."""
    steps = [f"M{points[0][0]} {points[0][1] + _HEIGHT}"]
    for (old_x, old_top), (x, top) in pairwise(points):
        middle = top - _ROW_GAP // 2 - 2
        steps.append(f"V{old_top + _HEIGHT}C{old_x} {middle} {x} {middle - 3} {x} {top - 5}V{top - 1}")
    return "".join(steps)
