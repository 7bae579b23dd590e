"""`[tool.fusionscope]` in pyproject.toml."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError

MODELS = ("L0", "L0+", "L1")


@dataclass(frozen=True)
class Settings:
    model: str = "L0+"
    structure_only: bool = False
    stacks: bool = True
    source: tuple[str, ...] = ()
    peaks: str | None = None
    peak_bw_gbps: float | None = None
    peak_tflops: float | None = None
    allow_unqualified: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    min_share_pct: float = 0.5
    noise_sigmas: float = 1.5
    runner_up_pct: float = 80.0
    theory_margin_pct: float = 10.0
    min_noise_pct: float = 0.5
    total_noise_pct: float = 2.0
    shape_noise_pct: float = 35.0
    busy_noise_pct: float = 5.0
    size_tolerance_pct: float = 25.0

    def overridden(self, **flags: Any) -> Settings:
        """Apply the flags that were given; None means not given."""
        given = {name: _checked(name, value, "a flag") for name, value in flags.items() if value is not None}
        if "peaks" in given:
            given = {"peak_bw_gbps": None, "peak_tflops": None} | given
        return replace(self, **given)


_TYPES = {field.name: str(field.type) for field in fields(Settings)}


def load_settings(start: Path | None = None) -> Settings:
    """Read the nearest pyproject.toml at or above `start`. Paths in it are relative to that file."""
    folder = (start or Path.cwd()).absolute()
    path = next((p for d in (folder, *folder.parents) if (p := d / "pyproject.toml").is_file()), None)
    if path is None:
        return Settings()
    values = {}
    for key, value in _read_table(path).items():
        name = key.replace("-", "_")
        if name not in _TYPES:
            raise FusionscopeError(
                f"{path}: [tool.fusionscope] has no setting {key!r}; the settings are {', '.join(_TYPES)}"
            )
        values[name] = _checked(name, value, str(path))
    if "peaks" in values:
        values["peaks"] = str(path.parent / values["peaks"])
    values["source"] = tuple(str(path.parent / source) for source in values.get("source", ()))
    return Settings(**values)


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
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FusionscopeError(f"{path}: cannot read [tool.fusionscope]: {error}") from error


def _checked(name: str, value: Any, origin: str) -> Any:
    kind = _TYPES[name]
    if kind.startswith("tuple"):
        values = [value] if isinstance(value, str) else value
        if isinstance(values, list | tuple) and all(isinstance(item, str) for item in values):
            return tuple(values)
        expected = "a list of strings"
    elif kind.startswith("float"):
        is_peak = name.startswith("peak")
        if type(value) in (int, float) and math.isfinite(value) and (value > 0 if is_peak else value >= 0):
            return float(value)
        expected = "a number above 0" if is_peak else "a number, 0 or more"
    elif name == "model":
        if value in MODELS:
            return value
        expected = "one of " + ", ".join(MODELS)
    else:
        if isinstance(value, bool if kind == "bool" else str):
            return value
        expected = "true or false" if kind == "bool" else "a string"
    raise FusionscopeError(f"{origin}: {name} must be {expected}, not {value!r}")
