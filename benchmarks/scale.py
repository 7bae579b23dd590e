"""`fusionscope` on large captures, as ratios within one run."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from large_captures import growing_kv, no_repeats, repeated
from large_databases import repeated_database
from large_traces import repeated_trace
from measure import compare, script

ROWS, MILLION, RANKS = 100_000, 1_000_000, 8
TRACE_BYTES = 200 * 10**6
# Its nearest answer to ours. In 0.5.0 `get_temporal_breakdown` fails an assertion on this trace.
HTA = """import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_gpu_kernel_breakdown(visualize=False)"""
# The most CPU time that each may take, as a ratio of `analyze` on a clean capture of as many rows.
TARGETS = {"dropped": 2.5, "names": 4, "shuffled": 8, "review of experts": 8, "database": 5}


def built(maker, *arguments, **options):
    """In a child, because a process's peak memory starts from its parent's."""
    folder = next(each for each in arguments if isinstance(each, Path) and not each.is_file())
    if not folder.exists():
        child = multiprocessing.Process(target=maker, args=arguments, kwargs=options)
        child.start()
        child.join()
        if child.exitcode:
            sys.exit("could not build the capture")
    return folder


def analyze(folder, *flags):
    return [script("fusionscope"), "analyze", folder, *flags]


def capture(args, kind, size, *, fuse=False):
    folder = args.scratch / f"{kind}-{size}-{'fused' if fuse else 'plain'}_ascend_pt"
    return built(repeated, args.capture, folder, size, kind, fuse=fuse)


def review(args, kind, size):
    return [script("fusionscope"), "review", capture(args, kind, size), capture(args, kind, size, fuse=True)]


def command_for(args, kind, size):
    if kind == "review of experts":
        return review(args, "experts", size)
    if kind == "database":
        return analyze(built(repeated_database, args.database, args.scratch / f"database-{size}", size))
    if maker := {"growing length": growing_kv, "one step, no repeats": no_repeats}.get(kind):
        return analyze(built(maker, args.scratch / f"{maker.__name__}-{size}", size))
    return analyze(capture(args, kind, size))


def irregular(args):
    commands = {kind: command_for(args, kind, ROWS) for kind in ("clean", *TARGETS)}
    if args.msprof_analyze:
        clean = capture(args, "clean", ROWS)
        (clean / "profiler_info_0.json").write_text("{}")
        commands["msprof-analyze advisor schedule"] = [
            args.msprof_analyze,
            "advisor",
            "schedule",
            "-d",
            clean,
        ]
    compare(f"{ROWS:,} rows", commands, args.scratch, args.runs, TARGETS)


def large(args):
    clean = capture(args, "clean", MILLION)
    commands = {
        "pandas.read_csv": [
            sys.executable,
            "-c",
            f"import pandas; pandas.read_csv({str(next(clean.rglob('*.csv')))!r})",
        ],
        "analyze": analyze(clean),
        "analyze --out": analyze(clean, "--out", "report"),
        "review": review(args, "clean", MILLION),
    }
    compare(f"{MILLION:,} clean rows", commands, args.scratch, args.runs, {"analyze": 1.3}, elapsed=True)


def unrepeated(args):
    commands = {kind: command_for(args, kind, MILLION) for kind in ("clean", "one step, no repeats")}
    compare(f"{MILLION:,} rows", commands, args.scratch, args.runs, {"one step, no repeats": 8}, elapsed=True)


def trace(args):
    folder = built(repeated_trace, args.trace, args.scratch / "trace", TRACE_BYTES)
    load = f"import json; json.load(open({str(next(folder.glob('*.json')))!r}))"
    commands = {"json.load": [sys.executable, "-c", load], "analyze": analyze(folder)}
    if args.hta_python:
        commands["HolisticTraceAnalysis"] = [args.hta_python, "-c", HTA, folder]
    compare(
        f"a trace of {TRACE_BYTES // 10**6} MB",
        commands,
        args.scratch,
        args.runs,
        {"analyze": 1},
        elapsed=True,
    )


def growth(args):
    """Ten times the rows. It takes some minutes, so each is run once."""
    for kind in ("clean", *TARGETS, "growing length", "one step, no repeats"):
        commands = {f"{size:,} rows": command_for(args, kind, size) for size in (ROWS, MILLION)}
        compare(kind, commands, args.scratch, 1)


def huge(args):
    commands = {f"{size:,} rows": command_for(args, "clean", size) for size in (MILLION, 10 * MILLION)}
    compare("clean", commands, args.scratch, 1)


def jobs(args):
    for kind in ("clean", "names"):
        job = args.scratch / f"job-{kind}"
        for rank in range(RANKS):
            built(repeated, args.capture, job / f"rank{rank}_ascend_pt", ROWS, kind)
        commands = {"--jobs 1": analyze(job, "--jobs", "1"), "by default": analyze(job)}
        compare(f"{RANKS} ranks of {ROWS:,} rows, {kind}", commands, args.scratch, args.runs)


def main():
    cases = {case.__name__: case for case in (irregular, large, unrepeated, trace, jobs, growth, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", type=Path, help="a kernel_details.csv whose last step is repeated")
    parser.add_argument("--database", type=Path, help="an ascend_pytorch_profiler*.db to repeat")
    parser.add_argument("--msprof-analyze", metavar="PROGRAM", help="install it in an environment of its own")
    parser.add_argument("--trace", type=Path, help="a torch.profiler trace of one step, to repeat")
    parser.add_argument("--hta-python", metavar="PROGRAM", help="a Python that has HolisticTraceAnalysis")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=cases, default=["irregular", "large", "unrepeated", "trace", "jobs"]
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build the captures here, and reuse them")
    args = parser.parse_args()
    for given in filter(None, (args.capture, args.database, args.trace)):
        if not given.is_file():
            parser.error(f"{given}: no such file")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = (args.keep or Path(scratch)).absolute()
        for name in args.only:
            cases[name](args)


if __name__ == "__main__":
    main()
