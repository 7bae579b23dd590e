"""The markers and their arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.plugin.failures import as_failure

if TYPE_CHECKING:
    from pytest_fusionscope.api.profile import Profile

HELP = (
    "fusion_unit(chain, capture=None, block=None): the unit that a claim is about, such as 'Add+RmsNorm'",
    "fusion_item(name, capture=None): the plan item that a claim is about, by its members, operator, "
    "call or title",
    "fusion_review(before, after, replaced=None, fused=None): the arms to review, as globs of capture ids",
    "fusion_combination(*chains, capture=None, block=None): candidates that may be rivals; "
    "or, measured, fusion_combination(base=, arms={}, combined=)",
    "fusion_guard(capture=None): the capture in which fusions must stay in place",
    "fusion_builtin: a check that --fusion-profile collects on its own",
)
_GLOBS = (str, list, tuple)
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {
    "fusion_unit": {"capture": (str,), "block": (str, int)},
    "fusion_item": {"capture": (str,)},
    "fusion_guard": {"capture": (str,)},
    "fusion_review": {"before": _GLOBS, "after": _GLOBS, "replaced": (str,), "fused": (str,)},
    "fusion_combination": {
        "capture": (str,),
        "block": (str, int),
        "base": _GLOBS,
        "arms": (dict,),
        "combined": _GLOBS,
    },
}
CLAIMS = tuple(_KEYWORDS)
_MEASURED = {"base", "arms", "combined"}


def arguments(node: pytest.Item, name: str) -> dict[str, Any] | None:
    """The marker's arguments by name, or None if the test does not carry it."""
    marker = node.get_closest_marker(name)
    if marker is None:
        return None

    def error(problem: str) -> FusionscopeError:
        usage = next(line for line in HELP if line.startswith(name))
        return FusionscopeError(f"{node.nodeid}: @pytest.mark.{name} {problem}; usage: {usage}")

    for key, value in marker.kwargs.items():
        if key not in _KEYWORDS[name]:
            raise error(f"has the unknown argument {key!r}")
        if value is not None and not isinstance(value, _KEYWORDS[name][key]):
            raise error(f"cannot take {key}={value!r}")
    given = {key: value for key, value in marker.kwargs.items() if value is not None}
    if not all(isinstance(chain, str) for chain in marker.args):
        raise error("takes chains as strings")
    if name in ("fusion_unit", "fusion_item"):
        if len(marker.args) != 1:
            raise error("takes exactly one chain")
        return given | {"chain": marker.args[0]}
    if name == "fusion_guard":
        if marker.args or node.get_closest_marker("fusion_review"):
            raise error("takes only capture=, and cannot share a test with fusion_review")
        return given
    if name == "fusion_review":
        if marker.args or not {"before", "after"} <= given.keys():
            raise error("needs before= and after=")
        return given
    if given.keys() & _MEASURED:
        if given.keys() != _MEASURED:
            raise error("takes base=, arms= and combined= together, and then no other keyword")
    elif len(marker.args) < 2:
        raise error("needs two or more chains")
    return given | {"chains": marker.args}


def required(node: pytest.Item, name: str) -> dict[str, Any]:
    found = arguments(node, name)
    if found is None:
        raise FusionscopeError(f"the {name} fixture needs @pytest.mark.{name}(...) on the test")
    return found


def validate(node: pytest.Item) -> None:
    """At collection, so that a misspelt argument fails even in a run that has no profile."""
    with as_failure():
        for name in CLAIMS:
            arguments(node, name)


def capture_ids(node: pytest.Item, profile: Profile) -> list[str]:
    """The captures that a test runs on, one test each."""
    claim = (
        arguments(node, "fusion_unit")
        or arguments(node, "fusion_item")
        or arguments(node, "fusion_combination")
    )
    guard = arguments(node, "fusion_guard") or {}
    if not claim and "capture" in guard:
        return profile.matching(guard["capture"])
    if claim and "base" in claim:
        return []
    if claim and "capture" in claim:
        return profile.matching(claim["capture"])
    if claim and len(profile) > 1:
        raise FusionscopeError(
            f'the profile holds {len(profile)} captures, so the marker needs capture="glob" '
            f'("*" for all); the ids are {", ".join(profile.ids[:40])}'
        )
    return profile.ids
