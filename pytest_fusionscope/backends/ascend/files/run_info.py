"""What a run's profiler_info file says of it."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json

_SETTINGS = {
    "common_config": ("with_stack", "with_modules", "with_flops", "record_shapes", "profile_memory"),
    "experimental_config": ("_profiler_level", "_aic_metrics", "_l2_cache"),
}


def rank_of(capture_id: str, root: Path) -> int | None:
    """In an export that holds several devices, each device is a rank."""
    if device := re.search(r"(?:^|/)device_(\d{1,9})$", capture_id):
        return int(device[1])
    names = (re.fullmatch(r"profiler_info_(\d+)\.json", path.name) for path in root.glob("profiler_info_*"))
    return next((int(name[1]) for name in names if name), None)


def settings_in(root: Path) -> dict[str, str]:
    """Empty where the run has no such file that can be read."""
    for path in sorted(root.glob("profiler_info*.json")):
        try:
            config = read_json(path)["config"]
            return {
                name.lstrip("_"): str(config[group][name])
                for group, names in _SETTINGS.items()
                for name in names
                if name in config.get(group, ())
            }
        except (FusionscopeError, KeyError, TypeError, AttributeError):
            continue
    return {}
