"""Compare a graph's shape symbols with the parameters of its generated tiling functions."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.contracts.abi_graph import MAX_BYTES, graph_symbols
from pytest_fusionscope.contracts.abi_signatures import ENTRY_POINT, Signature, shape_signatures


def check_abi(graph: Path, tiling: Path) -> list[Finding]:
    symbols, findings = graph_symbols(graph)
    signatures = list(shape_signatures(read_text(tiling, MAX_BYTES), symbols))
    if not any(signature.function == ENTRY_POINT for signature in signatures):
        message = f"no {ENTRY_POINT} with a tiling-data pointer is declared; give the generated tiling source"
        findings.append(Finding("FA005", message, line=1, column=ENTRY_POINT))
    for signature in signatures:
        right = ", ".join(f"{signature.type} {symbol}" for symbol in symbols) or "no shape parameter"
        findings += [
            Finding(
                code,
                f"{problem}; the shape parameters must be ({right})",
                line=signature.line,
                column=signature.function,
            )
            for code, problem in _problems(signature, symbols)
        ]
    return findings


def _problems(signature: Signature, symbols: list[str]) -> Iterator[tuple[str, str]]:
    names = signature.names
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
