"""`fusionscope theory` and `fusionscope probe`."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout

from pytest_fusionscope.api import hardware, selftests
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import (
    HOLDS,
    IMPLAUSIBLE,
    exit_status,
    print_json,
    print_json_text,
)


def theory(args: argparse.Namespace) -> int:
    if args.selftest:
        return _selftest(selftests.theory_checks(), args)
    result = hardware.theory(workspace_for(args), args.path or args.csv, args.out)
    if args.json:
        print_json_text(result.json_text())
    else:
        print(result)
    return HOLDS


def measure_peaks(args: argparse.Namespace) -> int:
    if args.selftest:
        return _selftest(selftests.probe_checks(), args)
    if args.out is None:
        raise FusionscopeError("give --out FILE for the peak file, or --selftest")
    with redirect_stdout(sys.stderr):  # a device's library prints its warnings, which would spoil the JSON
        peaks = hardware.measure_peaks(args.device, args.out, args.max_bw_gbps, args.max_tflops)
    if args.json:
        print_json(peaks)
    else:
        print(
            f"{peaks['device']}: {peaks['bw_gbps']:,.1f} GB/s, {peaks['tflops_bf16']:,.3f} TFLOP/s "
            f"in {peaks['matmul_dtype']}, {peaks['fixed_overhead_us']:.1f} us a launch, "
            f"noise floor {peaks['noise_floor_pct']:.1f}%; wrote {args.out}"
        )
        if peaks["wall_over_events"]["copy"] is None and not peaks["device"].startswith("cpu"):
            print("the device's events do not work, so the wall clock was not checked against them")
        if peaks["doubts"]:
            print(f"implausible: {'; '.join(peaks['doubts'])}. --peaks will refuse this file")
    return HOLDS if peaks["plausible"] else IMPLAUSIBLE


def _selftest(checks: list[selftests.Check], args: argparse.Namespace) -> int:
    holds = all(check.holds for check in checks)
    if args.json:
        print_json({"holds": holds, "checks": [check._asdict() for check in checks]})
    else:
        for check in checks:
            mark = "ok" if check.holds else "WRONG"
            print(f"{mark}: {check.name}: {check.found:g}, expected {check.expected:g}")
        print(f"selftest {'passed' if holds else 'failed'}")
    return exit_status(holds)
