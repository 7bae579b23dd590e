"""Check a finished plan against the capture's own rows, apart from the code that drew it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.results import BlockPlan
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.scope.objections import objection_to

_ROUNDING = 1e-6


def inconsistencies(capture: Capture, blocks: Sequence[BlockPlan], plan: Sequence[Item]) -> Iterator[str]:
    attention = capture.in_families(OpFamily.ATTENTION)
    on_stream = np.zeros(capture.rows, bool)
    on_stream[capture.critical.rows] = True
    anchors_before = np.cumsum(attention & on_stream & ~capture.communication, dtype=np.int32)
    held = []
    for block in blocks:
        for unit in block.units:
            rows = block.view.positions(unit.sites)
            if unit.table == 1:
                held.append(rows.ravel())
            if attention[rows].any() or (anchors_before[rows[:, 0]] != anchors_before[rows[:, -1]]).any():
                yield f"{unit.name} holds or crosses attention"
            for objection in filter(None, (objection_to(block.view.graph, site) for site in unit.sites)):
                yield f"{unit.name} cannot be built: {objection.reason}"
            for model, (low, high) in unit.saved_us.items():
                if not 0 <= low <= high <= (unit.duration_us or 0) + _ROUNDING:
                    yield f"{unit.name}: {model} saves {high:.3f} us of the members' {unit.duration_us} us"
        if sum(unit.benefit_pct[1] for unit in block.units if unit.benefit_pct) > 100 + _ROUNDING:
            yield f"the units of {block.name} save more than its whole time"
    if (position := _held_twice(held)) is not None:
        yield f"data row {capture.table.row[position]} is in two units of table 1"
    yield from _in_the_items(plan)


def _in_the_items(items: Sequence[Item]) -> Iterator[str]:
    for item in items:
        if (
            not 0
            <= item.saved_us[0]
            <= item.likely_us
            <= item.saved_us[1]
            <= item.members_us * (1 + _ROUNDING)
        ):
            yield f"{item.title!r} saves {item.saved_us[1]:.3f} us of the members' {item.members_us:.3f} us"
    if (row := _held_twice([item.row_matrix[item.row_matrix >= 0] for item in items])) is not None:
        yield f"data row {row} is in two items of the plan"


def _held_twice(parts: Sequence[Integers]) -> int | None:
    """A number that occurs more than once. A mask shows whether there is one in an eighth of the memory."""
    seen = np.zeros(max((int(part.max(initial=0)) for part in parts), default=0) + 1, bool)
    for part in parts:
        seen[part] = True
    if np.count_nonzero(seen) == sum(map(len, parts)):
        return None
    return int(np.bincount(np.concatenate(parts)).argmax())
