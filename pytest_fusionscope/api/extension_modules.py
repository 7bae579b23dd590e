"""Import the extensions that the settings name."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader

from pytest_fusionscope.api.extensions import is_extension
from pytest_fusionscope.base.errors import FusionscopeError


def imported(extensions: Sequence[object]) -> list[object]:
    """Each is a module already, a module's name, or the path of a .py file. No file is run twice."""
    given = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in extensions]
    loaded = [each for each in given if not isinstance(each, str)]
    return [*_named((each for each in given if isinstance(each, str)), loaded), *loaded]


def _named(names: Iterable[str], loaded: Sequence[object]) -> list[object]:
    modules = []
    for name in names:
        try:
            with redirect_stdout(sys.stderr):  # stdout may have to hold JSON alone
                module = _from_file(name, loaded) if name.endswith(".py") else import_module(name)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and pytest.skip raise no Exception
            cause = f"cannot be loaded: {type(error).__name__}: {error}"
            raise FusionscopeError(f"extensions names {name}, which {cause}") from error
        if not is_extension(module):
            raise FusionscopeError(f"extensions names {name}, which defines no fusionscope hook")
        modules.append(module)
    return modules


def _from_file(name: str, loaded: Sequence[object]) -> object:
    path = os.path.realpath(name)
    for module in (*loaded, *sys.modules.values()):
        # A lazy module may import itself when asked for an attribute.
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith((os.path.basename(name), path))
            and os.path.realpath(file) == path
        ):
            return module
    # Its path is its name, so that it hides no other module, and errors say where it is.
    loader = SourceFileLoader(path, path)
    spec = spec_from_loader(path, loader)
    assert spec
    module = sys.modules[path] = module_from_spec(spec)
    # As under pytest, it may import the modules beside it.
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[path]
        raise
    return module
