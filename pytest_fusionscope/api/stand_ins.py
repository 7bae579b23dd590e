"""`install_stand_ins` and `import_vendor`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError

_REGISTRY = "pytest_fusionscope.backends.ascend.stand_ins.registry"
# The packages that import_vendor found installed.
_real: set[str] = set()


def install_stand_ins() -> None:
    """Let a model import the vendor's package, and get plain-PyTorch stand-ins for its fused operators."""
    try:
        # First, as torch imports the real package by itself where that is installed.
        import_module("torch")
    except ImportError as error:
        raise FusionscopeError(
            f"install_stand_ins needs torch 2.3 or later ({error}); "
            "run `pip install torch`. A CPU build is enough"
        ) from error
    from pytest_fusionscope.backends.ascend.stand_ins.packages import install

    install()


class _Absent(ModuleType):
    """One missing library must not keep the other tasks from being collected."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.__name__}.{name} cannot be called, as {self.__name__} is not installed")


def import_vendor(name: str) -> Any:
    """A vendor's package: the real one if that imports, and otherwise its stand-ins."""
    import_module("torch")
    try:
        module = import_module(name)
    except Exception:  # without its toolkit, a vendor's package fails in many ways
        if _real:
            return _Absent(name)
        install_stand_ins()
        return sys.modules.get(name) or _Absent(name)
    if not vars(module).get("IS_STAND_IN"):
        _real.add(name)
    return module


def stand_in_calls() -> int:
    registry = sys.modules.get(_REGISTRY)
    return sum(each.calls for each in registry.STAND_INS.values()) if registry else 0


def calls_a_real_package(function: Callable[..., Any]) -> bool:
    """Whether the task that holds this function imported one."""
    return not _real.isdisjoint(getattr(inspect.unwrap(function), "__globals__", ()))
