"""`fusionscope analyze` and `fusionscope init`."""

from __future__ import annotations

import argparse
import shlex
import shutil
from functools import partial

from pytest_fusionscope.api.analyses import analyze_in_parallel
from pytest_fusionscope.api.options import as_pytest_flags, given_settings
from pytest_fusionscope.api.report_folder import analysis_reports, naming_stale
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import (
    exit_status,
    print_json,
    print_json_text,
    say,
)


def analyze(args: argparse.Namespace) -> int:
    if args.json and args.item is not None:
        raise FusionscopeError("--item prints text; with --json, read the item from plan[]")
    with naming_stale(args.out, analysis_reports):
        result = analyze_in_parallel(workspace_for(args), args.path, args.jobs)
        written = result.write(args.out, partial(say, "warning")) if args.out else []
    status = exit_status(result.holds, result.errors)
    if args.json:
        print_json_text(result.json_text())
        return status
    if args.item is None:
        print(result.text(shutil.get_terminal_size().columns, verbose=args.verbose))
    else:
        print(result.item_text(args.item))
    if not all(capture.drawn or capture.error for capture in result.captures):
        print("--structure-only gives units without numbers, where the order of kernels is intact")
    if written:
        print(printable(f"wrote {len(written)} files in {args.out}; open {written[-1]}"))
    if any(capture.plan for capture in result.captures):
        if args.item is None and not args.verbose:
            print(
                "Next: add --item 1 for its code and conditions, --verbose for all, or --out DIR for a page."
            )
        command = shlex.join(["fusionscope", "tasks", str(args.path), "--out", "tasks"])
        print(printable(f"To test and time each item: {command}"))
    return status


def init(args: argparse.Namespace) -> int:
    from pytest_fusionscope.api.starters import (
        starter_for,  # it loads the review, which analyze does not need
    )

    if args.out.is_file() and not args.force:
        raise FusionscopeError(
            f"{args.out} exists; give another file with --out, or overwrite it with --force"
        )
    starter = starter_for(workspace_for(args), args.path)
    flags = [f"--fusion-profile={args.path}", *as_pytest_flags(given_settings(args))]
    command, any_test = shlex.join(["pytest", str(args.out), *flags]), bool(starter.claims or starter.guards)
    if any_test:
        starter.write(args.out, command, force=args.force)
    if args.json:
        print_json(
            {"file": str(args.out) if any_test else None, "claims": starter.claims, "guards": starter.guards}
        )
    elif any_test:
        print(
            f"wrote {starter.claims} claims and {starter.guards} guards to {printable(str(args.out))}; "
            f"run them with\n  {printable(command)}"
        )
    else:
        nothing = "nothing computes in this capture, so no file was written"
        print("\n".join([nothing, *starter.analysis.finding_lines()]))
    return exit_status(any_test)
