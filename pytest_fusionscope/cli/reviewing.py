"""`fusionscope review` and `fusionscope combine`."""

from __future__ import annotations

import argparse
from collections import defaultdict

from pytest_fusionscope.api.combinations import combine_in
from pytest_fusionscope.api.report_folder import naming_stale, review_reports
from pytest_fusionscope.api.reviews import review_in
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import (
    exit_status,
    print_json_text,
)


def review(args: argparse.Namespace) -> int:
    with naming_stale(args.out, review_reports):
        result = review_in(
            workspace_for(args),
            [args.before, *args.more_before],
            [args.after, *args.more_after],
            args.replaced,
            args.fused,
            args.only_in,
            args.dims,
            args.kernel,
            args.size,
        )
        written = result.write(args.out) if args.out else []
    if args.json:
        print_json_text(result.json_text())
        return exit_status(result.holds)
    print(result.text(verbose=args.verbose))
    if written:
        print(printable(f"wrote {len(written)} files in {args.out}; open {written[0]}"))
    elif result.escalation_note:
        print("--out DIR writes the escalation note for the kernel's author")
    elif not (args.verbose or result.holds):
        print("--verbose prints all the evidence")
    return exit_status(result.holds)


def combine(args: argparse.Namespace) -> int:
    arms = defaultdict(list)
    for given in args.arm:
        name, _, path = given.partition("=")
        if not name or not path:
            raise FusionscopeError(f"--arm takes NAME=PATH, not {given!r}")
        arms[name].append(path)
    result = combine_in(workspace_for(args), args.base, arms, args.combined, args.claim_us)
    if args.json:
        print_json_text(result.json_text())
    else:
        print(result)
    return exit_status(result.holds)
