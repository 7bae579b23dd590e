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
        self._plain_names = {last_name(declarator) for node, declarator in functions if is_extern_c(node)}

    def is_private(self, declaration: Node, declarator: Node) -> bool:
        """It is static, in a namespace without a name, or a member of a class."""
        name = declarator.child_by_field_name("declarator")
        scope = name and name.child_by_field_name("scope")
        if any(text_of(each) == "static" for each in declaration.children):
            return True
        if scope and last_name(scope) in self._classes:
            return True
        return not is_extern_c(declaration) and any(
            each.type == "field_declaration_list"
            or (each.type == "namespace_definition" and not each.child_by_field_name("name"))
            for each in _scopes(declaration)
        )

    def is_mangled(self, function: str) -> bool:
        """A file that marks none of its functions may leave that to a header, which is not read."""
        return bool(self._plain_names) and function not in self._plain_names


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
