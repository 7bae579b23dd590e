"""A device's measured limits. They always come from the user."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json
from pytest_fusionscope.base.settings import Settings

PEAKS_SCHEMA = 1
HOW_TO_GET_PEAKS = (
    "there are no default peaks: give --peak-bw-gbps and --peak-tflops, "
    "or --peaks FILE from `fusionscope probe` "
    "(under pytest, --fusion-peak-bw-gbps, --fusion-peak-tflops and --fusion-peaks)"
)


@dataclass(frozen=True)
class Peaks:
    bw_gbps: float
    tflops: float
    fixed_overhead_us: float | None = None
    noise_floor_pct: float | None = None

    def memory_us(self, byte_count: float) -> float:
        return byte_count / self.bw_gbps / 1e3

    def compute_us(self, flops: float) -> float:
        return flops / self.tflops / 1e6


def load_peaks(settings: Settings, *, required: bool = False) -> Peaks | None:
    """A figure given directly overrides the file's."""
    stored = _read(Path(settings.peaks)) if settings.peaks else {}
    bandwidth = settings.peak_bw_gbps or stored.get("bw_gbps")
    tflops = settings.peak_tflops or stored.get("tflops_bf16")
    if bandwidth and tflops:
        return Peaks(bandwidth, tflops, stored.get("fixed_overhead_us"), stored.get("noise_floor_pct"))
    if required or bandwidth or tflops:
        raise FusionscopeError(f"both peaks are needed, and {HOW_TO_GET_PEAKS}")
    return None


def _read(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise FusionscopeError(f"{path}: not a peak file; write one with `fusionscope probe --out FILE`")
    if stored.get("schema", PEAKS_SCHEMA) != PEAKS_SCHEMA:
        raise FusionscopeError(f"{path}: schema {stored['schema']!r} is from a later release; upgrade")
    if stored.get("plausible", True) is not True:
        raise FusionscopeError(
            f"{path}: the probe marked these peaks implausible; run it again on an idle device"
        )
    for key in ("bw_gbps", "tflops_bf16", "fixed_overhead_us", "noise_floor_pct"):
        value, is_peak = stored.get(key), key in ("bw_gbps", "tflops_bf16")
        if value is None and not is_peak:
            continue
        if not isinstance(value, int | float) or not 0 <= value < math.inf or (is_peak and not value):
            raise FusionscopeError(f"{path}: {key} must be a positive number, not {value!r}")
    return stored
