"""The shape symbols of a graph written in Python, C++ or JSON. The graph is read, never run."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json, read_text
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.contracts.cpp_text import STRING, arguments, without_comments

MAX_BYTES = 16 * 2**20
_NAME_IN_EXPRESSION = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!\s*\()", re.ASCII)
_SIZE_FIELD = r"(?:set_?)?(?:sizes?|repeats?|(?:vectorized_?)?strides?)"


def graph_symbols(path: Path) -> tuple[list[str], list[Finding]]:
    """The symbols in call order, and any warning about how they were found."""
    findings: list[Finding] = []
    try:
        if path.suffix.lower() == ".json":
            symbols = _from_json(read_json(path), findings)
        else:
            symbols = (_from_python if path.suffix.lower() == ".py" else _from_cpp)(
                read_text(path, MAX_BYTES)
            )
    except SyntaxError as error:
        raise FusionscopeError(f"{path}:{error.lineno}: not valid Python: {error.msg}") from error
    except (RecursionError, MemoryError, ValueError) as error:
        raise FusionscopeError(f"{path}: cannot read it as a graph: {error}") from error
    if symbols is None:
        raise FusionscopeError(f"{path}: it declares no size, axis or symbol list, so it is not a graph")
    return call_order(symbols), findings


def call_order(symbols: Iterable[str]) -> list[str]:
    names = sorted(set(symbols))
    numbered = all(re.fullmatch(r"ks[0-9]{1,18}", name) for name in names)
    return sorted(names, key=lambda name: int(name[2:])) if numbered else names


def _names_in(expression: str) -> set[str]:
    return set(_NAME_IN_EXPRESSION.findall(expression))


def _from_python(text: str) -> set[str] | None:
    tree = ast.parse(text)
    bound: dict[str, list[ast.expr]] = defaultdict(list)
    sizes: list[ast.expr] = []
    axes: set[str] = set()
    is_graph = False
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    _note_assignment(target, value, bound, sizes)
            case ast.AnnAssign(target, _, value) if value:
                _note_assignment(target, value, bound, sizes)
            case ast.For(target, value) | ast.comprehension(target, value):
                _note_assignment(target, value, bound, sizes)
            case ast.alias(name, alias):
                bound[alias or name] += []
            case ast.Call(ast.Attribute(attr=callee) | ast.Name(callee), positional, keywords):
                given = [*positional, *(keyword.value for keyword in keywords)]
                is_graph = is_graph or callee in ("create_size", "create_axis")
                if callee == "create_axis":
                    label = next((k.value for k in keywords if k.arg == "name"), given[0] if given else None)
                    axes |= {str(label.value)} if isinstance(label, ast.Constant) else set()
                    sizes += [argument for argument in given if argument is not label]
                elif callee == "create_size":
                    sizes += given[:1]
                elif re.fullmatch(_SIZE_FIELD, callee):
                    sizes += given
                else:
                    sizes += [
                        keyword.value for keyword in keywords if re.fullmatch(_SIZE_FIELD, keyword.arg or "")
                    ]
    followed: set[str] = set()
    return (
        {name for size in sizes for name in _python_names(size, bound, followed)} - axes if is_graph else None
    )


def _note_assignment(
    target: ast.expr, value: ast.expr, bound: dict[str, list[ast.expr]], sizes: list[ast.expr]
) -> None:
    if isinstance(target, ast.Name):
        bound[target.id].append(value)
    elif isinstance(target, ast.Attribute) and re.fullmatch(_SIZE_FIELD, target.attr):
        sizes.append(value)
    elif isinstance(target, ast.Tuple):
        paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
        for index, element in enumerate(target.elts):
            _note_assignment(
                element, value.elts[index] if paired and isinstance(value, ast.Tuple) else value, bound, sizes
            )


def _python_names(node: ast.AST, bound: dict[str, list[ast.expr]], followed: set[str]) -> Iterator[str]:
    children: list[ast.AST] = []
    match node:
        case ast.Constant(str(text)):
            yield from _names_in(text)
        case ast.JoinedStr():
            raise ValueError(
                f"line {node.lineno} builds a symbol's name at run time; spell it out, or use a JSON graph"
            )
        case ast.Name(name) if name not in bound:
            yield name
        case ast.Name(name) if name not in followed:
            followed.add(name)
            children += bound[name]
        case ast.Attribute():  # another axis's or tensor's sizes, which are read where they are set
            pass
        case ast.Call(_, [ast.Constant(int()), ast.Constant(str())]):  # a constant with a name
            pass
        case ast.Call(_, positional, keywords):
            children += [*positional, *(keyword.value for keyword in keywords)]
        case ast.Name():
            pass
        case _:
            children += ast.iter_child_nodes(node)
    for child in children:
        yield from _python_names(child, bound, followed)


def _from_cpp(text: str) -> set[str] | None:
    text = re.sub(
        rf"\bSymbol\s*\(\s*-?\d\w*\s*,\s*{STRING}\s*\)", "0", without_comments(text)
    )  # named constants
    calls = list(re.finditer(rf"\b(CreateSizeVar|CreateAxis|(?i:{_SIZE_FIELD}))\s*\(", text))
    if not any(call[1].startswith("Create") for call in calls):
        return None
    sizes = re.findall(r"\b\w*(?:repeats?|strides?)\s*=\s*([^;]*);", text)
    axes: set[str] = set()
    for call in calls:
        given = arguments(text, call.end() - 1)[0]
        if call[1] == "CreateAxis":
            axes.update(name.strip('"') for name in given[:1])
        sizes += given[1:] if call[1] == "CreateAxis" else given[:1] if call[1] == "CreateSizeVar" else given
    bound = defaultdict(list)
    for pattern in (
        r"(?<![.>\w])(\w+)\s*=\s*([^;]*);",
        r"\b(?:Symbol|Expression|Expression>)\s+(\w+)\s*([({][^;]*);",
    ):
        for name, value in re.findall(pattern, text):
            bound[name].append(value)
    symbols: set[str] = set()
    while sizes:
        expression = sizes.pop()
        symbols.update(name for literal in re.findall(STRING, expression) for name in _names_in(literal))
        # A name before `.` or `->` is an object, whose sizes are read where they are set.
        for name in re.findall(
            r"(?<![.\w])[A-Za-z_]\w*\b(?!\s*(?:\.|->|\())", re.sub(STRING, "", expression)
        ):
            sizes += bound.pop(name, [])
    return symbols - axes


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

    def visit(value: Any, is_size: bool) -> None:
        if isinstance(value, str) and is_size:
            symbols.update(_names_in(value))
        for item in value if isinstance(value, list) else ():
            visit(item, is_size)
        for key, item in value.items() if isinstance(value, dict) else ():
            if key == "axes" and isinstance(item, dict):
                axes.update(item)
                visit(list(item.values()), True)
            elif key == "axes" and isinstance(item, list):
                axes.update(str(axis.get("name")) for axis in item if isinstance(axis, dict))
            visit(
                item, key == "symbols" or bool(re.fullmatch(_SIZE_FIELD, key)) or (is_size and key == "name")
            )

    visit(graph, False)
    return symbols - axes
