"""Stop a reference before it makes a tensor that the machine may not hold."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Bounding(TorchDispatchMode):  # type: ignore[misc]
    """An outer product grows with the square of a row, which the inputs' sizes do not show."""

    def __init__(self, most_elements: int) -> None:
        super().__init__()
        self._most_elements = most_elements

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and (elements := _elements(func, args, kwargs)) > self._most_elements:
            raise MemoryError(f"it would make a tensor of {elements:,} elements")
        return func(*args, **kwargs)


def _elements(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Zero where shapes alone do not give it."""
    try:
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        results = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except Exception:
        return 0
    return max((each.numel() for each in tree_leaves(results) if isinstance(each, torch.Tensor)), default=0)
