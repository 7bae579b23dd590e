"""The `fusion_review` fixture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text, write_atomically
from pytest_fusionscope.gate.review_records import VERDICTS, LaterRecord, malformed, read_record
from pytest_fusionscope.plugin import record_files
from pytest_fusionscope.plugin.profile import Profile
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.report.review_files import review_files
from pytest_fusionscope.report.review_report import comparison_text
from pytest_fusionscope.report.terminal import table_text
from pytest_fusionscope.review.comparison import compare
from pytest_fusionscope.review.isolation import leaks
from pytest_fusionscope.review.records import record_of, regressions
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.sizes import check_sizes

Globs = str | Sequence[str]


class ReviewClaim:
    """Assertions hold for every fusion found, and fail if none is."""

    def __init__(self, item: pytest.Item, profile: Profile, arguments: dict[str, Any]) -> None:
        self._item, self._profile = item, profile
        self._names = arguments.get("replaced"), arguments.get("fused")
        self._comparison = comparison = self._compare(arguments["before"], arguments["after"])
        self.reviews = comparison.reviews
        self.outcome = comparison.outcome
        self.drift = comparison.drift
        item.user_properties.append(("outcome", self.outcome))
        for review in self.reviews:
            figures = {
                name: getattr(review, name) for name in ("verdict", "before_us", "after_us", "busy_ratio")
            }
            item.user_properties += [(name, value) for name, value in figures.items() if value is not None]
        if out := item.config.getoption("fusion_out"):
            folder = (
                item.config.invocation_params.dir
                / out
                / "reviews"
                / item.path.stem
                / record_files.file_stem(item)
            )
            for name, text in review_files(comparison).items():
                write_atomically(folder / name, text)

    def __repr__(self) -> str:
        return f"<fusion_review {', '.join(review.title for review in self.reviews) or 'of no fusion'}>"

    def _compare(self, before: Globs, after: Globs) -> Comparison:
        old, new = self._profile.arm(before), self._profile.arm(after)
        if both := [capture.id for capture in old if capture in new]:
            raise FusionscopeError(f"before= and after= both match {', '.join(both)}; narrow one of them")
        return compare(old, new, self._profile.method, *self._names)

    @property
    def escalation_note(self) -> str:
        """Markdown for the kernel's author; empty unless a verdict is a defect."""
        return escalation_note(self._comparison)

    def _assert_each(self, claim: str, holds: Callable[[Review], bool]) -> None:
        __tracebackhide__ = True
        if not self.reviews or not all(map(holds, self.reviews)):
            raise AssertionError(f"claim: {claim}\n{comparison_text(self._comparison)}")

    def assert_equal_work(self) -> None:
        """The work arithmetic closes. Unverified is not equal."""
        __tracebackhide__ = True
        self._assert_each("both arms do equal work", lambda review: review.work == "equal")

    def assert_busy_not_higher(self) -> None:
        """Core busy counts are known, comparable, and not higher beyond the noise."""
        __tracebackhide__ = True
        self._assert_each(
            "core busy is not higher after the fusion",
            lambda review: (
                review.busy_ratio is not None and not review.busy_higher and review.work != "unequal"
            ),
        )

    def assert_verdict(self, *allowed: str) -> None:
        """Each verdict is one of `allowed`."""
        __tracebackhide__ = True
        if not allowed or not set(allowed) <= set(VERDICTS):
            raise ValueError(f"the verdicts are {', '.join(VERDICTS)}, not {allowed}")
        self._assert_each(f"the verdict is {' or '.join(allowed)}", lambda review: review.verdict in allowed)

    def assert_verdict_unchanged(self) -> None:
        """No verdict changed and no figure worsened since the record, which only --fusion-update writes."""
        __tracebackhide__ = True
        record_files.mark_read(self._item)
        self._assert_each("there is a fusion to record", lambda _: True)
        path, current = record_files.record_path(self._item), record_of(self._comparison)
        if self._item.config.getoption("fusion_update"):
            self._update(current)
            return
        if not path.exists():
            message = f"no verdict record at {path}; read this review, then write it with --fusion-update"
            raise AssertionError(f"{message}\n{comparison_text(self._comparison)}")
        recorded = read_record(path)
        if faults := list(malformed(recorded)):
            raise AssertionError("\n".join(fault.render(str(path)) for fault in faults))
        if rows := [list(map(str, row)) for row in regressions(recorded, current, self._comparison.settings)]:
            table = table_text(("review", "field", "old", "new"), rows, 110, figures=(1, 2, 3))
            raise AssertionError(
                f"the review changed since {path}\n{table}\nif that is meant, accept it with --fusion-update"
            )

    def _update(self, record: dict[str, Any]) -> None:
        path = record_files.record_path(self._item)
        try:
            read_record(path)
        except LaterRecord:
            raise
        except FusionscopeError:
            pass  # a missing or damaged record is what an update is for
        write_atomically(path, json_text(record, sort_keys=True))

    def assert_isolated(self, domain: str, *, dims: Sequence[str] = (), kernel: str = "*") -> None:
        """No shape outside `domain` got slower or changed kernel. `dims` names the first input's axes."""
        __tracebackhide__ = True
        parsed = Domain(domain)
        names = dims.replace(",", " ").split() if isinstance(dims, str) else dims
        if found := leaks(self._comparison, parsed, names or parsed.names, kernel):
            raise AssertionError("\n".join([f"claim: the change touches only {domain}", *found]))

    def assert_holds_across_sizes(self, *pairs: tuple[Globs, Globs]) -> None:
        """The Amdahl check: the saving keeps its percentage in these further (before, after) arms."""
        __tracebackhide__ = True
        sizes = check_sizes([self._comparison, *(self._compare(*pair) for pair in pairs)])
        if not sizes.holds:
            raise AssertionError(sizes.message)
