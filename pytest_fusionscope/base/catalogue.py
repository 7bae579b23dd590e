"""Built-in operators and patterns, together with what extensions add."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pluggy

from pytest_fusionscope.base import hookspecs
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.extension_types import CaptureReader, Family, Pattern
from pytest_fusionscope.base.operators import FAMILY_NAMES, family_of, stem
from pytest_fusionscope.base.pattern_language import check_pattern
from pytest_fusionscope.base.patterns import PATTERNS

_PREFIX = "fusionscope_"
T = TypeVar("T")


@dataclass(frozen=True)
class Catalogue:
    patterns: tuple[Pattern, ...] = PATTERNS
    readers: tuple[CaptureReader, ...] = ()
    added_families: Mapping[str, str] = field(default_factory=dict)

    def family(self, op: str) -> str:
        return self.added_families.get(stem(op)) or family_of(op)


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # As in pytest, the prefix marks a hook, so a conftest needs no decorator.
        if name.startswith(_PREFIX) and callable(getattr(plugin, name)):
            return {}
        return None


def is_extension(plugin: object) -> bool:
    return any(name.startswith(_PREFIX) and hasattr(hookspecs, name) for name in dir(plugin))


def load_catalogue(extensions: Iterable[object] = ()) -> Catalogue:
    """Collect the `fusionscope` entry points and the given plugin objects."""
    manager = _Manager("fusionscope")
    manager.add_hookspecs(hookspecs)
    try:
        manager.load_setuptools_entrypoints("fusionscope")
        for plugin in extensions:
            if not manager.is_registered(plugin):
                manager.register(plugin)
        manager.check_pending()
    except (pluggy.PluginValidationError, ImportError) as error:
        raise FusionscopeError(f"cannot load a fusionscope extension: {error}") from error

    families: dict[str, str] = {}
    for who, family in _results(manager.hook.fusionscope_operator_families, Family):
        if family.name not in FAMILY_NAMES:
            raise FusionscopeError(f"{who}: no family {family.name!r}; use one of {', '.join(FAMILY_NAMES)}")
        if isinstance(family.operators, str):
            raise FusionscopeError(f"{who}: operators must be a list of names, not one string")
        families.update({stem(op): family.name for op in family.operators})
    patterns = []
    for who, pattern in _results(manager.hook.fusionscope_patterns, Pattern):
        if problem := check_pattern(pattern):
            raise FusionscopeError(f"{who}: pattern {pattern.name!r} {problem}")
        patterns.append(pattern)
    readers = [reader for _, reader in _results(manager.hook.fusionscope_capture_readers, CaptureReader)]
    return Catalogue((*patterns, *PATTERNS), tuple(readers), families)


def _results(hook: pluggy.HookCaller, expected: type[T]) -> list[tuple[str, T]]:
    results = []
    for implementation in hook.get_hookimpls():
        who = f"{hook.name} in {implementation.plugin_name}"
        returned: Any = implementation.function() or ()
        for value in returned if isinstance(returned, Iterable) else [returned]:
            if not isinstance(value, expected):
                raise FusionscopeError(f"{who}: expected {expected.__name__} values, got {value!r}")
            results.append((who, value))
    return results
