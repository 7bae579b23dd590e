"""Lay several captures' plans side by side, and find where they disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from pytest_fusionscope.report.model import (
    CaptureReport,
    ChainAcrossCaptures,
    UnitReport,
)

# A ceiling this far from the captures' median is a disagreement, not jitter.
_TOLERANCE = 0.25


def compare_ranks(captures: Sequence[CaptureReport]) -> list[ChainAcrossCaptures]:
    operators = {capture.id: set(capture.operators) for capture in captures if capture.drawn}
    # A folder may hold unrelated jobs. Captures that share half their operators are expected to agree.
    peers = {
        name: {other for other, theirs in operators.items() if 2 * len(own & theirs) >= len(own | theirs)}
        for name, own in operators.items()
    }
    chains: dict[tuple[int, tuple[str, ...]], dict[str, UnitReport]] = defaultdict(dict)
    for capture in captures:
        for unit in sorted(capture.units, key=step_share):
            chains[unit.table, unit.members][capture.id] = unit
    entries = []
    for (table, members), units in sorted(
        chains.items(), key=lambda item: -max(map(step_share, item[1].values()))
    ):
        ceilings = {name: unit.benefit_pct[1] for name, unit in units.items() if unit.benefit_pct}
        usual = median(ceilings.values()) if ceilings else 0.0
        entries.append(
            ChainAcrossCaptures(
                members=members,
                table=table,
                benefit_pct={name: unit.benefit_pct for name, unit in units.items()},
                absent=[
                    name for name in operators if name not in units and not peers[name].isdisjoint(units)
                ],
                outliers=[name for name, high in ceilings.items() if abs(high - usual) > _TOLERANCE * usual],
            )
        )
    return entries


def step_share(unit: UnitReport) -> float:
    """As the JSON rounds it, so that a last digit does not decide between equals."""
    return round(unit.step_pct[1], 4) if unit.step_pct else 0.0
