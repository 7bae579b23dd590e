"""Run a gate over several files, and print its findings as text, JSON or GitHub annotations."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.cli.running import CANNOT_RUN, FAILS, HOLDS, add_json_flag, print_json, say

_UNREADABLE = "unreadable"


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    parser.add_argument(
        "--format", choices=("text", "github"), default="text", help="github prints annotations"
    )


def check_files(
    paths: Iterable[Path], check: Callable[[Path], list[Finding]], args: argparse.Namespace
) -> int:
    """An unreadable file does not stop the others from being checked."""
    names = list(dict.fromkeys(map(str, paths)))
    findings: list[tuple[str, Finding]] = []
    for name in names:
        try:
            findings += [(name, finding) for finding in check(Path(name))]
        except FusionscopeError as error:
            findings.append((name, Finding(_UNREADABLE, str(error))))
            say("error", error)
    if args.json:
        print_findings(names, findings)
    else:
        for name, finding in findings:
            if args.format == "github":
                print(_annotation(name, finding))
            elif finding.code != _UNREADABLE:
                print(finding.render(name))
    failed = {finding.code for _, finding in findings if finding.severity == "error"}
    return CANNOT_RUN if _UNREADABLE in failed else FAILS if failed else HOLDS


def print_findings(names: list[str], findings: Iterable[tuple[str | None, Finding]]) -> None:
    print_json({"files": names, "findings": [each.as_json() | {"file": name} for name, each in findings]})


def _annotation(name: str, finding: Finding) -> str:
    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(character):02X}" if character in special else character for character in text)

    message = escaped(f"{finding.column}: {finding.message}" if finding.column else finding.message, "%\r\n")
    file = escaped(name, "%\r\n:,")
    return "::" + printable(
        f"{finding.severity} file={file},line={finding.line or 1},title={finding.code}::{message}"
    )
