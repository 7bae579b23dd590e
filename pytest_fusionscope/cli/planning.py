"""`fusionscope analyze` and `fusionscope init`."""

from __future__ import annotations

import argparse
import shlex
import shutil
from collections.abc import Iterator

from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import write_atomically
from pytest_fusionscope.benefit.analysis import Method, analyze
from pytest_fusionscope.benefit.results import Analysis
from pytest_fusionscope.capture.discovery import is_listed
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.cli.inputs import Unreadable, each_capture, settings_from
from pytest_fusionscope.cli.running import CANNOT_RUN, FAILS, HOLDS, print_json
from pytest_fusionscope.report.digest import digest_of, unreadable_digest
from pytest_fusionscope.report.scope_json import Json, analysis_json, unreadable_json
from pytest_fusionscope.report.starter_tests import starter_tests
from pytest_fusionscope.report.terminal import finding_lines, plan_lines, reading_progress


def _analyses(args: argparse.Namespace) -> Iterator[Analysis | Unreadable]:
    method = Method.of(settings_from(args), load_catalogue())

    def analysed(capture: Capture) -> Analysis:
        with reading_progress() as progress:
            return analyze(capture, method, progress)

    return each_capture(args.path, method.catalogue, analysed)


def _digest(result: Analysis | Unreadable) -> Json:
    return unreadable_digest(*result) if isinstance(result, Unreadable) else digest_of(result)


def analyze_captures(args: argparse.Namespace) -> int:
    if args.out:  # the renderers take a twentieth of a second to import
        from pytest_fusionscope.report.scope_files import reports_of, write_reports
    digests, reports, status = [], {}, HOLDS
    entries: list[Json | None] = []
    for analysis in _analyses(args):
        digests.append(_digest(analysis))
        if isinstance(analysis, Unreadable):
            entries.append(unreadable_json(*analysis))
            status = CANNOT_RUN
            continue
        capture = analysis.capture
        entries.append(analysis_json(analysis) if args.json else None)
        if args.out:
            reports[capture.id] = reports_of(analysis, entries[-1])
        accepted = analysis.drawn or is_listed(capture.id, capture.root, analysis.settings.allow_unqualified)
        if not accepted or digests[-1]["problems"]:
            status = max(status, FAILS)
    written = write_reports(args.out, digests, reports) if args.out else []
    if args.json:
        print_json({"captures": entries})
        return status
    print("\n".join(plan_lines(digests, shutil.get_terminal_size().columns)).rstrip())
    if not all(digest["drawn"] or digest["error"] for digest in digests):
        print("--structure-only gives units without numbers, where the order of kernels is intact")
    if written:
        print(f"wrote {len(written)} files in {args.out}; open {written[-1]}")
    elif any(digest["drawn"] for digest in digests):
        print("--out DIR writes the full report, with each refusal's reason")
    return status


def init(args: argparse.Namespace) -> int:
    if args.out.exists() and not args.force:
        raise FusionscopeError(
            f"{args.out} exists; give another file with --out, or overwrite it with --force"
        )
    digests = list(map(_digest, _analyses(args)))
    if errors := [digest["error"] for digest in digests if digest["error"]]:
        raise FusionscopeError(errors[0])
    claims = sum(len(digest["units"]) for digest in digests)
    flags = {name: getattr(args, name) for name in ("model", "peaks", "peak_bw_gbps", "peak_tflops")}
    words = ["pytest", str(args.out), f"--fusion-profile={args.path}"]
    words += [f"--fusion-{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    words += [f"--fusion-source={source}" for source in args.source or ()]
    command = shlex.join(words + ["--fusion-structure-only"] * bool(args.structure_only))
    if claims:
        write_atomically(args.out, starter_tests(digests, command))
    if args.json:
        print_json({"file": str(args.out) if claims else None, "claims": claims})
    elif claims:
        print(f"wrote {claims} claims to {args.out}; run them with\n  {command}")
    else:
        print(
            "\n".join(
                [
                    "no unit to claim, so no file was written",
                    *(line for d in digests for line in finding_lines(d)),
                ]
            )
        )
    return HOLDS if claims else FAILS
