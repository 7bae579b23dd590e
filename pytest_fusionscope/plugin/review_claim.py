"""The `fusion_review` fixture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import pytest

from pytest_fusionscope.api.profile import Profile
from pytest_fusionscope.api.reviews import (
    Review,
    ReviewResult,
    short_title,
    verdict_line,
    why_no_review,
)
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

    def _fail(self, cause: str, claim: str) -> NoReturn:
        """The cause comes first, since pytest's summary shows one line."""
        __tracebackhide__ = True
        raise AssertionError(f"{printable(cause)}\nclaim: {claim}\n{self._result.text(verbose=True)}")

    def _assert_each(self, claim: str, fault: Callable[[Review], str | None]) -> None:
        __tracebackhide__ = True
        if not self.reviews:
            self._fail(why_no_review(self._result.report), claim)
        for cause in filter(None, map(fault, self.reviews)):
            self._fail(cause, claim)

    def _assert_no_objection(self, claim: str) -> None:
        """Equal work and busy counts say nothing for a change that is not engaged, or that slows the step."""
        __tracebackhide__ = True
        if objections := self._result.report.objections:
            self._fail(objections[0], claim)

    def assert_equal_work(self) -> None:
        """The work arithmetic closes. Unverified is not equal."""
        __tracebackhide__ = True
        self._assert_no_objection(claim := "both arms do equal work")
        self._assert_each(claim, _work_fault)

    def assert_busy_not_higher(self) -> None:
        """Core busy counts are known, comparable, and not higher beyond the noise."""
        __tracebackhide__ = True
        self._assert_no_objection(claim := "core busy is not higher after the fusion")
        self._assert_each(claim, _busy_fault)

    def assert_verdict(self, *allowed: str) -> None:
        """Each verdict is one of `allowed`."""
        __tracebackhide__ = True
        if not allowed or not set(allowed) <= set(Verdict):
            raise ValueError(f"the verdicts are {', '.join(Verdict)}, not {allowed}")
        claim = f"the verdict is {' or '.join(allowed)}"
        if set(allowed) <= CLOSING:
            self._assert_no_objection(claim)
        self._assert_each(claim, lambda review: None if review.verdict in allowed else verdict_line(review))

    def assert_verdict_unchanged(self) -> None:
        """No verdict changed and no figure worsened since the record, which only --fusion-update writes."""
        __tracebackhide__ = True
        self._assert_each(claim := "the verdict is unchanged", lambda _: None)
        result = self._result
        record_files.check(self._item, "verdict", result.write_record, result.regressions_since, result)
        # A record must not make a slower step the accepted state.
        if any(review.verdict is Verdict.STEP_LOSS for review in self.reviews):
            self._assert_no_objection(claim)

    def assert_isolated(self, domain: str, *, dims: Sequence[str] = (), kernel: str = "*") -> None:
        """No shape outside `domain` got slower or changed kernel. `dims` names the first input's axes."""
        __tracebackhide__ = True
        claim = f"the change touches only {domain}"
        if self.outcome is Outcome.UNKNOWN:
            self._fail(why_no_review(self._result.report), claim)
        if found := self._result.isolated_to(domain, dims, kernel).report.leaks:
            raise AssertionError(as_lines([f"outside the domain, {found[0]}", f"claim: {claim}", *found[1:]]))

    def assert_holds_across_sizes(self, *pairs: tuple[Globs, Globs]) -> None:
        """The Amdahl check: the saving keeps its percentage in these further (before, after) arms."""
        __tracebackhide__ = True
        sizes = self._result.across_sizes(self._review(*pair) for pair in pairs).report.sizes
        if sizes and not sizes.holds:
            raise AssertionError(printable(sizes.message))


def _work_fault(review: Review) -> str | None:
    if review.work is WorkStatus.EQUAL:
        return None
    if review.verdict is Verdict.UNEQUAL_WORK:
        return verdict_line(review)
    return f"the work of {short_title(review)} is {review.work}: {review.work_arithmetic}"


def _busy_fault(review: Review) -> str | None:
    title = short_title(review)
    if review.work is WorkStatus.UNEQUAL:
        return _work_fault(review)
    if review.busy_ratio is None:
        return f"the busy counts of {title} are unavailable; collect both arms with pipe counters"
    if review.busy_higher:
        return f"{title} keeps the core busy {review.busy_ratio:.2f} times as long"
    return None
