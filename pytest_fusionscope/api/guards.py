"""Whether today's capture still has its fusions. Each check gives what is wrong, or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from pytest_fusionscope.api.workspace import Capture, Workspace
from pytest_fusionscope.base.records import GuardRecord, read_record, write_record
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.capture.steps import INCOMPLETE_STEPS, ROWS_LOST, STEPS_DIFFER
from pytest_fusionscope.report.terminal import table_text
from pytest_fusionscope.review.chain_names import common_name, names_for
from pytest_fusionscope.review.guard_records import (
    guard_record,
    moved_calls,
    slower_operators,
    steps_as_recorded,
    without_serial_numbers,
)
from pytest_fusionscope.review.steps import findings_of
from pytest_fusionscope.review.unfused_sites import Searcher, Site
from pytest_fusionscope.scope.declared import split_chain

_SITES_SHOWN = 3
_TABLE_WIDTH = 110
_ABOUT_ROWS = (ROWS_LOST, STEPS_DIFFER, INCOMPLETE_STEPS)


class Guard:
    def __init__(self, workspace: Workspace, capture: Capture) -> None:
        self.capture = capture = capture.mended()
        self._settings = workspace.settings
        self._searcher = Searcher(capture, workspace.configuration)

    def row_warnings(self) -> list[str]:
        """What the checks have to assume about missing rows."""
        found = findings_of(self.capture, self.capture.steps)
        return [printable(f"{each.code}: {each.message}") for each in found if each.code in _ABOUT_ROWS]

    def most_calls(self, operator: str) -> int:
        return self._searcher.most_calls(operator)

    def knows_unfused(self, operator: str) -> bool:
        return self._searcher.knows_unfused(operator)

    def not_engaged(
        self, operator: str, replaces: str | None = None, *, everywhere: bool = True, at_least: int = 1
    ) -> str | None:
        if not self._searcher.runs(operator):
            ops = self.capture.op.values
            near = [op for op in ops if common_name(operator) in names_for(op)] or get_close_matches(
                operator, ops
            )
            absent = f"{operator} does not run in {self.capture.id}" + (
                f"; nearest: {', '.join(near)}" if near else ""
            )
            return printable(absent)
        if at_least > 1 and (calls := self._searcher.most_calls(operator)) < at_least:
            return printable(f"{operator} has {calls} of {at_least} calls a step in {self.capture.id}")
        if not everywhere:
            return None
        sites = self._searcher.unfused(operator) + (
            self._searcher.chain(split_chain(replaces)) if replaces else []
        )
        return self._described(f"{operator} runs, but what it fuses also runs unfused", sites)

    def present(self, chain: str) -> str | None:
        return self._described(f"{chain} still runs", self._searcher.chain(split_chain(chain)))

    def _described(self, fault: str, sites: Sequence[Site]) -> str | None:
        if not sites:
            return None
        shown = [f"  {'+'.join(site.ops)} at data rows {site.rows}" for site in sites[:_SITES_SHOWN]]
        shown += [f"  and {len(sites) - _SITES_SHOWN} more"] if len(sites) > _SITES_SHOWN else []
        return "\n".join(map(printable, [f"{fault} in {self.capture.file_label}:", *shown]))

    def write_record(self, path: Path) -> None:
        write_record(path, guard_record(self.capture, self.capture.steps, self._settings))

    def regressions_since(self, path: Path, *, time: bool) -> str:
        """A table of the operators that moved; empty if none did."""
        recorded = without_serial_numbers(read_record(path, GuardRecord))
        current = guard_record(self.capture, steps_as_recorded(self.capture.steps, recorded), self._settings)
        moved = [
            *moved_calls(recorded, current),
            *(slower_operators(recorded, current, self._settings) if time else ()),
        ]
        rows = [list(map(str, each)) for each in moved]
        return table_text(("operator", "figure", "old", "new"), rows, _TABLE_WIDTH, (2, 3)) if rows else ""
