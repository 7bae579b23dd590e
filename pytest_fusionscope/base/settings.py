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
    """The manual's table is made from the comments."""

    # The benefit model: `L0`, `L0+`, `L1` or `durations`.
    model: Text = "L0+"
    # `910A`, `310P`, `310B`, `A2`, `A3` or `950`; by default the run's own.
    chip: Text | None = None
    # Draw units without figures, even for an unqualified capture.
    structure_only: Switch = False
    # Read call stacks. `--no-stacks` spares two passes over a large trace.
    stacks: Switch = True
    # A recording; by default `fusion_dataflow.json` in the run's folder.
    dataflow: Text | None = None
    # The model's Python files, which are read and never run.
    source: Texts = ()
    # A peak file from `fusionscope probe`.
    peaks: Text | None = None
    # Memory bandwidth, in place of that file.
    peak_bw_gbps: Positive | None = None
    # The bf16 matrix peak, in place of that file.
    peak_tflops: Positive | None = None
    # Python files or modules with hooks. They are run.
    extensions: Texts = ()
    # Globs of captures that may be unqualified.
    allow_unqualified: Texts = ()
    # The gate's rules to skip.
    ignore: Texts = ()
    # A unit must save this share of its block.
    min_share_pct: NotNegative = 0.5
    # An item must save this share of the step.
    min_step_pct: NotNegative = 0.1
    # Standard deviations that count as noise.
    noise_sigmas: NotNegative = 1.5
    # Warn if a second stream covers this much of the busiest one's time.
    runner_up_pct: NotNegative = 80.0
    # A kernel this near to its theory has nothing left to gain.
    theory_margin_pct: NotNegative = 10.0
    # A review's noise is never less than this.
    min_noise_pct: NotNegative = 0.5
    # How far whole runs differ, and a total's noise where that is unknown.
    total_noise_pct: NotNegative = 2.0
    # One site's noise where that is unknown.
    shape_noise_pct: NotNegative = 35.0
    # Busy counts that differ by less are equal.
    busy_noise_pct: NotNegative = 5.0
    # How far a saving's percentage may move across sizes.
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
