"""`install_stand_ins`."""

from __future__ import annotations

from importlib import import_module

from pytest_fusionscope.base.errors import FusionscopeError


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
