"""The files that an analysis writes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.base.files import SCHEMA, json_text, write_atomically
from pytest_fusionscope.benefit.results import Analysis
from pytest_fusionscope.report.digest import Reports
from pytest_fusionscope.report.html import ranks_html, scope_html
from pytest_fusionscope.report.ranks import compare_ranks
from pytest_fusionscope.report.scope_json import (
    Json,
    analysis_json,
)
from pytest_fusionscope.report.scope_markdown import scope_markdown


def reports_of(analysis: Analysis, as_json: Json | None = None) -> Reports:
    """All three are rendered before any is written, so a failure leaves the earlier set as it was."""
    if not analysis.blocks:
        return {}
    return {
        "fusion_scope.md": scope_markdown(analysis),
        "fusion_scope.json": json_text({"schema": SCHEMA, "captures": [as_json or analysis_json(analysis)]}),
        "fusion_scope.html": scope_html(analysis),
    }


def write_reports(out: Path, digests: Sequence[Json], reports: dict[str, Reports]) -> list[Path]:
    """`reports` is by capture id. Several captures get a folder each, and one merged report above them."""
    several = len(digests) > 1
    files = {
        out / (digest["id"] if several else "") / name: text
        for digest in digests
        for name, text in reports.get(digest["id"], {}).items()
    }
    if several:
        ranks = compare_ranks(digests)
        merged = {"schema": SCHEMA, "captures": [digest["id"] for digest in digests], "units": ranks}
        files |= {
            out / "fusion_ranks.json": json_text(merged),
            out / "fusion_scope.html": ranks_html(digests, ranks),
        }
    for path, text in files.items():
        write_atomically(path, text)
    return list(files)
