"""`install_stand_ins`."""

from __future__ import annotations

import sys
from importlib import import_module

from pytest_fusionscope.base.errors import FusionscopeError


def install_stand_ins() -> None:
    """Make `import torch_npu` give plain-PyTorch stand-ins for the vendor's fused operators."""
    try:
        # First, as torch imports the real torch_npu by itself where that is installed.
        import_module("torch")
    except ImportError as error:
        raise FusionscopeError(
            f"install_stand_ins needs torch 2.3 or later ({error}); "
            "run `pip install torch`. A CPU build is enough"
        ) from error
    present = sys.modules.get("torch_npu")
    if present is not None and not vars(present).get("IS_STAND_IN"):
        raise FusionscopeError(
            "the real torch_npu is already imported, and stand-ins cannot replace its operators; "
            "leave out install_stand_ins, or call it in an environment without torch_npu"
        )
    from pytest_fusionscope.backends.ascend.stand_ins.packages import install

    install()
