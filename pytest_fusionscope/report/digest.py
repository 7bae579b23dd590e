"""A small plain summary of one capture's analysis. Workers exchange it in place of the capture."""

from __future__ import annotations

from collections import Counter

from pytest_fusionscope.benefit.consistency import inconsistencies
from pytest_fusionscope.benefit.results import Analysis
from pytest_fusionscope.report.formatting import plain
from pytest_fusionscope.report.scope_json import (
    Json,
    block_figures,
    capture_json,
    unit_figures,
    unreadable_json,
)

_MAX_OPERATORS = 500
# File name to content.
Reports = dict[str, str]


def digest_of(analysis: Analysis) -> Json:
    return capture_json(analysis.capture) | {
        "findings": [finding.as_json() for finding in analysis.findings],
        "error": None,
        "drawn": analysis.drawn,
        "operators": sorted(analysis.capture.op.values)[:_MAX_OPERATORS],
        "model": analysis.model,
        "unanchored_pct": plain(analysis.unanchored_pct),
        "problems": list(inconsistencies(analysis)) if analysis.drawn else [],
        "blocks": [block_figures(block) for block in analysis.blocks],
        "units": [
            unit_figures(block, unit) | {"block": block.name}
            for block in analysis.blocks
            for unit in block.units
        ],
        "refusals": dict(Counter(refusal.code for refusal in analysis.refusals).most_common()),
    }


def unreadable_digest(capture_id: str, error: str) -> Json:
    return unreadable_json(capture_id, error) | {"problems": [], "units": [], "drawn": False, "model": None}
