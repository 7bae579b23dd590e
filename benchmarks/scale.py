"""`fusionscope` on large captures, beside a bare `pandas.read_csv` and, if given, msprof-analyze."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

import large_captures
from measure import compare, script

DEMO = Path(__file__).parents[1] / "fixtures" / "demo" / "made-up-baseline" / "kernel_details.csv"
SMALL, LARGE = 101_000, 1_000_000
CASES = ("small", "large", "growing", "unique")


def build(maker, *arguments, **options):
    """In a child, because a process's peak memory starts from its parent's."""
    child = multiprocessing.Process(target=maker, args=arguments, kwargs=options)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit("could not build the capture")


def read_csv(folder):
    return [
        sys.executable,
        "-c",
        f"import pandas; pandas.read_csv({str(next(folder.rglob('kernel_details.csv')))!r})",
    ]


def analyze(folder):
    return [script("fusionscope"), "analyze", folder]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", type=Path, default=DEMO, help="the kernel_details.csv to repeat")
    parser.add_argument("--msprof-analyze", metavar="PROGRAM", help="install it in an environment of its own")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large, fused = (Path(scratch, f"{name}_ascend_pt") for name in ("small", "large", "fused"))
        if "small" in args.only:
            build(large_captures.repeated, args.capture, small, SMALL)
            commands = {
                "fusionscope analyze --out": [*analyze(small), "--out", "report"],
                "pandas.read_csv": read_csv(small),
            }
            if args.msprof_analyze:
                (small / "profiler_info_0.json").write_text("{}")
                commands["msprof-analyze advisor schedule"] = [
                    args.msprof_analyze,
                    "advisor",
                    "schedule",
                    "-d",
                    small,
                ]
            compare(f"the capture repeated to {SMALL:,} rows", commands, scratch, args.runs)
        if "large" in args.only:
            build(large_captures.repeated, args.capture, large, LARGE)
            build(large_captures.repeated, args.capture, fused, LARGE, fuse=True)
            review = [script("fusionscope"), "review", large, fused]
            commands = {
                "pandas.read_csv": read_csv(large),
                "fusionscope analyze": analyze(large),
                "fusionscope analyze --out": [*analyze(large), "--out", "report"],
                "fusionscope review": review,
            }
            compare(f"the capture repeated to {LARGE:,} rows", commands, scratch, args.runs)
        for case, maker in (("growing", large_captures.growing_kv), ("unique", large_captures.no_repeats)):
            if case in args.only:
                folders = {size: Path(scratch, f"{case}{size}") for size in (LARGE // 10, LARGE)}
                for size, folder in folders.items():
                    build(maker, folder, size)
                commands = {f"analyze, {size:,} rows": analyze(folder) for size, folder in folders.items()}
                compare(f"made up: {maker.__name__}", commands, scratch, args.runs)


if __name__ == "__main__":
    main()
