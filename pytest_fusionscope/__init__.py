"""Kernel-fusion claims for Ascend NPUs as tests.

The names below, and those that docs/ lists under `pytest_fusionscope.contracts`, are the importable
surface. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.extension_types import CaptureReader, Family, Pattern

if TYPE_CHECKING:
    from pytest_fusionscope.catalogue.operands import Need
    from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade
    from pytest_fusionscope.catalogue.structure import Value, among, either, op
else:
    # These load on first use, since pytest and the gates import this module at every start.
    _MODULES = {
        "Need": "operands",
        **dict.fromkeys(("Motif", "ReadyMade"), "ready_made"),
        **dict.fromkeys(("Value", "among", "either", "op"), "structure"),
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.catalogue.{_MODULES[name]}"), name)


__all__ = [
    "CaptureReader",
    "Family",
    "FusionscopeError",
    "Motif",
    "Need",
    "Pattern",
    "ReadyMade",
    "Value",
    "among",
    "either",
    "op",
]
