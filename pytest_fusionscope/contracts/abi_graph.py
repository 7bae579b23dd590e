"""The shape symbols of a graph written in Python, C++ or JSON. The graph is read, never run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json, read_text
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.contracts.abi_cpp_graph import cpp_symbols
from pytest_fusionscope.contracts.abi_python_graph import python_symbols
from pytest_fusionscope.contracts.abi_symbols import ARANGE_FIELD, SIZE_FIELD, call_order, names_in

MAX_BYTES = 16 * 2**20


def graph_symbols(path: Path) -> tuple[list[str], list[Finding]]:
    """The symbols in call order, and any warning about how they were found."""
    findings: list[Finding] = []
    try:
        if path.suffix.lower() == ".json":
            symbols = _from_json(read_json(path), findings)
        else:
            read = python_symbols if path.suffix.lower() == ".py" else cpp_symbols
            symbols = read(read_text(path, MAX_BYTES))
    except SyntaxError as error:
        raise FusionscopeError(f"{path}:{error.lineno}: not valid Python: {error.msg}") from error
    except (RecursionError, MemoryError, ValueError) as error:
        raise FusionscopeError(f"{path}: cannot read it as a graph: {error}") from error
    if symbols is None:
        raise FusionscopeError(f"{path}: it declares no size, axis or symbol list, so it is not a graph")
    return call_order(symbols), findings


def _from_json(graph: Any, findings: list[Finding]) -> set[str] | None:
    if not isinstance(graph, dict):
        return None
    implementation = graph.get("implementation")
    own = {key: value for key, value in graph.items() if key != "implementation"}
    if own.get("symbols") is not None:
        return _json_symbols(own)
    if implementation is None and "axes" not in own:
        return None
    used = "its own expressions" if implementation is None else "the implementation graph's symbols"
    message = (
        f"the original graph's symbols were never collected, so {used} stand in; "
        "one that was optimised away goes unseen"
    )
    findings.append(warning("FA101", message))
    return _json_symbols(own) | _json_symbols(implementation)


def _json_symbols(graph: Any) -> set[str]:
    symbols: set[str] = set()
    axes: set[str] = set()

    def visit(value: Any, is_size: bool, in_arange: bool) -> None:
        if isinstance(value, str) and is_size:
            symbols.update(names_in(value))
        for item in value if isinstance(value, list) else ():
            visit(item, is_size, in_arange)
        for key, item in value.items() if isinstance(value, dict) else ():
            if key == "axes" and isinstance(item, dict):
                axes.update(item)
                visit(list(item.values()), True, False)
            elif key == "axes" and isinstance(item, list):
                axes.update(str(axis.get("name")) for axis in item if isinstance(axis, dict))
            arange = in_arange or "Arange" in (value.get("type"), value.get("op"), key.title())
            holds_size = SIZE_FIELD.fullmatch(key) or (arange and ARANGE_FIELD.fullmatch(key))
            visit(item, key == "symbols" or bool(holds_size) or (is_size and key == "name"), arange)

    visit(graph, False, False)
    return symbols - axes
