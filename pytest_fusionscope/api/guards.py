"""Whether today's capture still has its fusions. Each check gives what is wrong, or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from msgspec.structs import replace

from pytest_fusionscope.api.workspace import Capture, Workspace
from pytest_fusionscope.base.records import CountsRecord, GuardRecord, read_guard_record, write_record
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.capture.steps import ABOUT_LOST_ROWS
from pytest_fusionscope.report.guard_text import counts_text, guard_text
from pytest_fusionscope.review import counts_records
from pytest_fusionscope.review.chain_names import common_name, names_for
from pytest_fusionscope.review.comparison import compare
from pytest_fusionscope.review.follow_up import engaged_assertion
from pytest_fusionscope.review.guard_records import as_capture, guard_record, more_outside
from pytest_fusionscope.review.steps import findings_of
from pytest_fusionscope.review.unfused_sites import Searcher, Site
from pytest_fusionscope.scope.declared import split_chain

_SITES_SHOWN = 3


class Guard:
    def __init__(self, workspace: Workspace, capture: Capture) -> None:
        self.capture = capture = capture.mended()
        self._configuration = workspace.configuration
        self._searcher = Searcher(capture, workspace.configuration)

    def row_warnings(self) -> list[str]:
        """What the checks have to assume about missing rows."""
        found = findings_of(self.capture, self.capture.steps)
        return [printable(f"{each.code}: {each.message}") for each in found if each.code in ABOUT_LOST_ROWS]

    def knows_unfused(self, operator: str) -> bool:
        return self._searcher.knows_unfused(operator)

    def engaged_assertion(self, operator: str) -> str:
        return engaged_assertion(self._searcher, operator)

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

    def present(self, chain: str, at_most: int = 0) -> str | None:
        sites = self._searcher.chain(split_chain(chain))
        if (most := self._searcher.most_in_a_step(sites)) <= at_most:
            return None
        return self._described(
            f"{chain} still runs" + f" {most} times a step, not {at_most}," * bool(at_most), sites
        )

    def _described(self, fault: str, sites: Sequence[Site]) -> str | None:
        if not sites:
            return None
        shown = [f"  {'+'.join(site.ops)} at data rows {site.rows}" for site in sites[:_SITES_SHOWN]]
        shown += [f"  and {len(sites) - _SITES_SHOWN} more"] if len(sites) > _SITES_SHOWN else []
        return "\n".join(map(printable, [f"{fault} in {self.capture.file_label}:", *shown]))

    def record(self) -> GuardRecord:
        return guard_record(self.capture, self._configuration)

    def write_record(self, path: Path) -> None:
        write_record(path, self.record())

    def regressions_since(self, path: Path, *, time: bool) -> str:
        """What got worse, with its cause in the first line; empty if nothing did."""
        record = read_guard_record(path)
        if isinstance(record, CountsRecord):
            moved = counts_records.regressions(record, self.capture, self._configuration.settings, time=time)
            return counts_text(list(moved))
        compared = compare([as_capture(record, path, self.capture)], [self.capture], self._configuration)
        comparison = compared.comparison
        outside = more_outside(
            record, self.capture, {op for review in comparison.reviews for op in review.fused}
        )
        return guard_text(replace(comparison, unfuses=comparison.unfuses or outside), time=time)
