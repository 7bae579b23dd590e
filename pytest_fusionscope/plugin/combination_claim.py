"""The `fusion_combination` fixture."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_fusionscope.benefit.lookup import select_blocks
from pytest_fusionscope.plugin.profile import Profile
from pytest_fusionscope.report.review_report import combination_text
from pytest_fusionscope.review.combinations import measure, predict


class CombinationClaim:
    """Microseconds are ceilings per repeat of the block if predicted, and savings per step if measured."""

    def __init__(
        self, item: pytest.Item, profile: Profile, capture_id: str | None, arguments: dict[str, Any]
    ) -> None:
        if capture_id is None:
            arms = {name: profile.arm(globs) for name, globs in arguments["arms"].items()}
            result = measure(
                profile.arm(arguments["base"]), arms, profile.arm(arguments["combined"]), profile.method
            )
        else:
            result = predict(
                select_blocks(profile.drawn_analysis(capture_id), arguments.get("block")), arguments["chains"]
            )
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

    def _assert(self, holds: bool, claim: str) -> None:
        __tracebackhide__ = True
        if not holds:
            raise AssertionError(f"claim: {claim}\n{combination_text(self._result)}")

    def assert_additive(self) -> None:
        __tracebackhide__ = True
        self._assert(self.additive is True, "the gains add up")

    def assert_not_additive(self) -> None:
        __tracebackhide__ = True
        self._assert(self.additive is False, "the gains do not add up")

    def assert_claim_within_bound(self, claimed_pct: float) -> None:
        """Together they give this percentage of the block, or of the step when measured."""
        __tracebackhide__ = True
        self._assert(
            self._result.supports(claimed_pct / 100 * self._result.total_us),
            f"together they save {claimed_pct:g}%",
        )
