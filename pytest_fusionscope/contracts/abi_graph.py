"""The shape symbols of a graph written in Python, C++ or JSON. The graph is read, never run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json, read_text
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.contracts.abi_cpp_graph import cpp_symbols
from pytest_fusionscope.contracts.abi_python_graph import python_symbols
from pytest_fusionscope.contracts.abi_symbols import (
    ARANGE_FIELD,
    SIZE_FIELD,
    USUAL_SYMBOL,
    call_order,
    names_in,
)

MAX_BYTES = 16 * 2**20


def graph_symbols(path: Path) -> tuple[list[str], list[Finding]]:
    """The symbols in call order, and any warning about how they were found."""
    findings: list[Finding] = []
    try:
        if path.suffix.lower() == ".json":
            symbols = _from_json(read_json(path), findings)
        else:
            read = python_symbols if path.suffix.lower() == ".py" else cpp_symbols
            reading = read(read_text(path, MAX_BYTES))
            symbols = reading.symbols if reading else None
            if reading and (doubts := reading.doubts()):
                more = f", and {len(doubts) - 3} more" if len(doubts) > 3 else ""
                message = f"{path} may have symbols that went unseen: {'; '.join(doubts[:3])}{more}"
                findings.append(warning("FA103", message))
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
        return _json_symbols(own, findings)
    if implementation is None and "axes" not in own:
        return None
    if implementation is not None and not (
        isinstance(implementation, dict) and {"symbols", "axes", "tensors"} & set(implementation)
    ):
        raise ValueError('"implementation" must be a graph, with "symbols", "axes" or "tensors"')
    used = "its own expressions" if implementation is None else "the implementation graph's symbols"
    message = (
        f"the original graph's symbols were never collected, so {used} stand in; "
        "one that was optimised away goes unseen"
    )
    findings.append(warning("FA101", message))
    return _json_symbols(own, findings) | _json_symbols(implementation, findings)


def _declared(listed: Any) -> set[str]:
    listed = [] if listed is None else [listed] if isinstance(listed, str) else listed
    if isinstance(listed, list | dict):
        names = [each.get("name") if isinstance(each, dict) else each for each in listed]
        if all(isinstance(name, str) for name in names):
            return {each for name in names for each in names_in(str(name))}
    raise ValueError('"symbols" must be a list of names, such as ["s0", "s1"]')


def _json_symbols(graph: Any, findings: list[Finding]) -> set[str]:
    symbols: set[str] = set()
    axes: set[str] = set()
    elsewhere: set[str] = set()

    def visit(value: Any, is_size: bool, in_arange: bool) -> None:
        if isinstance(value, str) and is_size:
            symbols.update(names_in(value))
        elif isinstance(value, str):
            elsewhere.update(filter(USUAL_SYMBOL.fullmatch, names_in(value)))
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
    found = _declared((graph or {}).get("symbols")) | (symbols - axes)
    if stray := call_order(elsewhere - found - axes):
        message = f"the graph spells {', '.join(stray)} under a key that holds no size, so it was not counted"
        if not found:
            raise ValueError(f'{message}; list it in "symbols"')
        findings.append(warning("FA103", message))
    return found
