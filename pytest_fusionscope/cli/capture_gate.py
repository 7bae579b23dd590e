"""`fusionscope check-capture` and the hook `check-fusion-capture`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.settings import load_settings
from pytest_fusionscope.capture.discovery import is_listed
from pytest_fusionscope.cli.inputs import captures_at
from pytest_fusionscope.cli.running import FAILS, HOLDS, add_json_flag, print_json, run
from pytest_fusionscope.report.scope_json import capture_json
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
    entries, failed = [], False
    for path in args.paths:
        for capture in captures_at(path, catalogue):
            entries.append(capture_json(capture))
            failed = failed or not (capture.qualified or is_listed(capture.id, capture.root, allowed))
    if args.json:
        print_json({"captures": entries})
    for entry in () if args.json else entries:
        verdict = "qualified" if entry["qualified"] else "not qualified"
        print(f"{entry['id']}: {verdict}, {entry['rows']} rows, {entry['compute_us']:.3f} us of compute")
        for line in finding_lines(entry):
            print(f"  {line}")
    return FAILS if failed else HOLDS
