"""The modules that take the place of the vendor's packages in `sys.modules`."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from pytest_fusionscope.backends.ascend.stand_ins.libraries import layernorm_scale_shift, npu_matmul_add_fp32
from pytest_fusionscope.backends.ascend.stand_ins.registry import STAND_INS
from pytest_fusionscope.base.errors import FusionscopeError

# The wheel whose schemas the stand-ins have.
WHEEL_VERSION = "2.13.0"
# torch_npu's own numbers for the dtypes that its quantising operators take.
_DTYPES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


class StandInModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self.__name__}.{name} has no stand-in: this {self.__name__} comes from "
            f"pytest-fusionscope's install_stand_ins, and dir({self.__name__}) lists what it has"
        )


def install() -> None:
    present = sys.modules.get("torch_npu")
    if present is not None and not vars(present).get("IS_STAND_IN"):
        raise FusionscopeError(
            "the real torch_npu is already imported, and stand-ins cannot replace its operators; "
            "leave out install_stand_ins, or call it in an environment without torch_npu"
        )
    # `torch.npu` is left undefined, so libraries that ask for a device still find none.
    if present is None:
        names = [name for name, entry in STAND_INS.items() if entry.namespace == "npu"]
        operators = {name: getattr(torch.ops.npu, name) for name in names}
        _add("torch_npu", __version__=WHEEL_VERSION, **_DTYPES, **operators)
    if _is_absent("mindiesd"):
        _add("mindiesd", layernorm_scale_shift=layernorm_scale_shift)
    if _is_absent("mindspeed"):
        _add("mindspeed.ops.npu_matmul_add", npu_matmul_add_fp32=npu_matmul_add_fp32)


def _is_absent(package: str) -> bool:
    return package not in sys.modules and find_spec(package) is None


def _add(name: str, **members: Any) -> None:
    """Add a module, and any missing packages above it."""
    module = StandInModule(name, "Stand-ins from pytest-fusionscope. They run on no NPU.")
    # `find_spec`, with which libraries look for these packages, raises on a module without a spec.
    module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
    vars(module).update(members, IS_STAND_IN=True)
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            _add(parent)
        setattr(sys.modules[parent], child, module)
    sys.modules[name] = module
