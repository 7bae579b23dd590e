"""The files that a review writes."""

from __future__ import annotations

from pytest_fusionscope.base.files import json_text
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.report.html import review_html
from pytest_fusionscope.report.review_report import comparison_json
from pytest_fusionscope.review.results import Comparison


def review_files(comparison: Comparison) -> dict[str, str]:
    files = {
        "fusion_review.json": json_text(comparison_json(comparison)),
        "fusion_scope.html": review_html(comparison),
    }
    # Always written, so that a note from an earlier run cannot outlive its defect.
    return files | {
        "escalation.md": escalation_note(comparison) or "No verdict of this review is a defect.\n"
    }
