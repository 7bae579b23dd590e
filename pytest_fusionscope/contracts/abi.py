"""Compare a graph's shape symbols with the parameters of its generated tiling functions."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.contracts.abi_graph import MAX_BYTES, graph_symbols
from pytest_fusionscope.contracts.abi_signatures import ENTRY_POINT, Signature, Unreadable, shape_signatures
from pytest_fusionscope.contracts.cpp_source import CppSource

NO_ENTRY_POINT = "FA005"


def check_abi(graph: Path, tiling: Path) -> list[Finding]:
    symbols, findings = graph_symbols(graph)
    try:
        signatures = [each for source in _sources(tiling) for each in shape_signatures(source, symbols)]
    except Unreadable as error:
        raise FusionscopeError(f"{tiling}:{error}") from error
    entries = [each for each in signatures if each.function == ENTRY_POINT]
    # A prototype exports nothing, so the definitions decide where there are any.
    entries = [each for each in entries if each.has_body] or entries
    findings += _entry_findings(entries)
    if not all(each.is_private for each in entries):  # a private namesake is then the entry point's helper
        signatures = [each for each in signatures if not (each.function == ENTRY_POINT and each.is_private)]
    return findings + [finding for signature in signatures for finding in _findings(signature, symbols)]


def _entry_findings(entries: list[Signature]) -> Iterator[Finding]:
    """The front end looks the entry point up in the built library, by its plain name."""
    if not entries:
        message = (
            f"no {ENTRY_POINT} with a tiling-data pointer is declared, so it was not checked; "
            "give the generated tiling source"
        )
        yield Finding(NO_ENTRY_POINT, message, line=1, column=ENTRY_POINT)
    elif all(entry.is_private for entry in entries):
        message = (
            "it is static, in a class or in a namespace without a name, so the front end cannot call it; "
            'declare it extern "C"'
        )
        yield Finding("FA006", message, line=entries[0].line, column=ENTRY_POINT)
    elif all(entry.is_mangled or entry.is_private for entry in entries):
        message = (
            'other functions here are extern "C" and this one is not; unless a header declares it so, '
            "the front end cannot find it"
        )
        yield replace(warning("FA104", message), line=entries[0].line, column=ENTRY_POINT)


def _sources(tiling: Path) -> list[CppSource]:
    """torchair dumps its generated C++ as strings in a Python file."""
    text = read_text(tiling, MAX_BYTES)
    if tiling.suffix.lower() != ".py":
        return [CppSource(text)]
    try:
        tree = ast.parse(text)
    except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
        raise FusionscopeError(f"{tiling}: not valid Python: {error}") from error
    strings = [node for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return [
        CppSource(node.value, node.lineno)
        for node in sorted(strings, key=lambda node: node.lineno)
        if isinstance(node.value, str) and "(" in node.value
    ]


def _findings(signature: Signature, symbols: list[str]) -> Iterator[Finding]:
    function, line, names, kind, *_ = signature
    if names is None:
        if symbols:
            message = (
                f"its body is not in the generator's form, so check by eye that it holds {', '.join(symbols)}"
            )
            yield replace(warning("FA102", message), line=line, column=function)
        return
    if kind is None:
        right = f"the key must hold ({', '.join(symbols) or 'no symbol'})"
    else:
        listed = ", ".join(f"{kind} {symbol}" for symbol in symbols) or "no shape parameter"
        right = f"the shape parameters must be ({listed})"
    for code, problem in _problems(names, symbols):
        yield Finding(code, f"{problem}; {right}", line=line, column=function)


def _problems(names: list[str | None], symbols: list[str]) -> Iterator[tuple[str, str]]:
    extra = [
        name for index, name in enumerate(names) if name and (name not in symbols or name in names[:index])
    ]
    missing = [] if None in names else [symbol for symbol in symbols if symbol not in names]
    yield from (("FA001", f"the graph's symbol {symbol} is missing") for symbol in missing)
    yield from (
        ("FA002", f"{name} is extra: the graph has no such symbol, or it stands twice") for name in extra
    )
    if None in names and len(names) != len(symbols):
        yield "FA004", f"it takes {len(names)} shape parameters, and the graph has {len(symbols)} symbols"
    elif None in names:
        yield from _first_misplaced(names, symbols) if not extra else ()
    else:
        present = [name for name in dict.fromkeys(names) if name in symbols]
        yield from _first_misplaced(present, [symbol for symbol in symbols if symbol in present])


def _first_misplaced(names: Sequence[str | None], symbols: list[str]) -> Iterator[tuple[str, str]]:
    for name, symbol in zip(names, symbols, strict=True):
        if name not in (None, symbol):
            yield "FA003", f"{name} is misplaced: it stands where {symbol} belongs"
            return


class AbiChecks:
    """The `fusion_abi` fixture."""

    def symbols(self, graph: str | PathLike[str]) -> list[str]:
        """The graph's shape symbols, in call order."""
        return graph_symbols(Path(graph))[0]

    def check(self, graph: str | PathLike[str], tiling: str | PathLike[str]) -> list[Finding]:
        return check_abi(Path(graph), Path(tiling))

    def assert_matches(self, graph: str | PathLike[str], tiling: str | PathLike[str]) -> None:
        __tracebackhide__ = True
        findings = self.check(graph, tiling)
        if any(finding.severity == "error" for finding in findings):
            raise AssertionError("\n".join(finding.render(str(tiling)) for finding in findings))
        for finding in findings:
            warnings.warn(finding.render(str(graph)), stacklevel=2)
