"""Captures and analyses as JSON values."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from pytest_fusionscope.base.files import EncodedJson
from pytest_fusionscope.benefit.results import RULES_VERSION, Analysis, BlockPlan, Unit
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.report.formatting import plain

Json = dict[str, Any]


def capture_json(capture: Capture) -> Json:
    return {
        "id": capture.id,
        "file": capture.file_label,
        "rows": capture.rows,
        "compute_us": capture.compute_us,
        "qualified": capture.qualified,
        "findings": [finding.as_json() for finding in capture.findings],
    }


def unreadable_json(capture_id: str, error: str) -> Json:
    unknown: Json = {"rows": None, "compute_us": None, "qualified": False, "findings": [], "blocks": []}
    return {"id": capture_id, "error": error} | unknown


def analysis_json(analysis: Analysis) -> Json:
    return capture_json(analysis.capture) | {
        "findings": [finding.as_json() for finding in analysis.findings],
        "rules_version": RULES_VERSION,
        "model": analysis.model,
        "unanchored_pct": plain(analysis.unanchored_pct),
        "blocks": [_block_json(block) for block in analysis.blocks],
    }


def block_figures(block: BlockPlan) -> Json:
    figures = {
        "name": block.name,
        "kernels": block.kernels,
        "count": block.count,
        "compute_us": block.compute_us,
        "noise_us": block.view.noise_us,
        "shapes_vary": block.view.block.shapes_vary,
        "carried": [asdict(carried) for carried in block.carried],
    }
    return dict(plain(figures))


def _block_json(block: BlockPlan) -> Json:
    return block_figures(block) | {
        "units": [unit_figures(block, unit) | {"rows": _encoded_rows(unit)} for unit in block.units],
        "refusals": [_refusal_json(refusal) for refusal in block.refusals],
    }


def _encoded_rows(unit: Unit) -> EncodedJson:
    """Rows run to millions, and one format operation is several times faster than encoding nested lists."""
    sites, members = unit.row_matrix.shape
    template = ", ".join([f"[{', '.join(['%d'] * members)}]"] * sites)
    return EncodedJson(f"[{template}]" % tuple(unit.row_matrix.ravel().tolist()))


def _estimate(unit: Unit) -> Json:
    return {
        "name": unit.name,
        "members": unit.members,
        "table": unit.table,
        "count": unit.count,
        "benefit_pct": unit.benefit_pct,
        "saved_us": dict(unit.saved_us),
        "pattern": unit.pattern,
        "function": unit.function,
        "modules": unit.modules,
        "advice": [asdict(advice) for advice in unit.advice],
    }


def unit_figures(block: BlockPlan, unit: Unit) -> Json:
    figures = _estimate(unit) | {
        "parts": unit.parts,
        "step_pct": unit.step_pct,
        "duration_us": unit.duration_us,
        "idle_gap_us": unit.idle_gap_us,
        "bandwidth_floor_us": unit.bandwidth_floor_us,
        "unanchored_pct": unit.unanchored_pct,
        "cube_slack_us": unit.cube_slack_us,
        "rule": unit.rule,
        "class": unit.unit_class,
        "memory_bound": unit.memory_bound,
        "evidence": unit.evidence,
        "operator": unit.operator,
        "action": unit.action,
        "hazards": unit.hazards,
        "rivals": [
            {"members": rival.members, "residual_us": rival.residual_us} for rival in block.rivals_of(unit)
        ],
    }
    return dict(plain(figures))


def _refusal_json(unit: Unit) -> Json:
    figures = {"code": unit.code, "evidence": unit.reason} | _estimate(unit)
    if unit.code == "rival":
        figures |= {"rival_of": unit.rival_of, "residual_us": unit.residual_us}
    return dict(plain(figures)) | {"rows": unit.first_rows}
