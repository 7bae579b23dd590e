"""`analyze`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_fusionscope.analysis.pipeline import collector_paused
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.parallel import in_processes, process_count
from pytest_fusionscope.api.report_folder import Tell, write_analysis
from pytest_fusionscope.api.workspace import Capture, PathLike, Where, Workspace, as_path
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.report.documents import Json, document, document_text
from pytest_fusionscope.report.formatting import counted
from pytest_fusionscope.report.plan_screen import WIDTH, item_lines
from pytest_fusionscope.report.terminal import finding_lines, heading_lines, plan_lines

if TYPE_CHECKING:
    import pandas as pd

_PLAN_COLUMNS = (
    "kind",
    "title",
    "sites",
    "members_us",
    "likely_us",
    "host_us",
    "estimated_by",
    "operator",
    "call",
    "members",
    "conditions",
    "snippet",
    "function",
)
_PLAN_RANGES = ("saved_us_low", "saved_us_high", "step_pct_low", "step_pct_high")


@dataclass(frozen=True)
class AnalysisResult:
    """Public: `captures`, `holds`, `to_json`, `plan_frame`, `write`, and the text and HTML that show it."""

    captures: Sequence[Analysis]

    @property
    def errors(self) -> list[str]:
        return [capture.error for capture in self.captures if capture.error]

    @property
    def holds(self) -> bool:
        """Whether `fusionscope analyze` exits 0."""
        return not any(c.error or c.problems or not (c.drawn or c.allowed) for c in self.captures)

    def to_json(self) -> Json:
        """What `fusionscope analyze --json` prints."""
        return document({"captures": self.captures})

    def plan_frame(self) -> pd.DataFrame:
        """A row for each item of each capture's plan, in the plan's order."""
        import pandas as pd

        rows = [
            (capture.id, *attrgetter(*_PLAN_COLUMNS)(item), *item.saved_us, *item.step_pct)
            for capture in self.captures
            for item in capture.plan
        ]
        return pd.DataFrame(rows, columns=["capture", *_PLAN_COLUMNS, *_PLAN_RANGES]).astype({"kind": str})

    def write(self, folder: PathLike, tell: Tell = warnings.warn) -> list[Path]:
        """Write the reports, as `--out` does. The last path is the page to open.

        `tell` hears of each edited table that was copied, and of reports that are now stale.
        """
        # The renderers take a twentieth of a second to import.
        from pytest_fusionscope.report.report_files import analysis_files

        return write_analysis(
            as_path(folder), analysis_files(self.captures), (each.id for each in self.captures), tell
        )

    def json_text(self) -> str:
        return document_text({"captures": self.captures})

    def text(self, width: int = WIDTH, *, verbose: bool = False) -> str:
        return as_lines(plan_lines(self.captures, width, verbose=verbose)).rstrip()

    def item_text(self, rank: int) -> str:
        """Of several captures, the one with the most compute is taken."""
        capture = max(self.captures, key=lambda each: each.compute_us or 0)
        if capture.error:
            raise FusionscopeError(capture.error)
        if not 1 <= rank <= len(capture.plan):
            has = counted(len(capture.plan), "item")
            raise FusionscopeError(f"there is no item {rank}: the plan of {capture.id} has {has}")
        return as_lines([*heading_lines(capture), *item_lines(capture, rank)])

    def finding_lines(self) -> list[str]:
        return [printable(line) for capture in self.captures for line in finding_lines(capture)]

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from pytest_fusionscope.report.html import in_a_frame, ranks_html, scope_html

        first, *others = self.captures
        return in_a_frame(
            scope_html(first)
            if (first.drawn or first.step) and not others
            else ranks_html(self.captures, linked=False)
        )


def analyze(path: Where, *, extensions: Iterable[object] = (), **settings: Any) -> AnalysisResult:
    """Draw and price the fusion units of each capture at `path`."""
    return analyze_in(Workspace(settings, extensions), path)


def analyze_in(workspace: Workspace, path: Where) -> AnalysisResult:
    _ = workspace.configuration  # a bad setting is the caller's error, not each capture's
    return AnalysisResult(list(workspace.each(path, partial(_analysis, workspace), _unreadable)))


def analyze_in_parallel(workspace: Workspace, path: Path, jobs: int | None) -> AnalysisResult:
    """The same result, from up to `jobs` processes."""
    _ = workspace.configuration
    sources = workspace.sources(path)
    if (count := process_count(sources, jobs)) == 1:
        return analyze_in(workspace, path)
    by_run = in_processes(_analyses_of_a_run, workspace, sources, count)
    return AnalysisResult([analysis for analyses in by_run for analysis in analyses])


def _analyses_of_a_run(workspace: Workspace, source: Source) -> list[Analysis]:
    return [
        analysis.portable()
        for analysis in workspace.each_in(source, partial(_analysis, workspace), _unreadable)
    ]


@collector_paused()
def _analysis(workspace: Workspace, capture: Capture) -> Analysis:
    """The collector stays off until the workings are dropped."""
    return workspace.analysis(capture)


def _unreadable(capture_id: str, error: str) -> Analysis:
    return Analysis(id=capture_id, error=error)
