"""The `fusion_scope` and `fusion_unit` fixtures."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import pytest

from pytest_fusionscope.benefit.lookup import find_units, nearest, select_blocks
from pytest_fusionscope.benefit.results import CANNOT_PAY, Analysis, BlockPlan, Range, Unit
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.plugin.builtin import unit_properties
from pytest_fusionscope.report.formatting import percent_span, span


class Scope:
    """One capture's analysis."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.capture: Capture = analysis.capture
        self.model = analysis.model
        self.blocks = analysis.blocks
        self.units = analysis.units
        self.refusals = analysis.refusals
        self.findings = analysis.findings

    def unit(self, chain: str, *, block: str | int | None = None) -> UnitClaim:
        """What the `fusion_unit` fixture gives for this chain."""
        return UnitClaim(self._analysis, select_blocks(self._analysis, block), chain)


class UnitClaim:
    """A named chain, and assertions on it. A chain that the capture lacks fails each of them."""

    def __init__(self, analysis: Analysis, blocks: Sequence[BlockPlan], chain: str) -> None:
        self._analysis, self._blocks, self._chain = analysis, blocks, chain
        found = find_units(blocks, chain)
        self._unit = found[0] if found else None
        if len(found) > 1:
            places = ", ".join(unit.block for unit in found[:8])
            message = (
                f"{chain} runs in {places}; the claim is about {found[0].block}, where it saves most. "
                "Choose with block="
            )
            warnings.warn(pytest.PytestWarning(message), stacklevel=2)

    def __repr__(self) -> str:
        return f"<fusion_unit {self._chain}>"

    def _found(self, claim: str = "the unit exists") -> Unit:
        __tracebackhide__ = True
        return self._unit or self._fail(claim)

    @property
    def name(self) -> str:
        return self._found().name

    @property
    def members(self) -> tuple[str, ...]:
        return self._found().members

    @property
    def count(self) -> int:
        return self._found().count

    @property
    def rows(self) -> list[list[int]]:
        return self._found().rows

    @property
    def benefit_pct(self) -> Range | None:
        return self._found().benefit_pct

    @property
    def saved_us(self) -> dict[str, Range]:
        return dict(self._found().saved_us)

    @property
    def refusal(self) -> str | None:
        """The code for which it was refused, if it was."""
        return self._found().code

    @property
    def properties(self) -> list[tuple[str, Any]]:
        if not self._unit:
            return []
        figures = {
            key: getattr(self._unit, key) for key in ("members", "block", "count", "benefit_pct", "saved_us")
        }
        return list(unit_properties(figures, self._analysis.model).items())

    def assert_benefit(self, at_least: float) -> None:
        """The low end of the range reaches `at_least` percent of the block."""
        __tracebackhide__ = True
        claim = f"saves at least {at_least:g}% of its block"
        if not self._range(claim)[0] >= at_least:
            self._fail(claim)

    def assert_claim_within_bound(self, claimed_pct: float) -> None:
        """A promise of `claimed_pct` percent of the block does not exceed the ceiling."""
        __tracebackhide__ = True
        claim = f"a promise of {claimed_pct:g}% of the block is within the ceiling"
        if not claimed_pct <= self._range(claim)[1]:
            self._fail(claim)

    def assert_recommended(self) -> None:
        """The plan lists it."""
        __tracebackhide__ = True
        if not self._found("the plan recommends it").recommended:
            self._fail("the plan recommends it")

    def assert_refused(self, code: str | None = None) -> None:
        """It runs in the capture and was turned down, for `code` if one is given."""
        __tracebackhide__ = True
        claim = "it is refused" + (f" as {code}" if code else "")
        actual = self._found(claim).code
        if actual is None or code not in (None, actual):
            self._fail(claim)

    def _range(self, claim: str) -> Range:
        __tracebackhide__ = True
        unit = self._found(claim)
        return unit.benefit_pct if unit.benefit_pct and unit.code not in CANNOT_PAY else self._fail(claim)

    def _fail(self, claim: str) -> NoReturn:
        __tracebackhide__ = True
        raise AssertionError("\n".join([f"claim: {self._chain} {claim}", *self._evidence()]))

    def _evidence(self) -> Iterator[str]:
        unit, analysis = self._unit, self._analysis
        if unit is None:
            missing = [
                op
                for op in self._chain.split("+")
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
        if (unit is None or not unit.recommended) and (near := nearest(self._blocks, self._chain)):
            yield "nearest: " + "; ".join(
                f"{each.chain} in {each.block}, {percent_span(each.benefit_pct)}" for each in near
            )
