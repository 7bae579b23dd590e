"""The `fusion_guard` fixture."""

from __future__ import annotations

import warnings
from functools import partial

import pytest

from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.plugin import record_files


class GuardClaim:
    """Keeps a fusion in place. It needs only today's capture, with or without counters."""

    def __init__(self, item: pytest.Item, guard: Guard) -> None:
        self._item, self._guard = item, guard
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"<fusion_guard {self._guard.capture.id}>"

    def _warn_of_rows(self) -> None:
        for message in self._guard.row_warnings():
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(pytest.PytestWarning(message), stacklevel=3)

    def assert_engaged(
        self, operator: str, *, replaces: str | None = None, everywhere: bool = True, at_least: int = 1
    ) -> None:
        """It runs, and no unfused site of it survives. For a kernel of your own, say what it `replaces`."""
        __tracebackhide__ = True
        self._warn_of_rows()
        if fault := self._guard.not_engaged(operator, replaces, everywhere=everywhere, at_least=at_least):
            raise AssertionError(fault)
        if everywhere and not replaces and not self._guard.knows_unfused(operator):
            message = (
                f"the unfused form of {operator!r} is not known, so this checks only that it runs; "
                'name the form with replaces="A+B", or pass everywhere=False'
            )
            warnings.warn(pytest.PytestWarning(message), stacklevel=2)

    def assert_absent(self, chain: str, *, at_most: int = 0) -> None:
        """This chain of operators runs nowhere, or `at_most` times a step, as work that was hoisted does."""
        __tracebackhide__ = True
        if isinstance(at_most, bool) or not isinstance(at_most, int) or at_most < 0:
            raise ValueError(f"at_most must be a whole number, 0 or more, not {at_most!r}")
        self._warn_of_rows()
        if fault := self._guard.present(chain, at_most):
            raise AssertionError(fault)

    def assert_no_regression(self, *, time: bool = False) -> None:
        """No fusion came apart and no work changed since the record. With `time`, the step is no slower."""
        __tracebackhide__ = True
        self._warn_of_rows()
        regressions_since = partial(self._guard.regressions_since, time=time)
        record_files.check(self._item, "guard", self._guard.write_record, regressions_since)
