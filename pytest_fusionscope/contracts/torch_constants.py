"""Finds the sizes that torch code has written into it. Import this only where torch is in use."""

from __future__ import annotations

import math
import re
from typing import Any

from torch.overrides import TorchFunctionMode

from pytest_fusionscope.contracts.operands import leaves


class Constants(TorchFunctionMode):  # type: ignore[misc]
    """Collects the numbers that could stand for `size`: where an axis is cut, and what scales a value."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self.found: set[float] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), list(leaves((args, kwargs)))
        given += [bound for each in given if isinstance(each, slice) for bound in (each.start, each.stop)]
        numbers = [each for each in given if type(each) in (int, float)]
        if re.search("etitem|slice|split|narrow", name):
            # Smaller ones are axes, steps and shifts.
            self.found.update(each for each in numbers if 4 <= abs(each) <= self._size)
        elif re.search("mul|div|attention", name):
            factors = [self._size**power for power in (1, -1, 0.5, -0.5)]
            self.found.update(n for n in numbers if any(math.isclose(n, f, rel_tol=1e-4) for f in factors))
        return func(*args, **(kwargs or {}))
