"""The `fusion_item` fixture."""

from __future__ import annotations

from typing import NoReturn

from pytest_fusionscope.api.plan_items import Item, NamedItem
from pytest_fusionscope.base.text import as_lines


class ItemClaim:
    """A named item of the plan, and assertions on it. An item that the plan lacks fails each of them."""

    def __init__(self, named: NamedItem) -> None:
        self._named = named

    def __repr__(self) -> str:
        return f"<fusion_item {self._named.text}>"

    @property
    def item(self) -> Item:
        """It has the fields of a plan item in the JSON."""
        __tracebackhide__ = True
        return self._found("is in the plan")

    def assert_recommended(self, kind: str | None = None) -> None:
        """The plan lists it, as `kind` if one is given."""
        __tracebackhide__ = True
        claim = "is in the plan" + (f" as {kind}" if kind else "")
        if kind not in (None, actual := self._found(claim).kind):
            self._fail(f"is in the plan as {actual}, not as {kind}", claim)

    def assert_benefit(self, at_least: float) -> None:
        """The low end of its device time reaches `at_least` percent of the step."""
        __tracebackhide__ = True
        claim = f"saves at least {at_least:g}% of the step"
        if not (low := self._priced(claim, floor=True).step_pct[0]) >= at_least:
            self._fail(f"may save only {low:.2f}% of the step, not {at_least:g}%", claim)

    def assert_claim_within_bound(self, claimed_pct: float, *, with_host: bool = False) -> None:
        """A promise of `claimed_pct` percent of the step does not exceed the top of its range."""
        __tracebackhide__ = True
        scope = "device and host time" if with_host else "device time (with_host=True adds the host's)"
        claim = f"can save the promised {claimed_pct:g}% of the step in {scope}"
        item = self._priced(claim, floor=False)
        if not claimed_pct <= (top := item.step_pct[1] + with_host * self._named.host_pct(item)):
            self._fail(f"saves at most {top:.2f}% of the step, not {claimed_pct:g}%", claim)

    def _found(self, claim: str) -> Item:
        __tracebackhide__ = True
        return self._named.item or self._fail(self._named.absence, claim)

    def _priced(self, claim: str, *, floor: bool) -> Item:
        __tracebackhide__ = True
        item = self._found(claim)
        if cause := self._named.why_unsettled(item, floor=floor):
            self._fail(cause, claim)
        return item

    def _fail(self, cause: str, claim: str) -> NoReturn:
        """The cause comes first, since pytest's summary shows one line."""
        __tracebackhide__ = True
        name = self._named.text
        raise AssertionError(as_lines([f"{name} {cause}", f"claim: {name} {claim}", *self._named.evidence()]))
