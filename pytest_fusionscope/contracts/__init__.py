"""Checks for the fused kernel itself: numerics, tiling plans and the tiling ABI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_fusionscope.contracts.reduction_tree import merge_partials, subtrees, tree_sum
    from pytest_fusionscope.contracts.references import fold_batch_norm
    from pytest_fusionscope.contracts.tiling_plan import Plan, Platform, Route, Scratch, Write

__all__ = [
    "Plan",
    "Platform",
    "Route",
    "Scratch",
    "Write",
    "fold_batch_norm",
    "merge_partials",
    "subtrees",
    "tree_sum",
]


def __getattr__(name: str) -> Any:
    """Imported on use, so that the ABI hook does not load NumPy."""
    if name not in __all__:
        raise AttributeError(name)
    module = (
        "tiling_plan"
        if name[0].isupper()
        else "references"
        if name == "fold_batch_norm"
        else "reduction_tree"
    )
    return getattr(import_module(f"{__name__}.{module}"), name)
