"""Ask one capture's analysis about chains of operators that the user names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.lookup import find_units, nearest, select_blocks
from pytest_fusionscope.analysis.results import Analysis, BlockPlan, Refusal, Unit
from pytest_fusionscope.api.combinations import CombinationResult
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.report.formatting import percent_span, span
from pytest_fusionscope.review.combinations import predict

__all__ = ["Chain", "Range", "Refusal", "Scope", "Unit"]


class Scope:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis

    def chain(self, chain: str, block: str | int | None) -> Chain:
        return Chain(self.analysis, select_blocks(self.analysis, block), chain)

    def combination(self, chains: Sequence[str], block: str | int | None) -> CombinationResult:
        return CombinationResult(predict(select_blocks(self.analysis, block), chains))


class Chain:
    def __init__(self, analysis: Analysis, blocks: Sequence[BlockPlan], text: str) -> None:
        self._analysis, self._blocks = analysis, blocks
        self.text = text
        self.model = analysis.model
        # One for each block that holds it, the largest saving first.
        self.found = find_units(blocks, text)
        self.unit = self.found[0] if self.found else None

    @property
    def claimable_pct(self) -> Range | None:
        """Its range, unless it is absent, has no figure or cannot pay."""
        return self.unit.benefit_pct if self.unit and self.unit.code not in CANNOT_PAY else None

    def evidence(self) -> Iterator[str]:
        """What was found, for the message of a claim that failed."""
        unit, analysis = self.unit, self._analysis
        if unit is None:
            missing = [
                op
                for op in self.text.split("+")
                if op.strip().lower() not in map(str.lower, analysis.capture.op.values)
            ]
            why = (
                f"it runs no {', '.join(missing)}"
                if missing
                else "these operators never follow one another, or link"
            )
            yield f"absent from {analysis.capture.id}: {why}"
        else:
            if unit.benefit_pct:
                yield (
                    f"measured: {percent_span(unit.benefit_pct)} of "
                    f"{unit.block}{' as an increment' * (unit.table == 2)} under "
                    f"{analysis.model}, {span(unit.saved_us[analysis.settings.model])} us a site"
                )
            else:
                yield "measured: no benefit is estimated" + (
                    "" if analysis.priced else ", as only structure was asked for"
                )
            yield f"members: {unit.chain}, {unit.count} a block"
            rows = unit.rows
            yield f"rows of {analysis.capture.file_label}: {str(rows[:3])[1:-1]}" + (
                f" and {len(rows) - 3} more sites" if len(rows) > 3 else ""
            )
            if unit.reason:
                yield f"refused as {unit.code}: {unit.reason}" if unit.code else unit.reason
        if (unit is None or not unit.recommended) and (near := nearest(self._blocks, self.text)):
            yield "nearest: " + "; ".join(
                f"{each.chain} in {each.block}, {percent_span(each.benefit_pct)}" for each in near
            )
