"""`review`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_fusionscope.api.report_folder import write_review
from pytest_fusionscope.api.workspace import PathLike, Where, Workspace, as_path
from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.records import read_verdict_record, write_record
from pytest_fusionscope.base.text import as_lines
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.report.documents import Json, document, document_text
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.report.html import in_a_frame, review_html
from pytest_fusionscope.report.report_files import review_files
from pytest_fusionscope.report.review_summary import verdict_line, why_no_review
from pytest_fusionscope.report.review_text import comparison_text, short_title
from pytest_fusionscope.report.terminal import table_text
from pytest_fusionscope.review.comparison import Compared, compare
from pytest_fusionscope.review.follow_up import followed_up
from pytest_fusionscope.review.isolation import leaks
from pytest_fusionscope.review.records import record_of, regressions
from pytest_fusionscope.review.results import Comparison, OperatorDiff, Review
from pytest_fusionscope.review.sizes import check_sizes

__all__ = [
    "Review",
    "ReviewResult",
    "review",
    "review_in",
    "short_title",
    "verdict_line",
    "why_no_review",
]

_TABLE_WIDTH = 110


class ReviewResult:
    """docs/reference.md lists what is public."""

    def __init__(self, compared: Compared, report: Comparison) -> None:
        self._compared, self.report = compared, report
        self.reviews: Sequence[Review] = self.report.reviews
        self.outcome: Outcome = self.report.outcome
        self.drift: float | None = self.report.drift
        self.operators: Sequence[OperatorDiff] = self.report.operators
        self.guard: str | None = self.report.guard
        self.findings: Sequence[Finding] = self.report.findings

    @property
    def holds(self) -> bool:
        """Whether `fusionscope review` exits 0."""
        return self.report.holds

    @property
    def escalation_note(self) -> str:
        """Markdown for the kernel's author; empty unless a verdict is a defect."""
        return escalation_note(self.report)

    def to_json(self) -> Json:
        """What `fusionscope review --json` prints."""
        return document(self.report)

    def write(self, folder: PathLike) -> list[Path]:
        """Write the reports, as `--out` does. The first path is the page to open."""
        return write_review(as_path(folder), review_files(self.report))

    def json_text(self) -> str:
        return document_text(self.report)

    def isolated_to(self, domain: str, dims: str | Sequence[str] | None, kernel: str) -> ReviewResult:
        parsed = Domain(domain)
        names = dims.replace(",", " ").split() if isinstance(dims, str) else dims
        found = tuple(leaks(self._compared, parsed, names or parsed.names, kernel))
        return ReviewResult(self._compared, replace(self.report, leaks=found, only_in=domain))

    def across_sizes(self, others: Iterable[ReviewResult]) -> ReviewResult:
        sizes = check_sizes([self._compared, *(other._compared for other in others)])
        return ReviewResult(self._compared, replace(self.report, sizes=sizes))

    def write_record(self, path: Path) -> None:
        write_record(path, record_of(self.report))

    def regressions_since(self, path: Path) -> str:
        """What got worse than the record says, in a line and then a table; empty if nothing did."""
        found = regressions(read_verdict_record(path), record_of(self.report), self._compared.settings)
        rows = [list(map(str, regression)) for regression in found]
        if not rows:
            return ""
        table = table_text(("review", "field", "old", "new"), rows, _TABLE_WIDTH, (1, 2, 3))
        return as_lines(["{}: {} went from {} to {}".format(*rows[0]), table])

    def __repr__(self) -> str:
        return f"<review of {', '.join(each.title for each in self.reviews) or 'no fusion'}: {self.outcome}>"

    def text(self, *, verbose: bool = False) -> str:
        return comparison_text(self.report, verbose=verbose)

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return in_a_frame(review_html(self.report))


def review(
    before: Where,
    after: Where,
    *,
    replaced: str | None = None,
    fused: str | None = None,
    only_in: str | None = None,
    dims: str | Sequence[str] | None = None,
    kernel: str = "*",
    sizes: Iterable[tuple[Where, Where]] = (),
    extensions: Iterable[object] = (),
    **settings: Any,
) -> ReviewResult:
    """Judge the fusions between two arms. The keywords are the flags of `fusionscope review`."""
    return review_in(
        Workspace(settings, extensions), before, after, replaced, fused, only_in, dims, kernel, sizes
    )


def review_in(
    workspace: Workspace,
    before: Where,
    after: Where,
    replaced: str | None = None,
    fused: str | None = None,
    only_in: str | None = None,
    dims: str | Sequence[str] | None = None,
    kernel: str = "*",
    sizes: Iterable[tuple[Where, Where]] = (),
) -> ReviewResult:
    configuration = workspace.configuration
    old, new = workspace.captures(before), workspace.captures(after)
    if both := [one.id for one in old if any(one.identity == other.identity for other in new)]:
        raise FusionscopeError(f"{', '.join(both)} is in both the before and the after arm; name it in one")
    compared = compare(old, new, configuration, replaced, fused)
    result = ReviewResult(compared, followed_up(compared, configuration))
    if only_in:
        result = result.isolated_to(only_in, dims, kernel)
    others = [review_in(workspace, one, other, replaced, fused) for one, other in sizes]
    return result.across_sizes(others) if others else result
