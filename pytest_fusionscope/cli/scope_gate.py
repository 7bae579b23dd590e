"""`check-fusion-scope`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.settings import load_settings
from pytest_fusionscope.cli.file_checks import add_output_flags, check_files
from pytest_fusionscope.cli.running import FAILS, HOLDS, print_json, run
from pytest_fusionscope.gate import scope_check
from pytest_fusionscope.gate.samples import SAMPLES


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
        problems = scope_check.selftest()
        if problems or not paths:
            if args.json:
                print_json({"file": None, "errors": problems, "findings": [], "samples": len(SAMPLES)})
            else:
                print("\n".join(problems) or f"selftest: all {len(SAMPLES)} rules fire on their samples")
            return FAILS if problems else HOLDS
    if not paths:
        raise FusionscopeError("no file to check; give FILE, --file FILE or --selftest")
    settings = load_settings()
    ignore = scope_check.ignored_codes([*settings.ignore, *args.ignore])

    def check(path: Path) -> list[Finding]:
        if args.fix:
            from pytest_fusionscope.gate.fixes import fix_file

            if fix_file(path, ignore):
                print(f"{path}: fixed", file=sys.stderr)
        document = scope_check.read_document(path)
        findings = [*scope_check.check(document), *scope_check.required(document, args.require)]
        if args.profile:
            from pytest_fusionscope.cli.scope_profile import against_profile

            findings += against_profile(document, args.profile, settings)
        return scope_check.reported(findings, ignore)

    return check_files(paths, check, args)
