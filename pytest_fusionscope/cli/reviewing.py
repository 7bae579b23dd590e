"""`fusionscope review` and `fusionscope combine`."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import write_atomically
from pytest_fusionscope.benefit.analysis import Method
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.cli.inputs import captures_at, settings_from
from pytest_fusionscope.cli.running import FAILS, HOLDS, print_json
from pytest_fusionscope.report.escalation import escalation_note
from pytest_fusionscope.report.review_files import review_files
from pytest_fusionscope.report.review_report import (
    combination_json,
    combination_text,
    comparison_json,
    comparison_text,
)
from pytest_fusionscope.review.combinations import measure
from pytest_fusionscope.review.comparison import compare
from pytest_fusionscope.review.isolation import leaks
from pytest_fusionscope.review.sizes import check_sizes


def _arm(paths: Iterable[Path], method: Method) -> list[Capture]:
    # A capture named twice would pass for two repeats that agree perfectly.
    distinct = {path.resolve(): path for path in paths}
    return [capture for path in distinct.values() for capture in captures_at(path, method.catalogue)]


def review(args: argparse.Namespace) -> int:
    method = Method.of(settings_from(args), load_catalogue())
    domain = Domain(args.only_in) if args.only_in else None
    pairs = [
        ([args.before, *args.more_before], [args.after, *args.more_after]),
        *(([b], [a]) for b, a in args.size),
    ]
    comparisons = [
        compare(_arm(old, method), _arm(new, method), method, args.replaced, args.fused) for old, new in pairs
    ]
    comparison = comparisons[0]
    result, lines, holds = comparison_json(comparison), [comparison_text(comparison)], comparison.holds
    if domain:
        dims = [name.strip() for name in args.dims.split(",")] if args.dims else domain.names
        result["leaks"] = found = leaks(comparison, domain, dims, args.kernel)
        lines += [f"outside {domain.text}: {leak}" for leak in found] or [
            f"nothing changed outside {domain.text}"
        ]
        # A new route inside one kernel replaces nothing, and the claim can hold all the same.
        holds = not found and all(each.closes for each in comparison.reviews)
    if args.size:
        sizes = check_sizes(comparisons)
        result["sizes"] = {"holds": sizes.holds, "message": sizes.message}
        lines.append(f"across sizes, {sizes.message}")
        holds = holds and sizes.holds
    if args.out:
        for name, text in review_files(comparison).items():
            write_atomically(args.out / name, text)
        lines.append(f"wrote fusion_review.json, fusion_scope.html and escalation.md in {args.out}")
    elif escalation_note(comparison):
        lines.append("--out DIR writes the escalation note for the kernel's author")
    if args.json:
        print_json(result)
    else:
        print("\n".join(lines))
    return HOLDS if holds else FAILS


def combine(args: argparse.Namespace) -> int:
    method = Method.of(settings_from(args), load_catalogue())
    paths = defaultdict(list)
    for given in args.arm:
        name, _, path = given.partition("=")
        if not name or not path:
            raise FusionscopeError(f"--arm takes NAME=PATH, not {given!r}")
        paths[name].append(Path(path))
    arms = {name: _arm(repeats, method) for name, repeats in paths.items()}
    combination = measure(_arm([args.base], method), arms, _arm([args.combined], method), method)
    holds = args.claim_us is None or combination.supports(args.claim_us)
    if args.json:
        print_json(combination_json(combination) | {"claim_holds": None if args.claim_us is None else holds})
    else:
        print(combination_text(combination))
        if not holds:
            print(f"the claim of {args.claim_us:g} us is more than they save together")
    return HOLDS if holds else FAILS
