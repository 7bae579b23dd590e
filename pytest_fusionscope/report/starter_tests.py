"""The test file that `fusionscope init` writes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence

from pytest_fusionscope.report.model import (
    CaptureReport,
    UnitReport,
)

# Leaves room for the run-to-run movement of a fresh capture.
_MARGIN = 0.8


def starter_tests(captures: Sequence[CaptureReport], command: str) -> str:
    lines = [
        "# One claim per fusion unit. Each floor is a fifth below the low end of its estimate.",
        f"# Run: {' '.join(command.splitlines())}",
        "",
        "import pytest",
    ]
    used: set[str] = set()
    for capture in captures:
        for unit in capture.units:
            arguments = [_literal(_selector(capture, unit))]
            arguments += [f"capture={_literal(capture.id)}"] if len(captures) > 1 else []
            name = re.sub(
                r"\W+", "_", f"{capture.id}_" * (len(captures) > 1) + unit.name, flags=re.ASCII
            ).lower()
            while name in used:
                name += "_"
            used.add(name)
            floor = math.floor(100 * _MARGIN * unit.benefit_pct[0]) / 100 if unit.benefit_pct else None
            claim = "assert_recommended()" if not floor else f"assert_benefit(at_least={floor})"
            lines += [
                "",
                "",
                f"@pytest.mark.fusion_unit({', '.join(arguments)}, block={_literal(unit.block)})",
            ]
            lines += [f"def test_{name}(fusion_unit):", f"    fusion_unit.{claim}"]
    return "\n".join(lines) + "\n"


def _selector(capture: CaptureReport, unit: UnitReport) -> str:
    """The chain reads best. The unit's name serves where the chain would not single it out."""
    twins = sum((other.block, other.members) == (unit.block, unit.members) for other in capture.units)
    return unit.name if twins > 1 or "+" in "".join(unit.members) else unit.chain


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
