"""The `fusion_scope` and `fusion_unit` fixtures."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any, NoReturn

import pytest

from pytest_fusionscope.api.chains import AnalysedBlock, Chain, Range, Refusal, Scope, Unit
from pytest_fusionscope.api.plan_items import NamedItem
from pytest_fusionscope.base.text import as_lines
from pytest_fusionscope.plugin.builtin import unit_properties
from pytest_fusionscope.plugin.item_claim import ItemClaim

_NO_FIGURE = "has no estimated benefit"


class ScopeFixture:
    """One capture's analysis."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        analysis = scope.analysis
        self.capture, self.model, self.findings = scope.capture, analysis.model, analysis.findings
        self.step, self.plan, self.total = analysis.step, list(analysis.plan), analysis.total
        self.units = analysis.units

    @cached_property
    def blocks(self) -> tuple[AnalysedBlock, ...]:
        return self._scope.blocks()

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for block in self.blocks for refusal in block.refusals]

    def item(self, name: str) -> ItemClaim:
        """What the `fusion_item` fixture gives for this name."""
        return ItemClaim(NamedItem(self._scope.analysis, name))

    def unit(self, chain: str, *, block: str | int | None = None) -> UnitClaim:
        """What the `fusion_unit` fixture gives for this chain."""
        return UnitClaim(self._scope.chain(chain, block))


class UnitClaim:
    """A named chain, and assertions on it. A chain that the capture lacks fails each of them."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        if len(chain.found) > 1:
            places = ", ".join(unit.block for unit in chain.found[:8])
            message = (
                f"{chain.text} runs in {places}; the claim is about {chain.found[0].block}, "
                "where it saves most. Choose with block="
            )
            warnings.warn(pytest.PytestWarning(message), stacklevel=2)

    def __repr__(self) -> str:
        return f"<fusion_unit {self._chain.text}>"

    def _found(self, claim: str = "runs in the capture") -> Unit | Refusal:
        __tracebackhide__ = True
        return self._chain.unit or self._fail(claim, self._standing())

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
        unit = self._chain.unit
        return list(unit_properties(unit, self._chain.model).items()) if unit else []

    def assert_benefit(self, at_least: float) -> None:
        """The low end of the range reaches `at_least` percent of the block."""
        __tracebackhide__ = True
        claim = f"saves at least {at_least:g}% of its block"
        if not (low := self._range(claim)[0]) >= at_least:
            self._fail(claim, f"may save only {low:.2f}% of its block, not {at_least:g}%")

    def assert_claim_within_bound(self, claimed_pct: float) -> None:
        """A promise of `claimed_pct` percent of the block does not exceed the ceiling."""
        __tracebackhide__ = True
        claim = f"can save the promised {claimed_pct:g}% of its block"
        if not claimed_pct <= (top := self._range(claim)[1]):
            self._fail(claim, f"saves at most {top:.2f}% of its block, not {claimed_pct:g}%")

    def assert_recommended(self) -> None:
        """Table 1 or table 2 lists it."""
        __tracebackhide__ = True
        if not self._found("is recommended").recommended:
            self._fail("is recommended", self._standing())

    def assert_refused(self, code: str | None = None) -> None:
        """It runs in the capture and was turned down, for `code` if one is given."""
        __tracebackhide__ = True
        claim = "is refused" + (f" as {code}" if code else "")
        actual = self._found(claim).code
        if actual is None or code not in (None, actual):
            self._fail(claim, self._standing())

    def _range(self, claim: str) -> Range:
        __tracebackhide__ = True
        unit = self._found(claim)
        return self._chain.claimable_pct or self._fail(claim, self._standing() if unit.code else _NO_FIGURE)

    def _standing(self) -> str:
        unit = self._chain.unit
        if unit is None:
            return f"is {next(self._chain.evidence())}"
        if unit.code:
            return f"is refused as {unit.code}"
        return "is recommended" if unit.recommended else "is neither refused nor in the tables"

    def _fail(self, claim: str, cause: str) -> NoReturn:
        """The cause comes first, since pytest's summary shows one line."""
        __tracebackhide__ = True
        name, evidence = self._chain.text, (line for line in self._chain.evidence() if line not in cause)
        raise AssertionError(as_lines([f"{name} {cause}", f"claim: {name} {claim}", *evidence]))
