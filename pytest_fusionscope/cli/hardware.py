"""`fusionscope theory` and `fusionscope probe`."""

from __future__ import annotations

import argparse

from pytest_fusionscope.api import hardware
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import (
    HOLDS,
    IMPLAUSIBLE,
    print_json,
    print_json_text,
)


def theory(args: argparse.Namespace) -> int:
    result = hardware.theory(workspace_for(args), args.path, args.out)
    if args.json:
        print_json_text(result.json_text())
    else:
        print(result)
    return HOLDS


def measure_peaks(args: argparse.Namespace) -> int:
    peaks = hardware.measure_peaks(args.device, args.out)
    if args.json:
        print_json(peaks)
    else:
        print(
            f"{peaks['device']}: {peaks['bw_gbps']:,.1f} GB/s, {peaks['tflops_bf16']:,.3f} TFLOP/s in bf16, "
            f"{peaks['fixed_overhead_us']:.1f} us a launch, "
            f"noise floor {peaks['noise_floor_pct']:.1f}%; wrote {args.out}"
        )
        if not peaks["plausible"]:
            print(
                f"implausible: four times the work took under {hardware.MIN_SCALING} times as long, "
                "so --peaks will refuse this file"
            )
    return HOLDS if peaks["plausible"] else IMPLAUSIBLE
