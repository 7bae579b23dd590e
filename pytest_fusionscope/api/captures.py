"""`load`, and the check of whether captures are qualified."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_fusionscope.analysis.results import Qualification, qualification_of
from pytest_fusionscope.api.workspace import Capture, Where, Workspace
from pytest_fusionscope.base.text import as_lines
from pytest_fusionscope.report.documents import document_text
from pytest_fusionscope.report.terminal import qualification_lines


def load(path: Where, *, extensions: Iterable[object] = (), **settings: Any) -> list[Capture]:
    """Read the captures at `path`, one for each run and device. The other functions take them for paths."""
    return Workspace(settings, extensions).captures(path)


@dataclass(frozen=True)
class Qualifications:
    captures: Sequence[Qualification]

    @property
    def errors(self) -> list[str]:
        return [capture.error for capture in self.captures if capture.error]

    @property
    def holds(self) -> bool:
        return all(capture.qualified or capture.allowed for capture in self.captures)

    def json_text(self) -> str:
        return document_text({"captures": self.captures})

    def __str__(self) -> str:
        return as_lines(
            line for each in self.captures if not each.error for line in qualification_lines(each)
        )


def qualify(workspace: Workspace, path: Where) -> Qualifications:
    reports = workspace.each(
        path,
        lambda capture: qualification_of(capture, workspace.settings),
        lambda capture_id, error: Qualification(id=capture_id, error=error),
        # pre-commit names the files one by one, and only those that changed.
        whole_exports=True,
    )
    return Qualifications(list(reports))
