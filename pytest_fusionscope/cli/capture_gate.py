"""`fusionscope check-capture` and the hook `check-fusion-capture`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.settings import load_settings
from pytest_fusionscope.capture.discovery import is_listed
from pytest_fusionscope.cli.inputs import Unreadable, each_capture
from pytest_fusionscope.cli.running import CANNOT_RUN, FAILS, HOLDS, add_json_flag, print_json, run
from pytest_fusionscope.report.scope_json import capture_json, unreadable_json
from pytest_fusionscope.report.terminal import finding_lines


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="check-fusion-capture", description="Fail on an unqualified capture."
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    add_json_flag(parser)
    return run(check_captures, parser.parse_args(argv))


def check_captures(args: argparse.Namespace) -> int:
    allowed, catalogue = load_settings().allow_unqualified, load_catalogue()
    entries, status = [], HOLDS
    for capture in (each for path in args.paths for each in each_capture(path, catalogue, lambda read: read)):
        if isinstance(capture, Unreadable):
            print(f"error: {capture.error}", file=sys.stderr)
            entries.append(unreadable_json(*capture))
            status = CANNOT_RUN
            continue
        entries.append(capture_json(capture))
        if not (capture.qualified or is_listed(capture.id, capture.root, allowed)):
            status = max(status, FAILS)
        if not args.json:
            verdict = "qualified" if capture.qualified else "not qualified"
            print(f"{capture.id}: {verdict}, {capture.rows} rows, {capture.compute_us:.3f} us of compute")
            for line in finding_lines(entries[-1]):
                print(f"  {line}")
    if args.json:
        print_json({"captures": entries})
    return status
