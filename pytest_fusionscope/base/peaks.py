"""A device's measured limits. They always come from the user."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.validation import NotNegative, Positive, refuse_later, validated

PEAKS_SCHEMA = 1
PEAKS_NEEDED = (
    "both peaks are needed, and there are no default peaks: give --peak-bw-gbps and --peak-tflops, "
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


class PeakFile(msgspec.Struct):
    """What is read of the file that `fusionscope probe` writes."""

    bw_gbps: Positive
    tflops_bf16: Positive
    fixed_overhead_us: NotNegative | None = None
    noise_floor_pct: NotNegative | None = None


def load_peaks(settings: Settings) -> Peaks | None:
    """A figure given directly overrides the file's."""
    bandwidth, tflops = settings.peak_bw_gbps, settings.peak_tflops
    if settings.peaks:
        stored = _read(Path(settings.peaks))
        return Peaks(
            bandwidth or stored.bw_gbps,
            tflops or stored.tflops_bf16,
            stored.fixed_overhead_us,
            stored.noise_floor_pct,
        )
    if bandwidth and tflops:
        return Peaks(bandwidth, tflops)
    if bandwidth or tflops:
        raise FusionscopeError(PEAKS_NEEDED)
    return None


def _read(path: Path) -> PeakFile:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise FusionscopeError(f"{path}: not a peak file; write one with `fusionscope probe --out FILE`")
    refuse_later(schema := stored.get("schema", PEAKS_SCHEMA), PEAKS_SCHEMA, path)
    if schema != PEAKS_SCHEMA:
        raise FusionscopeError(f"{path}: schema {schema!r} must be the number {PEAKS_SCHEMA}")
    if stored.get("plausible", True) is not True:
        raise FusionscopeError(
            f"{path}: the probe marked these peaks implausible; run it again on an idle device"
        )
    return validated(stored, PeakFile, path)
