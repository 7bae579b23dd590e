"""The test file that `fusionscope init` writes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_fusionscope.report.model import (
    CaptureReport,
    UnitReport,
)

# Leaves room for the run-to-run movement of a fresh capture.
_MARGIN = 0.8


def starter_tests(
    captures: Sequence[CaptureReport], fused: Mapping[str, Mapping[str, int | None]], command: str
) -> str:
    """`fused` gives each capture's fused operators, with their calls a step unless they run at every site."""
    lines = [
        "# One claim per fusion unit. Each floor is a fifth below the low end of its estimate.",
        "# One guard per fused kernel. Add assert_no_regression() to catch more, and record it",
        "# with --fusion-update.",
        f"# Run: {' '.join(command.splitlines())}",
        "",
        "import pytest",
    ]
    used: set[str] = set()
    for capture in captures:
        where = [f"capture={_literal(capture.id)}"] if len(captures) > 1 else []
        for title, fixture, (before, after), assertion in (*_claims(capture), *_guards(fused[capture.id])):
            name = re.sub(r"\W+", "_", f"{capture.id}_" * bool(where) + title, flags=re.ASCII).lower()
            while name in used:
                name += "_"
            used.add(name)
            lines += ["", "", f"@pytest.mark.{fixture}({', '.join([*before, *where, *after])})"]
            lines += [f"def test_{name}({fixture}):", f"    {fixture}.{assertion}"]
    return "\n".join(lines) + "\n"


class _Test(NamedTuple):
    title: str
    fixture: str
    # The marker's arguments before and after `capture=`.
    arguments: tuple[list[str], list[str]]
    assertion: str


def _claims(capture: CaptureReport) -> Iterator[_Test]:
    for unit in capture.units:
        floor = math.floor(100 * _MARGIN * unit.benefit_pct[0]) / 100 if unit.benefit_pct else None
        arguments = [_literal(_selector(capture, unit))], [f"block={_literal(unit.block)}"]
        yield _Test(
            unit.name,
            "fusion_unit",
            arguments,
            f"assert_benefit(at_least={floor})" if floor else "assert_recommended()",
        )


def _guards(fused: Mapping[str, int | None]) -> Iterator[_Test]:
    for op, calls in fused.items():
        partly = "" if calls is None else ", everywhere=False" + f", at_least={calls}" * (calls > 1)
        yield _Test(f"{op}_stays_fused", "fusion_guard", ([], []), f"assert_engaged({_literal(op)}{partly})")


def _selector(capture: CaptureReport, unit: UnitReport) -> str:
    """The chain reads best. The unit's name serves where the chain would not single it out."""
    twins = sum((other.block, other.members) == (unit.block, unit.members) for other in capture.units)
    return unit.name if twins > 1 or "+" in "".join(unit.members) else unit.chain


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
