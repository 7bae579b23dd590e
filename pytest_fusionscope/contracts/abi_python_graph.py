"""The shape symbols of a graph that a Python file builds."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from pytest_fusionscope.contracts.abi_symbols import (
    ARANGE_FIELD,
    INDEX_OPERATORS,
    SIZE_FIELD,
    USUAL_SYMBOL,
    NotStatic,
    is_node_name,
    names_in,
)

# Their first argument is a symbol's name, or a constant.
_NAMING = frozenset({"create_size", "Symbol", "symbol", "SizeVar"})
# They give back what they are given, or a count.
_PASSING = frozenset({"enumerate", "zip", "sorted", "reversed", "list", "tuple", "range", "int"})
_BUILDING_TEXT = frozenset({"str", "repr", "chr", "format", "join", "replace", "getenv", "input", "eval"})


def python_symbols(text: str) -> set[str] | None:
    graph = _Graph(ast.parse(text))
    return graph.symbols() if graph.owners else None


def _callee(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return name
    return ""


class _Graph:
    def __init__(self, tree: ast.AST) -> None:
        # Every value that a name is given anywhere in the file.
        self._bound: dict[str, list[ast.expr]] = defaultdict(list)
        self._parameters: set[str] = set()
        self._imported: set[str] = set()
        self._sizes: list[ast.expr] = []
        self._axes: set[str] = set()
        self._followed: set[tuple[str, bool]] = set()
        # The graph objects, as the file spells them.
        self.owners: set[str] = set()
        nodes = list(ast.walk(tree))
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            self._note(node)

    def symbols(self) -> set[str]:
        return {name for size in self._sizes for name in self._names(size, naming=False)} - self._axes

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, operator, value):
                self._assign(target, ast.copy_location(ast.BinOp(target, operator, value), node))
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign(target, value)
            case ast.For(target, value) | ast.comprehension(target, value):
                self._assign(target, value)
            case ast.alias(name, alias):
                self._imported.add(alias or name)
            case ast.arg(name):
                self._parameters.add(name)
            case ast.Call():
                self._note_call(node)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Name(name), _:
                self._bound[name].append(value)
            case ast.Subscript(container), _:
                self._assign(container, value)
            case ast.Attribute(attr=field), _ if self._holds_size(target, field):
                self._sizes.append(value)
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case ast.Tuple(targets), _:
                for element in targets:
                    self._assign(element, value)

    def _holds_size(self, owner: ast.expr, field: str) -> bool:
        if not ARANGE_FIELD.fullmatch(field):
            return bool(SIZE_FIELD.fullmatch(field))
        path = ast.unparse(owner).split(".")
        return "ir_attr" in path or "Arange" in (*path, *map(_callee, self._bound.get(path[0], ())))

    def _note_call(self, call: ast.Call) -> None:
        callee, given = _callee(call), [*call.args, *(keyword.value for keyword in call.keywords)]
        if callee in ("create_size", "create_axis"):
            self.owners.add(ast.unparse(call.func).rpartition(".")[0])
        if callee == "create_axis":
            label = next((k.value for k in call.keywords if k.arg == "name"), given[0] if given else None)
            self._axes |= {str(label.value)} if isinstance(label, ast.Constant) else set()
            self._sizes += [argument for argument in given if argument is not label]
        elif callee == "create_size":
            self._sizes.append(call)
        elif callee in ("append", "extend") and isinstance(call.func, ast.Attribute) and given:
            self._assign(call.func.value, given[0])
        elif callee not in INDEX_OPERATORS and self._holds_size(call.func, callee):
            self._sizes += given
        else:
            self._sizes += [k.value for k in call.keywords if self._holds_size(call.func, k.arg or "")]
        if callee in INDEX_OPERATORS:
            is_label = call.args and isinstance(call.args[0], ast.Constant | ast.JoinedStr)
            self._sizes += call.args[bool(is_label and is_node_name(ast.unparse(call.args[0]))) :]
        if callee in self._functions:
            names = [each.arg for each in self._functions[callee].args.args if each.arg != "self"]
            keywords = ((keyword.arg or "", keyword.value) for keyword in call.keywords)
            for name, value in (*zip(names, call.args, strict=False), *keywords):
                if ast.unparse(value) != name:
                    self._bound[name].append(value)

    def _names(self, node: ast.AST, naming: bool) -> Iterator[str]:
        """With `naming`, the value is a symbol's name, so it must be spelled out somewhere."""
        children: list[ast.AST] = []
        callee, at_run_time = _callee(node), False
        match node:
            case ast.Constant(str(text)):
                yield from names_in(text)
            case ast.Name(name) if name in self.owners or (name, naming) in self._followed:
                pass
            case ast.Name(name) if name in self._bound:
                self._followed.add((name, naming))
                children += self._bound[name]
            case ast.Name(name) if name in self._imported and not USUAL_SYMBOL.fullmatch(name):
                at_run_time = naming or not (name.isupper() or name in ("One", "Zero"))
            case ast.Name(name):
                at_run_time = naming or (name in self._parameters and not USUAL_SYMBOL.fullmatch(name))
                yield name
            case ast.JoinedStr():
                at_run_time = True
            case ast.BinOp(left, _, right):
                at_run_time = self._is_text(left) or self._is_text(right)
                children += [left, right]
            case ast.Subscript(container):
                children.append(container)
            case ast.Dict(keys, values):
                children += [key for key in keys if key] if naming else values
            case ast.Attribute():  # another axis's or tensor's sizes, which are read where they are set
                at_run_time = naming
            case ast.Call(_, [ast.Constant(int()), ast.Constant(str())]):  # a constant with a name
                pass
            case ast.Call(_, positional, keywords) if callee in _NAMING:
                children += [*positional, *(keyword.value for keyword in keywords)][:1]
                naming = True
            case ast.Call() if callee in self._functions:
                if (f"{callee}()", naming) not in self._followed:
                    self._followed.add((f"{callee}()", naming))
                    body = ast.walk(self._functions[callee])
                    children += [each.value for each in body if isinstance(each, ast.Return) and each.value]
            case ast.Call(_, positional, keywords):
                at_run_time = callee in _BUILDING_TEXT or (naming and callee not in (*_PASSING, "len"))
                if callee not in ("len", "create_axis", *INDEX_OPERATORS):
                    children += [*positional, *(keyword.value for keyword in keywords)]
            case ast.ListComp(element) | ast.GeneratorExp(element) | ast.DictComp(_, element):
                children.append(element)
            case _:
                children += ast.iter_child_nodes(node)
        if at_run_time:
            raise NotStatic(getattr(node, "lineno", 1), ast.unparse(node))
        for child in children:
            yield from self._names(child, naming)

    def _is_text(self, node: ast.expr) -> bool:
        values = self._bound.get(node.id, []) if isinstance(node, ast.Name) else [node]
        return any(isinstance(value, ast.Constant) and isinstance(value.value, str) for value in values)
