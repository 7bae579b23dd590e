"""`fusionscope check-capture` and the hook `check-fusion-capture`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.api.captures import qualify
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import (
    add_json_flag,
    exit_status,
    print_json_text,
    run,
    say,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="check-fusion-capture", description="Fail on an unqualified capture."
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    add_json_flag(parser)
    return run(check_captures, parser.parse_args(argv))


def check_captures(args: argparse.Namespace) -> int:
    result = qualify(workspace_for(args), args.paths)
    for error in result.errors:
        say("error", error)
    if args.json:
        print_json_text(result.json_text())
    else:
        print(result)
    return exit_status(result.holds, result.errors)
