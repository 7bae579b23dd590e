"""Which of a C++ file's functions another file can call, and by which name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tree_sitter import Node

from pytest_fusionscope.contracts.cpp_source import CppSource, last_name, text_of, walk


class Linkages:
    def __init__(self, source: CppSource, functions: Sequence[tuple[Node, Node]]) -> None:
        """`functions` are the declarations and definitions, each with its declarator."""
        outside_bodies = walk(source.root, lambda each: each.type != "compound_statement")
        self._classes = {
            last_name(node) for node in outside_bodies if node.type in ("class_specifier", "struct_specifier")
        }
        # One declaration settles it for the definition too.
        self._plain = {_path(*each) for each in functions if is_extern_c(each[0])}
        self._static = {_path(*each) for each in functions if _is_static(each[0])}

    def is_private(self, declaration: Node, declarator: Node) -> bool:
        """It is static, in a namespace without a name, or a member of a class."""
        path = _path(declaration, declarator)
        if _is_static(declaration):
            return True
        is_hidden = path in self._static or any(name in self._classes or not name for name in path[:-1])
        return is_hidden and not is_extern_c(declaration)

    def is_mangled(self, declaration: Node, declarator: Node) -> bool:
        """A file that marks none of its functions may leave that to a header, which is not read."""
        return bool(self._plain) and _path(declaration, declarator) not in self._plain


def _is_static(declaration: Node) -> bool:
    return any(
        each.type == "storage_class_specifier" and text_of(each) == "static" for each in declaration.children
    )


def _path(declaration: Node, declarator: Node) -> tuple[str, ...]:
    """Its namespaces and classes, the outermost first, and then its name. One without a name is ""."""
    kinds = ("namespace_definition", "class_specifier", "struct_specifier")
    scopes = [
        text_of(each.child_by_field_name("name")) for each in _scopes(declaration) if each.type in kinds
    ]
    qualified = text_of(declarator.child_by_field_name("declarator"))
    names = (
        name for text in (*scopes[::-1], qualified.strip().removeprefix("::")) for name in text.split("::")
    )
    return tuple(name.partition("<")[0].strip() for name in names)


def is_extern_c(declaration: Node) -> bool:
    """Alone or in a block."""
    kinds = ("linkage_specification", "field_declaration_list")
    nearest = next((each for each in _scopes(declaration) if each.type in kinds), None)
    return bool(nearest and text_of(nearest.child_by_field_name("value")) == '"C"')


def _scopes(node: Node) -> Iterator[Node]:
    above = node.parent
    while above:
        yield above
        above = above.parent
