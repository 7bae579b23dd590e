"""`check-fusion-abi`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.cli.file_checks import add_output_flags, check_files
from pytest_fusionscope.cli.running import run, say
from pytest_fusionscope.contracts.abi import NO_ENTRY_POINT, check_abi
from pytest_fusionscope.contracts.abi_graph import MAX_BYTES
from pytest_fusionscope.contracts.abi_signatures import TILING_FUNCTION

_CPP = r"(c|cc|cpp|cxx|h|hpp)"
# A file's name, its name if it is given, and what it must hold, since other files have such names too.
_GRAPH = (
    rf".*graph.*\.(py|json|{_CPP})",
    rf".*\.(py|{_CPP})",
    r'create_(size|axis)\b|Create(SizeVar|Axis)\b|"(symbols|axes|implementation)"',
)
_TILING = (rf".*tiling.*\.{_CPP}|.*kernel.*\.py", rf".*\.{_CPP}", TILING_FUNCTION)
_NO_TILING = "no *tiling* C++ file or *kernel*.py in its folder declares AutofuseTiling"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="check-fusion-abi", description="Check a tiling function's shape parameters."
    )
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="graph and tiling files, paired by folder"
    )
    parser.add_argument("--graph", type=Path, metavar="FILE", help="the graph, in Python, C++ or JSON")
    parser.add_argument("--tiling", type=Path, metavar="FILE", help="the generated C++")
    add_output_flags(parser)
    return run(_check, parser.parse_args(argv))


def _check(args: argparse.Namespace) -> int:
    if bool(args.graph) != bool(args.tiling) or not (args.graph or args.files):
        raise FusionscopeError("give --graph and --tiling together, or files to pair by folder")
    if missing := [path for path in args.files if not path.is_file()]:
        raise FusionscopeError(f"{missing[0]}: no such file")
    # Only one of a pair may have changed, so its folder is searched for the other.
    folders = dict.fromkeys(path.parent for path in args.files)
    tilings = [tiling for folder in folders for tiling in _files(folder, args.files, *_TILING)]
    graphs = {folder: _files(folder, args.files, *_GRAPH) for folder in folders}
    paired = {tiling: _graphs_for(tiling, graphs[tiling.parent]) for tiling in tilings}
    used = {graph for fitting in paired.values() for graph in fitting}
    alone = [path for path in args.files if path in graphs[path.parent] and path not in used]
    if not (args.tiling or tilings or alone):
        raise FusionscopeError(
            f"no function was checked: {args.files[0]} is no graph, and {_NO_TILING}. "
            "Under pre-commit, keep other files out with the hook's `files` or `exclude`"
        )

    for path in args.files:
        if path not in paired and path not in graphs[path.parent]:
            say("warning", f"{path}: not checked: it holds no graph and no tiling function")

    @cache
    def findings_in(path: Path) -> list[Finding]:
        if path == args.tiling:
            return check_abi(args.graph, path)
        if path not in paired:
            raise FusionscopeError(f"{path}: no function was checked against it: {_NO_TILING} for it")
        if len(paired[path]) != 1:
            raise FusionscopeError(
                f"{path}: its folder holds {len(graphs[path.parent])} graph files and none is "
                "clearly its own; keep one file with 'graph' in its name beside it, "
                "or name them X_graph and X_tiling"
            )
        return check_abi(paired[path][0], path)

    def declares_entry(path: Path) -> bool:
        with suppress(FusionscopeError):  # it is reported in its turn
            return all(finding.code != NO_ENTRY_POINT for finding in findings_in(path))
        return False

    def check(path: Path) -> list[Finding]:
        # The generator may spread a graph's functions over several files.
        is_declared = path in paired and any(declares_entry(e) for e in tilings if paired[e] == paired[path])
        return [each for each in findings_in(path) if not (is_declared and each.code == NO_ENTRY_POINT)]

    return check_files([*filter(None, [args.tiling]), *tilings, *alone], check, args)


def _files(folder: Path, given: list[Path], name: str, given_name: str, content: str) -> list[Path]:
    named = (
        path
        for path in sorted(folder.iterdir())
        if path.is_file()
        and re.fullmatch(f"{name}|{given_name}" if path in given else name, path.name, re.IGNORECASE)
    )
    return [path for path in named if re.search(content, read_text(path, MAX_BYTES))]


def _graphs_for(tiling: Path, graphs: list[Path]) -> list[Path]:
    def subject(path: Path) -> str:
        return re.sub(r"graph|tiling|kernel|func|[_.-]", "", path.stem.lower())

    return graphs if len(graphs) == 1 else [graph for graph in graphs if subject(graph) == subject(tiling)]
