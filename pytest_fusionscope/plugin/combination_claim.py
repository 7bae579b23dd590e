"""The `fusion_combination` fixture."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_fusionscope.api.combinations import CombinationResult, combine_in
from pytest_fusionscope.api.profile import Profile

_ADDITIVITY = {
    True: "the gains add up",
    False: "the gains do not add up",
    None: "whether the gains add up cannot be told from these captures",
}


def measured(profile: Profile, arguments: dict[str, Any]) -> CombinationResult:
    arms = {name: profile.arm(globs) for name, globs in arguments["arms"].items()}
    return combine_in(
        profile.workspace, profile.arm(arguments["base"]), arms, profile.arm(arguments["combined"])
    )


class CombinationClaim:
    """Microseconds are ceilings per repeat of the block if predicted, and savings per step if measured."""

    def __init__(self, item: pytest.Item, result: CombinationResult) -> None:
        self._result = result
        self.singles_us = result.singles_us
        self.residual_us = result.residual_us
        self.combined_us = result.combined_us
        self.combined_pct = result.combined_pct
        self.shared_sites = result.shared_sites
        self.additive = result.additive
        item.user_properties += [("combined_us", round(result.combined_us, 4)), ("additive", result.additive)]

    def __repr__(self) -> str:
        return f"<fusion_combination {', '.join(self.singles_us)}>"

    def _assert(self, holds: bool, claim: str, cause: str) -> None:
        """The cause comes first, since pytest's summary shows one line."""
        __tracebackhide__ = True
        if not holds:
            raise AssertionError(f"{cause}\nclaim: {claim}\n{self._result}")

    def assert_additive(self) -> None:
        __tracebackhide__ = True
        self._assert(self.additive is True, _ADDITIVITY[True], _ADDITIVITY[self.additive])

    def assert_not_additive(self) -> None:
        __tracebackhide__ = True
        self._assert(self.additive is False, _ADDITIVITY[False], _ADDITIVITY[self.additive])

    def assert_claim_within_bound(self, claimed_pct: float) -> None:
        """Together they give this percentage of the block, or of the step when measured."""
        __tracebackhide__ = True
        self._assert(
            self._result.supports_pct(claimed_pct),
            f"together they save {claimed_pct:g}%",
            f"together they save {self.combined_pct:.2f}%, not {claimed_pct:g}%",
        )
