"""The settings: `[tool.fusionscope]` in pyproject.toml, overridden by flags or keyword arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.pyproject import nearest_table
from pytest_fusionscope.base.validation import NotNegative, Positive, Switch, Text, Texts, validated


class Settings(msgspec.Struct, frozen=True):
    model: Text = "L0+"
    chip: Text | None = None
    structure_only: Switch = False
    stacks: Switch = True
    dataflow: Text | None = None
    source: Texts = ()
    peaks: Text | None = None
    peak_bw_gbps: Positive | None = None
    peak_tflops: Positive | None = None
    extensions: Texts = ()
    allow_unqualified: Texts = ()
    ignore: Texts = ()
    min_share_pct: NotNegative = 0.5
    min_step_pct: NotNegative = 0.1
    noise_sigmas: NotNegative = 1.5
    runner_up_pct: NotNegative = 80.0
    theory_margin_pct: NotNegative = 10.0
    min_noise_pct: NotNegative = 0.5
    total_noise_pct: NotNegative = 2.0
    shape_noise_pct: NotNegative = 35.0
    busy_noise_pct: NotNegative = 5.0
    size_tolerance_pct: NotNegative = 25.0

    def overridden(self, **given: Any) -> Settings:
        """Apply flags or keyword arguments; None means not given."""
        given = {name: value for name, value in given.items() if value is not None}
        if "peaks" in given:
            given = {"peak_bw_gbps": None, "peak_tflops": None} | given
        return _checked(msgspec.structs.asdict(self) | given, "the options")


SETTING_NAMES = Settings.__struct_fields__


def load_settings(start: Path | None = None) -> Settings:
    """Read the nearest pyproject.toml at or above `start`. Paths in it are relative to that file."""
    found = nearest_table(start)
    if found is None:
        return Settings()
    path, table = found
    stored = _checked({key.replace("-", "_"): value for key, value in table.items()}, path)
    return msgspec.structs.replace(
        stored,
        dataflow=stored.dataflow and str(path.parent / stored.dataflow),
        peaks=stored.peaks and str(path.parent / stored.peaks),
        source=tuple(str(path.parent / source) for source in stored.source),
        extensions=tuple(
            str(path.parent / os.path.expanduser(each)) if each.endswith(".py") else each
            for each in stored.extensions
        ),
    )


def _checked(given: Mapping[str, Any], origin: object) -> Settings:
    values, defaults = {}, Settings()
    for name, value in given.items():
        if name not in SETTING_NAMES:
            raise FusionscopeError(
                f"{origin}: there is no setting {name!r}; the settings are {', '.join(SETTING_NAMES)}"
            )
        values[name] = _path_as_text(value)
        if isinstance(getattr(defaults, name), tuple):  # one item may stand for a list of one
            items = value if isinstance(value, list | tuple) else [value]
            values[name] = list(map(_path_as_text, items))
    return validated(values, Settings, origin)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
