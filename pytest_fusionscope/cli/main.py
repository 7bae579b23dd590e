"""`fusionscope`: the arguments. Each command's module is imported only when it runs."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from pytest_fusionscope.api.options import OPTIONS, PEAK_OPTIONS, PRICING_OPTIONS, add_options
from pytest_fusionscope.base.allocator import reuse_large_blocks
from pytest_fusionscope.cli.running import add_json_flag, run

_PATH_HELP = "a capture's CSV, database or trace, or any folder above one"
_LEAN_LIBRARIES = {
    # NumPy's BLAS is never used here, but its idle threads would spin on the cores that parse.
    "OPENBLAS_NUM_THREADS": "1",
    # Each column is written once. Huge pages and Arrow's own pool only hold and clear more memory.
    "NUMPY_MADVISE_HUGEPAGE": "0",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    module, function = args.handler.split(":")
    if function != "measure_peaks":
        for name, value in _LEAN_LIBRARIES.items():
            os.environ.setdefault(name, value)
        reuse_large_blocks()
    return run(getattr(import_module(f"pytest_fusionscope.cli.{module}"), function), args)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fusionscope", description="Plan and review kernel fusions, on NPUs, GPUs and CPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(handler=handler)
        add_json_flag(sub)
        return sub

    sub = command(
        "check-capture", "capture_gate:check_captures", "say whether captures can carry an estimate"
    )
    sub.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATH_HELP)

    sub = command("analyze", "planning:analyze", "show where a step's time goes, and plan its fusions")
    sub.add_argument("path", type=Path, help=_PATH_HELP)
    add_options(sub.add_argument, OPTIONS)
    sub.add_argument("--item", type=int, metavar="N", help="print one item of the plan whole")
    sub.add_argument(
        "-v", "--verbose", action="store_true", help="print every item whole, and the fusion units"
    )
    sub.add_argument("--out", type=Path, metavar="DIR", help="write fusion_scope.md, .json and .html here")
    sub.add_argument(
        "--jobs", type=int, metavar="N", help="analyse N runs at once (default: by cores and size)"
    )

    sub = command(
        "init", "planning:init", "write a test file with a claim per item and a guard per fused kernel"
    )
    sub.add_argument("path", type=Path, help=_PATH_HELP)
    add_options(sub.add_argument, OPTIONS)
    sub.add_argument("-o", "--out", type=Path, default=Path("test_fusion_claims.py"), metavar="FILE")
    sub.add_argument("--force", action="store_true", help="overwrite the file if it exists")

    sub = command("tasks", "tasking:tasks", "write a program with tests for each item of the plan")
    sub.add_argument("path", type=Path, help=_PATH_HELP)
    add_options(sub.add_argument, OPTIONS)
    sub.add_argument("--out", type=Path, default=Path("tasks"), metavar="DIR", help="default: tasks")

    sub = command("review", "reviewing:review", "judge the fusions between two arms")
    sub.add_argument("before", type=Path, help="a capture, or a folder of repeats")
    sub.add_argument("after", type=Path, help="a capture, or a folder of repeats")
    sub.add_argument("-v", "--verbose", action="store_true", help="print all the evidence")
    for arm in ("before", "after"):
        sub.add_argument(
            f"--{arm}",
            dest=f"more_{arm}",
            action="append",
            type=Path,
            default=[],
            metavar="PATH",
            help="a further repeat",
        )
    sub.add_argument("--replaced", metavar="A+B", help="the operators that one call replaces")
    sub.add_argument("--fused", metavar="NAME", help="the kernel that replaces them")
    sub.add_argument(
        "--only-in", metavar="DOMAIN", help="fail if a shape outside it changed, as in '1 <= T <= 8'"
    )
    sub.add_argument("--dims", metavar="T,H", help="names for the first input's axes (default: as in DOMAIN)")
    sub.add_argument("--kernel", default="*", metavar="GLOB", help="check --only-in on these kernels alone")
    sub.add_argument(
        "--size",
        nargs=2,
        action="append",
        type=Path,
        default=[],
        metavar=("BEFORE", "AFTER"),
        help="the same change at another size, for the Amdahl check",
    )
    sub.add_argument("--out", type=Path, metavar="DIR", help="write the JSON, HTML and escalation note here")
    add_options(sub.add_argument, PRICING_OPTIONS)

    sub = command("combine", "reviewing:combine", "measure whether the gains of several fusions add up")
    sub.add_argument("base", type=Path, help="the baseline")
    sub.add_argument("--arm", action="append", required=True, metavar="NAME=PATH", help="one candidate alone")
    sub.add_argument("--combined", type=Path, required=True, metavar="PATH", help="all of them together")
    sub.add_argument(
        "--claim-us", type=float, metavar="N", help="fail if this saving a step is more than measured"
    )

    sub = command("theory", "hardware:theory", "add each kernel's theoretical time to its CSV")
    given = sub.add_mutually_exclusive_group(required=True)
    given.add_argument("path", nargs="?", type=Path, help=_PATH_HELP)
    given.add_argument("--csv", type=Path, metavar="PATH", help="the same as giving the path")
    given.add_argument("--selftest", action="store_true", help="check the formulas on known kernels")
    add_options(sub.add_argument, PEAK_OPTIONS)
    sub.add_argument("-o", "--out", type=Path, metavar="CSV", help="without it, only the summary is printed")

    sub = command("probe", "hardware:measure_peaks", "measure a device's peaks with torch")
    sub.add_argument(
        "--device", help="npu, cuda or cpu, with an optional :index (default: the first accelerator)"
    )
    sub.add_argument("--out", type=Path, metavar="FILE", help="the peak file to write")
    sub.add_argument("--selftest", action="store_true", help="check the arithmetic on a simulated device")
    sub.add_argument("--max-bw-gbps", type=float, metavar="N", help="a higher bandwidth is implausible")
    sub.add_argument("--max-tflops", type=float, metavar="N", help="a higher matrix peak is implausible")
    return parser
