"""Ask one capture's analysis about chains of operators that the user names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_fusionscope.analysis.lookup import find_units, nearest, select_blocks, with_all_rows
from pytest_fusionscope.analysis.pipeline import Workings
from pytest_fusionscope.analysis.results import AnalysedBlock, BlockPlan, Refusal, Unit
from pytest_fusionscope.api.combinations import CombinationResult
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.report.formatting import percent_span, span
from pytest_fusionscope.review.combinations import predict

__all__ = ["AnalysedBlock", "Chain", "Range", "Refusal", "Scope", "Unit"]


class Scope:
    def __init__(self, workings: Workings) -> None:
        self._workings = workings
        self.analysis, self.capture = workings.analysis, workings.capture

    def blocks(self) -> tuple[AnalysedBlock, ...]:
        """Unlike the analysis's own, their refusals list every row."""
        return tuple(
            replace(block, refusals=tuple(with_all_rows(plan, refusal) for refusal in block.refusals))
            for block, plan in zip(self.analysis.blocks, self._workings.blocks, strict=True)
        )

    def chain(self, chain: str, block: str | int | None) -> Chain:
        return Chain(self._workings, select_blocks(self._workings, block), chain)

    def combination(self, chains: Sequence[str], block: str | int | None) -> CombinationResult:
        return CombinationResult(predict(select_blocks(self._workings, block), chains))


class Chain:
    def __init__(self, workings: Workings, blocks: Sequence[BlockPlan], text: str) -> None:
        self._capture, self._blocks = workings.capture, blocks
        self.text = text
        self.model = workings.analysis.model
        # One for each block that holds it, the largest saving first.
        self.found = find_units(blocks, text)
        self.unit = self.found[0] if self.found else None

    @property
    def claimable_pct(self) -> Range | None:
        """Its range, unless it is absent, has no figure or cannot pay."""
        return self.unit.benefit_pct if self.unit and self.unit.code not in CANNOT_PAY else None

    def evidence(self) -> Iterator[str]:
        """What was found, for the message of a claim that failed."""
        unit, capture = self.unit, self._capture
        if unit is None:
            missing = [
                op
                for op in self.text.split("+")
                if op.strip().lower() not in map(str.lower, capture.op.values)
            ]
            why = (
                f"it runs no {', '.join(missing)}"
                if missing
                else "these operators never follow one another, or link"
            )
            yield f"absent from {capture.id}: {why}"
        else:
            if unit.benefit_pct and self.model:
                yield (
                    f"measured: {percent_span(unit.benefit_pct)} of "
                    f"{unit.block}{' as an increment' * (unit.table == 2)} under "
                    f"{self.model}, {span(unit.saved_us[self.model])} us a site"
                )
            else:
                yield "measured: no benefit is estimated" + (
                    "" if self.model else ", as only structure was asked for"
                )
            yield f"members: {unit.chain}, {unit.count} a block"
            rows = unit.rows
            yield f"rows of {capture.file_label}: {str(rows[:3])[1:-1]}" + (
                f" and {len(rows) - 3} more sites" if len(rows) > 3 else ""
            )
            if unit.reason:
                yield f"refused as {unit.code}: {unit.reason}" if unit.code else unit.reason
        if (unit is None or not unit.recommended) and (near := nearest(self._blocks, self.text)):
            yield "nearest: " + "; ".join(
                f"{each.chain} in {each.block}, {percent_span(each.benefit_pct)}" for each in near
            )
