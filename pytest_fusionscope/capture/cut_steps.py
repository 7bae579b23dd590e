"""What an analysis starts from."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.capture.model import Capture


def with_whole_steps(capture: Capture) -> Capture:
    """The mended capture, with the findings of its steps among its own."""
    if not capture.steps.findings:
        return capture
    return replace(capture.mended(), findings=(*capture.findings, *capture.steps.findings))
