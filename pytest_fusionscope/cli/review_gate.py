"""`check-fusion-review`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.api.record_files import check_record
from pytest_fusionscope.cli.file_checks import add_output_flags, check_files
from pytest_fusionscope.cli.running import run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="check-fusion-review", description="Reject a verdict that its evidence does not carry."
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    add_output_flags(parser)
    return run(_check, parser.parse_args(argv))


def _check(args: argparse.Namespace) -> int:
    return check_files(args.files, check_record, args)
