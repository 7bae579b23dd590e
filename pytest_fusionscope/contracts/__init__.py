"""Checks for the fused kernel itself: numerics, tiling plans and the tiling ABI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_fusionscope.contracts.numerics import assert_close
    from pytest_fusionscope.contracts.reduction_tree import merge_partials, subtrees, tree_sum
    from pytest_fusionscope.contracts.references import fold_batch_norm
    from pytest_fusionscope.contracts.tiling_plan import Plan, Platform, Route, Scratch, Write

__all__ = [
    "Plan",
    "Platform",
    "Route",
    "Scratch",
    "Write",
    "assert_close",
    "fold_batch_norm",
    "merge_partials",
    "subtrees",
    "tree_sum",
]
_MODULES = {
    **dict.fromkeys(("Plan", "Platform", "Route", "Scratch", "Write"), "tiling_plan"),
    **dict.fromkeys(("merge_partials", "subtrees", "tree_sum"), "reduction_tree"),
    "assert_close": "numerics",
    "fold_batch_norm": "references",
}


def __getattr__(name: str) -> Any:
    """Imported on use, so that the ABI hook does not load NumPy."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
