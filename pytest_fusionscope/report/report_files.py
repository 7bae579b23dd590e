"""The files that `--out` writes, by their path below the folder."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.report.documents import document_text
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.report.html import ranks_html, review_html, scope_html
from pytest_fusionscope.report.plan_markdown import groups_markdown, plan_markdown
from pytest_fusionscope.report.ranks import compare_ranks, groups_of
from pytest_fusionscope.report.review_markdown import review_markdown
from pytest_fusionscope.report.scope_markdown import scope_markdown
from pytest_fusionscope.review.results import Comparison


def analysis_files(captures: Sequence[Analysis]) -> dict[str, str]:
    """Several captures get a folder each, and one merged report above them."""
    if len(captures) == 1:
        return _capture_files(captures[0])
    files = {f"{each.id}/{name}": text for each in captures for name, text in _capture_files(each).items()}
    merged = {
        "captures": [capture.id for capture in captures],
        "groups": groups_of(captures),
        "units": compare_ranks(captures),
    }
    return files | {
        "fusion_plan.md": groups_markdown(captures),
        "fusion_scope.json": document_text({"captures": captures}),
        "fusion_ranks.json": document_text(merged),
        "fusion_scope.html": ranks_html(captures),
    }


def _capture_files(capture: Analysis) -> dict[str, str]:
    if not (capture.blocks or capture.plan):
        return {}
    table = {"fusion_scope.md": scope_markdown(capture)} if capture.blocks else {}
    return table | {
        "fusion_plan.md": plan_markdown(capture),
        "fusion_scope.json": document_text({"captures": [capture]}),
        "fusion_scope.html": scope_html(capture),
    }


def review_files(comparison: Comparison) -> dict[str, str]:
    files = {
        "fusion_review.html": review_html(comparison),
        "fusion_review.md": review_markdown(comparison),
        "fusion_review.json": document_text(comparison),
    }
    if note := escalation_note(comparison):
        files["escalation.md"] = note
    return files
