"""The `fusion_review` fixture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_fusionscope.api.profile import Profile
from pytest_fusionscope.api.reviews import ReviewReport, ReviewResult
from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.base.verdicts import CLOSING, Outcome, Verdict, WorkStatus
from pytest_fusionscope.plugin import record_files

Globs = str | Sequence[str]


class ReviewClaim:
    """Assertions hold for every fusion found, and fail if none is."""

    def __init__(self, item: pytest.Item, profile: Profile, arguments: dict[str, Any]) -> None:
        self._item, self._profile = item, profile
        self._names = arguments.get("replaced"), arguments.get("fused")
        self._result = result = self._review(arguments["before"], arguments["after"])
        self.reviews = result.reviews
        self.outcome = result.outcome
        self.drift = result.drift
        # xdist carries only built-in types, so enums go as plain text.
        item.user_properties.append(("outcome", str(self.outcome)))
        for review in self.reviews:
            figures = {name: getattr(review, name) for name in ("before_us", "after_us", "busy_ratio")}
            item.user_properties.append(("verdict", str(review.verdict)))
            item.user_properties += [
                (name, float(value)) for name, value in figures.items() if value is not None
            ]
        if out := item.config.getoption("fusion_out"):
            reviews = item.config.invocation_params.dir / out / "reviews"
            result.write(reviews / item.path.stem / record_files.file_stem(item))

    def __repr__(self) -> str:
        return f"<fusion_review {', '.join(review.title for review in self.reviews) or 'of no fusion'}>"

    def _review(self, before: Globs, after: Globs) -> ReviewResult:
        return self._profile.review(before, after, *self._names)

    @property
    def escalation_note(self) -> str:
        """Markdown for the kernel's author; empty unless a verdict is a defect."""
        return self._result.escalation_note

    def _assert_each(self, claim: str, holds: Callable[[ReviewReport], bool]) -> None:
        __tracebackhide__ = True
        if not self.reviews or not all(map(holds, self.reviews)):
            raise AssertionError(f"claim: {claim}\n{self._result}")

    def _assert_no_objection(self) -> None:
        """Equal work and busy counts say nothing for a change that is not engaged, or that slows the step."""
        __tracebackhide__ = True
        if objections := self._result.report.objections:
            raise AssertionError(f"{printable(objections[0])}\n{self._result}")

    def assert_equal_work(self) -> None:
        """The work arithmetic closes. Unverified is not equal."""
        __tracebackhide__ = True
        self._assert_no_objection()
        self._assert_each("both arms do equal work", lambda review: review.work is WorkStatus.EQUAL)

    def assert_busy_not_higher(self) -> None:
        """Core busy counts are known, comparable, and not higher beyond the noise."""
        __tracebackhide__ = True
        self._assert_no_objection()
        self._assert_each(
            "core busy is not higher after the fusion",
            lambda review: (
                review.busy_ratio is not None
                and not review.busy_higher
                and review.work is not WorkStatus.UNEQUAL
            ),
        )

    def assert_verdict(self, *allowed: str) -> None:
        """Each verdict is one of `allowed`."""
        __tracebackhide__ = True
        if not allowed or not set(allowed) <= set(Verdict):
            raise ValueError(f"the verdicts are {', '.join(Verdict)}, not {allowed}")
        if set(allowed) <= CLOSING:
            self._assert_no_objection()
        self._assert_each(f"the verdict is {' or '.join(allowed)}", lambda review: review.verdict in allowed)

    def assert_verdict_unchanged(self) -> None:
        """No verdict changed and no figure worsened since the record, which only --fusion-update writes."""
        __tracebackhide__ = True
        self._assert_each("there is a fusion to record", lambda _: True)
        result = self._result
        record_files.check(self._item, "verdict", result.write_record, result.regressions_since, result)
        # A record must not make a slower step the accepted state.
        if any(review.verdict is Verdict.STEP_LOSS for review in self.reviews):
            self._assert_no_objection()

    def assert_isolated(self, domain: str, *, dims: Sequence[str] = (), kernel: str = "*") -> None:
        """No shape outside `domain` got slower or changed kernel. `dims` names the first input's axes."""
        __tracebackhide__ = True
        if self.outcome is Outcome.UNKNOWN:
            raise AssertionError(f"claim: the change touches only {domain}\n{self._result}")
        if found := self._result.isolated_to(domain, dims, kernel).report.leaks:
            raise AssertionError(as_lines([f"claim: the change touches only {domain}", *found]))

    def assert_holds_across_sizes(self, *pairs: tuple[Globs, Globs]) -> None:
        """The Amdahl check: the saving keeps its percentage in these further (before, after) arms."""
        __tracebackhide__ = True
        sizes = self._result.across_sizes(self._review(*pair) for pair in pairs).report.sizes
        if sizes and not sizes.holds:
            raise AssertionError(printable(sizes.message))
