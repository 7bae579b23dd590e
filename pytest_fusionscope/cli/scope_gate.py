"""`check-fusion-scope`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.api import scope_files
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.cli.file_checks import add_output_flags, check_files, print_findings
from pytest_fusionscope.cli.running import FAILS, HOLDS, run, say


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="check-fusion-scope", description="Reject a malformed fusion_scope.md."
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--file", action="append", type=Path, default=[], help="the same as FILE")
    parser.add_argument(
        "--selftest", action="store_true", help="check that every rule still fires on its sample"
    )
    parser.add_argument("--fix", action="store_true", help="mend what has only one right answer, in place")
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="skip a rule")
    parser.add_argument(
        "--require", action="append", default=[], metavar="NAME", help="this unit must be listed"
    )
    parser.add_argument("--profile", type=Path, metavar="DIR", help="check the rows against this capture")
    add_output_flags(parser)
    return run(_check, parser.parse_args(argv))


def _check(args: argparse.Namespace) -> int:
    paths = [*args.files, *args.file]
    if args.selftest:
        problems, samples = scope_files.selftest(), len(scope_files.SAMPLES)
        if problems or not paths:
            if args.json:
                print_findings([], [(None, Finding("selftest", problem)) for problem in problems])
            else:
                print("\n".join(problems) or f"selftest: all {samples} rules fire on their samples")
            return FAILS if problems else HOLDS
    if not paths:
        raise FusionscopeError("no file to check; give FILE, --file FILE or --selftest")
    ignore = scope_files.ignored_codes([*scope_files.ignored_here(), *args.ignore])

    def check(path: Path) -> list[Finding]:
        if args.fix and scope_files.fix_scope_file(path, ignore):
            say(str(path), "fixed")
        return scope_files.check_scope_file(path, ignore, args.require, args.profile)

    return check_files(paths, check, args)
