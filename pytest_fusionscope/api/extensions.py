"""Call the hooks of the built-in backends and of the user's extensions, and check what they return."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

import pluggy

from pytest_fusionscope.api import hookspecs
from pytest_fusionscope.backends.ascend import backend as ascend
from pytest_fusionscope.backends.pytorch import backend as pytorch
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Backend
from pytest_fusionscope.catalogue.entry_checks import check_entry
from pytest_fusionscope.catalogue.extension_types import CaptureReader, Family, Pattern
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.guarded_entries import Guard
from pytest_fusionscope.catalogue.operators import FAMILY_NAMES, stem
from pytest_fusionscope.catalogue.pattern_language import as_entry, check_pattern
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade

_PREFIX = "fusionscope_"
_HOOKS = [name for name in dir(hookspecs) if name.startswith(_PREFIX)]
# The likeness of two names that differ by a letter or two.
_NEARLY = 0.9


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        # As in pytest, the name marks a hook, so a conftest needs no decorator.
        return {} if name in _HOOKS and callable(getattr(plugin, name)) else None

    def register(self, plugin: object, name: str | None = None) -> str | None:
        for misspelt in _misspelt_hooks(plugin):
            meant = get_close_matches(misspelt, _HOOKS, 1, 0)[0]
            who = getattr(plugin, "__file__", None) or name or plugin
            raise FusionscopeError(
                f"{who}: there is no hook {misspelt}; did you mean {meant}? The hooks are {', '.join(_HOOKS)}"
            )
        return super().register(plugin, name)


def _misspelt_hooks(plugin: object) -> Iterator[str]:
    """Functions that are called like a hook and named nearly like one. Fixtures are no such thing."""
    for name in dir(plugin):
        if name in _HOOKS or not ("fus" in name or "scope_" in name):
            continue
        if name.startswith(_PREFIX) or get_close_matches(name, _HOOKS, 1, _NEARLY):
            function = inspect.getattr_static(plugin, name)
            is_plain = inspect.isfunction(function) and not hasattr(function, "_pytestfixturefunction")
            if is_plain and not inspect.signature(getattr(plugin, name)).parameters:
                yield name


def is_extension(plugin: object) -> bool:
    return any(name in _HOOKS for name in dir(plugin)) or any(_misspelt_hooks(plugin))


def load_extensions(extensions: Iterable[object] = ()) -> tuple[Catalogue, list[Backend]]:
    """Collect the `fusionscope` entry points and the given plugin objects."""
    manager = _Manager("fusionscope")
    manager.add_hookspecs(hookspecs)
    manager.register(ascend)
    manager.register(pytorch)
    try:
        manager.load_setuptools_entrypoints("fusionscope")
        for plugin in extensions:
            if not manager.is_registered(plugin):
                manager.register(plugin)
    except (pluggy.PluginValidationError, ImportError) as error:
        raise FusionscopeError(f"cannot load a fusionscope extension: {error}") from error

    families: dict[str, OpFamily] = {}
    for who, family in _results(manager.hook.fusionscope_operator_families, Family):
        if family.name not in FAMILY_NAMES:
            raise FusionscopeError(f"{who}: no family {family.name!r}; use one of {', '.join(FAMILY_NAMES)}")
        if isinstance(family.operators, str):
            raise FusionscopeError(f"{who}: operators must be a list of names, not one string")
        families.update({stem(op): OpFamily(family.name) for op in family.operators})
    entries: list[ReadyMade | Motif] = []
    guard = Guard()
    for who, pattern in _results(manager.hook.fusionscope_patterns, Pattern, Motif, ReadyMade):
        motif = pattern.motif if isinstance(pattern, ReadyMade) else pattern
        if problem := check_pattern(pattern) if isinstance(pattern, Pattern) else check_entry(pattern):
            raise FusionscopeError(f"{who}: pattern {getattr(motif, 'name', motif)!r} {problem}")
        entries.append(as_entry(pattern) if isinstance(pattern, Pattern) else guard.entry(who, pattern))
    readers = [reader for _, reader in _results(manager.hook.fusionscope_capture_readers, CaptureReader)]
    # A later backend is asked first, as Ascend's takes any file that is left.
    backends = [backend for _, backend in _results(manager.hook.fusionscope_backends, Backend)][::-1]
    return Catalogue(tuple(entries), tuple(readers), families), backends


def _results(hook: pluggy.HookCaller, *expected: type) -> list[tuple[str, Any]]:
    results = []
    for implementation in hook.get_hookimpls():
        who = f"{hook.name} in {implementation.plugin_name}"
        try:
            returned: Any = implementation.function() or ()
        except FusionscopeError as error:
            raise FusionscopeError(f"{who}: {error}") from error
        for value in returned if isinstance(returned, Iterable) else [returned]:
            if not isinstance(value, expected):
                names = " or ".join(kind.__name__ for kind in expected)
                raise FusionscopeError(f"{who}: expected {names} values, got {value!r}")
            results.append((who, value))
    return results
