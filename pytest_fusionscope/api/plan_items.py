"""Ask one capture's plan about an item that the user names."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.report import plan_text as say
from pytest_fusionscope.report.formatting import counted

__all__ = ["Item", "NamedItem"]

_ITEMS_LISTED = 20


class NamedItem:
    """Named by its members, its operator, its call or its title, in any letter case."""

    def __init__(self, analysis: Analysis, text: str) -> None:
        self._analysis, self.text = analysis, text
        found = [item for item in analysis.plan if item.is_named(text)]
        if len(found) > 1:
            titles = ", ".join(repr(item.title) for item in found)
            raise FusionscopeError(f"{text!r} names {len(found)} items of the plan; give one title: {titles}")
        self.item = found[0] if found else None

    def why_unsettled(self, item: Item, *, floor: bool) -> str | None:
        return say.why_unsettled(item, self._analysis.model, floor=floor)

    def host_pct(self, item: Item) -> float:
        return 100 * item.host_us / (self._analysis.step.own_period_us or 1) if self._analysis.step else 0.0

    @property
    def absence(self) -> str:
        return f"is absent from the plan of {self._analysis.id}"

    def evidence(self) -> Iterator[str]:
        if self.item is None:
            yield "if the change is made, replace this claim with a guard"
            yield f"the plan has {counted(len(self._analysis.plan), 'item')}"
            yield from (f"  {item.title}: {say.where(item)}" for item in self._analysis.plan[:_ITEMS_LISTED])
            return
        yield f"{self.item.kind}: {self.item.title}"
        yield f"estimated by {self.item.estimated_by}: {say.saving(self.item)}"
        yield f"kernels: {say.where(self.item)}"
        if place := say.code_place(self.item):
            yield f"in {place}"
