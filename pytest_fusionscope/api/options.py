"""The settings that have a flag. The commands and the plugin both take them from here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple


class Option(NamedTuple):
    setting: str
    flag: str
    help: str
    # Further arguments of argparse.
    parsing: Mapping[str, Any]


_NUMBER = {"type": float, "metavar": "N"}
PEAK_OPTIONS = (
    Option("peaks", "peaks", "a peak file from `fusionscope probe`", {"metavar": "FILE"}),
    Option("peak_bw_gbps", "peak-bw-gbps", "memory bandwidth, in GB/s", _NUMBER),
    Option("peak_tflops", "peak-tflops", "bf16 matrix peak, in TFLOP/s", _NUMBER),
)
PRICING_OPTIONS = (
    Option("model", "model", "the benefit model, such as L0+ (the default) or L1", {"metavar": "NAME"}),
    Option("dataflow", "dataflow", "a recording from `record_dataflow`", {"metavar": "FILE"}),
    Option("source", "source", "the model's Python file; never run", {"action": "append", "metavar": "FILE"}),
    *PEAK_OPTIONS,
)
OPTIONS = (
    *PRICING_OPTIONS,
    Option("chip", "chip", "910A, 310P, 310B, A2, A3 or 950; by default the run's own", {"metavar": "NAME"}),
    Option("structure_only", "structure-only", "units without numbers", {"action": "store_true"}),
    Option("stacks", "no-stacks", "skip call stacks", {"action": "store_false"}),
)
# pytest's flags are the commands' with this in front.
PYTEST_PREFIX = "fusion-"


def add_options(add: Callable[..., object], options: Iterable[Option], prefix: str = "") -> None:
    for option in options:
        dest = _destination(option, prefix)
        add(f"--{prefix}{option.flag}", dest=dest, default=None, help=option.help, **option.parsing)


def given_settings(parsed: object, prefix: str = "") -> dict[str, Any]:
    values = ((option.setting, getattr(parsed, _destination(option, prefix), None)) for option in OPTIONS)
    return {setting: value for setting, value in values if value is not None}


def as_pytest_flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for option in (option for option in OPTIONS if option.setting in settings):
        flag, given = f"--{PYTEST_PREFIX}{option.flag}", settings[option.setting]
        values = given if isinstance(given, list) else [given]
        flags += [flag if isinstance(value, bool) else f"{flag}={value}" for value in values]
    return flags


def _destination(option: Option, prefix: str) -> str:
    return prefix.replace("-", "_") + option.setting
