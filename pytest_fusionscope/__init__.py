"""Kernel-fusion claims for Ascend NPUs as tests.

The names below, and those that docs/ lists under `pytest_fusionscope.contracts`, are the importable
surface. Every other module is private.
"""

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.extension_types import CaptureReader, Family, Pattern

__all__ = ["CaptureReader", "Family", "FusionscopeError", "Pattern"]
