"""--fusion-require: a job that lost its profile must not turn green by skipping."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_fusionscope.plugin import markers


def _is_fusion_test(item: pytest.Item) -> bool:
    marked = any(map(item.get_closest_marker, (*markers.CLAIMS, "fusion_builtin")))
    return marked or "fusion_profile" in getattr(item, "fixturenames", ())


class NoSkips:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and not hasattr(report, "wasxfail") and _is_fusion_test(item):
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
            report.outcome = "failed"
            report.longrepr = f"--fusion-require allows no skip: {str(why).removeprefix('Skipped: ')}"
            vars(report)["fusion_required"] = True
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """pytest would count one that fails during set-up as an error."""
        return ("failed", "F", "FAILED") if getattr(report, "fusion_required", False) else None
