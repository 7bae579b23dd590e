"""One thing that a check has to say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pytest_fusionscope.base.text import printable


@dataclass(frozen=True)
class Finding:
    """An `error` fails its check; a `warning` qualifies the result."""

    code: str
    message: str
    severity: Literal["error", "warning"] = "error"
    line: int | None = None
    column: str | None = None

    def render(self, path: str) -> str:
        place = path if self.line is None else f"{path}:{self.line}"
        column = f" {self.column}" if self.column else ""
        return printable(f"{place}: {self.code}{column}: {self.message}")

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "line": self.line,
            "column": self.column,
            "message": self.message,
        }


def warning(code: str, message: str) -> Finding:
    return Finding(code, message, "warning")
