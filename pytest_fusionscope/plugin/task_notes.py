"""What tasks measured, at the end of the run. It travels in the tests' reports, so it works under xdist."""

from __future__ import annotations

from typing import Any

from pytest_fusionscope.base.text import printable

PROPERTY = "fusion_task"


def summarise(terminalreporter: Any) -> None:
    reports = (
        report
        for outcome in ("passed", "failed", "skipped")
        for report in terminalreporter.stats.get(outcome, ())
    )
    notes = [
        (report.nodeid, text)
        for report in reports
        for name, text in getattr(report, "user_properties", ())
        if name == PROPERTY and report.when == "call"
    ]
    if notes:
        terminalreporter.section("fusion tasks")
    for test, text in sorted(notes):
        terminalreporter.line(printable(f"{test}: {text}"))
