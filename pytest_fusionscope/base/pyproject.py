"""Find and parse `[tool.fusionscope]`. It is apart from the settings so that the gate can stay quick."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError


def nearest_table(start: Path | None = None) -> tuple[Path, dict[str, Any]] | None:
    """The nearest pyproject.toml at or above `start`, and its table. None if there is nothing to apply."""
    folder = (start or Path.cwd()).absolute()
    path = next((p for d in (folder, *folder.parents) if os.path.isfile(p := d / "pyproject.toml")), None)
    table = _read_table(path) if path else None
    return (path, table) if path and table else None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "fusionscope" not in text:  # spares the gate the parser's import
            return {}
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return dict(tomllib.loads(text).get("tool", {}).get("fusionscope", {}))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FusionscopeError(f"{path}: cannot read [tool.fusionscope]: {error}") from error
