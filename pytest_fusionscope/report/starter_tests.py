"""The test file that `fusionscope init` writes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.base.text import literal
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.report.plan_text import why_unsettled

# Leaves room for the run-to-run movement of a fresh capture.
_MARGIN = 0.8
# An item of more kernels reads better by its title.
_LONGEST_CHAIN = 6
_NO_REGRESSION = "assert_no_regression()"


class StarterTests(NamedTuple):
    text: str
    # By capture id, the test that checks that capture against its record.
    recorded: dict[str, str]


def starter_tests(
    captures: Sequence[Analysis], engaged: Mapping[str, Mapping[str, str]], command: str
) -> StarterTests:
    """`engaged` gives each capture's fused operators, with the assertion for each."""
    lines = [
        "# One claim per item of the plan. Keep those that you mean to act on.",
        "# Each floor is a fifth below the low end of its estimate. A claim fails once its change is made.",
        "# One guard per fused kernel, and one against a record, which --fusion-update renews.",
        f"# Run: {' '.join(command.splitlines())}",
        "",
        "import pytest",
    ]
    used: set[str] = set()
    recorded = {}
    for capture in captures:
        where = [f"capture={literal(capture.id)}"] if len(captures) > 1 else []
        guards = _guards(engaged[capture.id]) if capture.id in engaged else ()
        for title, fixture, (before, after), assertions in (*_item_claims(capture), *guards):
            name = re.sub(r"\W+", "_", f"{capture.id}_" * bool(where) + title, flags=re.ASCII).lower()
            while name in used:
                name += "_"
            used.add(name)
            if assertions == [_NO_REGRESSION]:
                recorded[capture.id] = f"test_{name}"
            lines += ["", "", f"@pytest.mark.{fixture}({', '.join([*before, *where, *after])})"]
            lines += [f"def test_{name}({fixture}):", *(f"    {fixture}.{each}" for each in assertions)]
    return StarterTests("\n".join(lines) + "\n", recorded)


class _Test(NamedTuple):
    title: str
    fixture: str
    # The marker's arguments before and after `capture=`.
    arguments: tuple[list[str], list[str]]
    assertions: list[str]


def claim_count(capture: Analysis) -> int:
    return len(list(_item_claims(capture)))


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
            yield _Test(f"{item.kind}_{name.strip('_')}", "fusion_item", ([literal(name)], []), assertions)


def _floor(ends: Range | None) -> float | None:
    return math.floor(100 * _MARGIN * ends[0]) / 100 if ends else None


def _guards(engaged: Mapping[str, str]) -> Iterator[_Test]:
    for op, assertion in engaged.items():
        yield _Test(f"{op}_stays_fused", "fusion_guard", ([], []), [assertion])
    yield _Test("no_regression", "fusion_guard", ([], []), [_NO_REGRESSION])
