"""The test file that `fusionscope init` writes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_fusionscope.analysis.results import Analysis, Unit
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.report.plan_text import why_unsettled

# Leaves room for the run-to-run movement of a fresh capture.
_MARGIN = 0.8
# An item of more kernels reads better by its title.
_LONGEST_CHAIN = 6


def starter_tests(
    captures: Sequence[Analysis], fused: Mapping[str, Mapping[str, int | None]], command: str
) -> str:
    """`fused` gives each capture's fused operators, with their calls a step unless they run at every site."""
    lines = [
        "# One claim per item of the plan, and one per fusion unit. Keep those that you mean to act on.",
        "# Each floor is a fifth below the low end of its estimate. A claim fails once its change is made.",
        "# One guard per fused kernel. Add assert_no_regression() to catch more, and record it",
        "# with --fusion-update.",
        f"# Run: {' '.join(command.splitlines())}",
        "",
        "import pytest",
    ]
    used: set[str] = set()
    for capture in captures:
        where = [f"capture={_literal(capture.id)}"] if len(captures) > 1 else []
        tests = (*_item_claims(capture), *_unit_claims(capture), *_guards(fused[capture.id]))
        for title, fixture, (before, after), assertions in tests:
            name = re.sub(r"\W+", "_", f"{capture.id}_" * bool(where) + title, flags=re.ASCII).lower()
            while name in used:
                name += "_"
            used.add(name)
            lines += ["", "", f"@pytest.mark.{fixture}({', '.join([*before, *where, *after])})"]
            lines += [f"def test_{name}({fixture}):", *(f"    {fixture}.{each}" for each in assertions)]
    return "\n".join(lines) + "\n"


class _Test(NamedTuple):
    title: str
    fixture: str
    # The marker's arguments before and after `capture=`.
    arguments: tuple[list[str], list[str]]
    assertions: list[str]


def claim_count(capture: Analysis) -> int:
    return len(list(_item_claims(capture))) + len(capture.units)


def _item_claims(capture: Analysis) -> Iterator[_Test]:
    """Claims on a capture that is not drawn would only skip."""
    for item in capture.plan if capture.drawn else ():
        call = (item.call or "").rsplit(".", 1)[-1]
        chain = item.chains[0] if len(item.members) <= _LONGEST_CHAIN else ""
        names = filter(
            None, (item.title, chain) if item.kind is ItemKind.REMOVE else (call, chain, item.title)
        )
        unique = (name for name in names if sum(each.is_named(name) for each in capture.plan) == 1)
        if name := next(unique, None):
            floor = None if why_unsettled(item, capture.model, floor=True) else _floor(item.step_pct)
            assertions = [
                f'assert_recommended("{item.kind}")',
                *[f"assert_benefit(at_least={floor})"] * bool(floor),
            ]
            yield _Test(f"{item.kind}_{name.strip('_')}", "fusion_item", ([_literal(name)], []), assertions)


def _unit_claims(capture: Analysis) -> Iterator[_Test]:
    for unit in capture.units:
        floor = _floor(unit.benefit_pct)
        arguments = [_literal(_selector(capture, unit))], [f"block={_literal(unit.block)}"]
        assertion = f"assert_benefit(at_least={floor})" if floor else "assert_recommended()"
        yield _Test(unit.name, "fusion_unit", arguments, [assertion])


def _floor(ends: Range | None) -> float | None:
    return math.floor(100 * _MARGIN * ends[0]) / 100 if ends else None


def _guards(fused: Mapping[str, int | None]) -> Iterator[_Test]:
    for op, calls in fused.items():
        partly = "" if calls is None else ", everywhere=False" + f", at_least={calls}" * (calls > 1)
        yield _Test(
            f"{op}_stays_fused", "fusion_guard", ([], []), [f"assert_engaged({_literal(op)}{partly})"]
        )


def _selector(capture: Analysis, unit: Unit) -> str:
    """The chain reads best. The unit's name serves where the chain would not single it out."""
    twins = sum((other.block, other.members) == (unit.block, unit.members) for other in capture.units)
    return unit.name if twins > 1 or "+" in "".join(unit.members) else unit.chain


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
