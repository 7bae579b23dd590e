"""The `fusion_item` fixture."""

from __future__ import annotations

from typing import NoReturn

from pytest_fusionscope.api.plan_items import ItemReport, NamedItem
from pytest_fusionscope.base.text import as_lines


class ItemClaim:
    """A named item of the plan, and assertions on it. An item that the plan lacks fails each of them."""

    def __init__(self, named: NamedItem) -> None:
        self._named = named

    def __repr__(self) -> str:
        return f"<fusion_item {self._named.text}>"

    @property
    def item(self) -> ItemReport:
        """It has the fields of a plan item in the JSON."""
        __tracebackhide__ = True
        return self._named.item or self._fail("is in the plan")

    def assert_recommended(self, kind: str | None = None) -> None:
        """The plan lists it, as `kind` if one is given."""
        __tracebackhide__ = True
        if kind not in (None, self.item.kind):
            self._fail(f"is in the plan as {kind}")

    def assert_benefit(self, at_least: float) -> None:
        """The low end of its device time reaches `at_least` percent of the step."""
        __tracebackhide__ = True
        if not (self.item.step_pct[0] >= at_least and self._named.has_figures):
            self._fail(f"saves at least {at_least:g}% of the step")

    def assert_claim_within_bound(self, claimed_pct: float, *, with_host: bool = False) -> None:
        """A promise of `claimed_pct` percent of the step does not exceed the top of its range."""
        __tracebackhide__ = True
        ceiling = self.item.step_pct[1] + with_host * self._named.host_pct(self.item)
        if not (claimed_pct <= ceiling and self._named.has_figures):
            scope = "device and host time" if with_host else "device time (with_host=True adds the host's)"
            self._fail(f"can save the promised {claimed_pct:g}% of the step in {scope}")

    def _fail(self, claim: str) -> NoReturn:
        __tracebackhide__ = True
        raise AssertionError(as_lines([f"claim: {self._named.text} {claim}", *self._named.evidence()]))
