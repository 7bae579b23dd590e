"""Runs torch code in a wider dtype, whatever casts it spells out. Import this only where torch is in use."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_fusionscope.contracts.operands import mapped

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class Widening(TorchFunctionMode):  # type: ignore[misc]
    """Wider inputs are not enough: `x.float()` would narrow them again, and a module keeps its weights."""

    def __init__(self, dtype: str, device: str | None) -> None:
        super().__init__()
        self._device, self._dtype = device, getattr(torch, dtype)
        self._wider = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), self._dtype)
        if self._dtype is torch.float64:
            self._wider[torch.complex64] = torch.complex128

    def _widen(self, _: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._wider.get(value, value)
        if isinstance(value, torch.Tensor):
            return value.to(self._device or value.device).to(self._wider.get(value.dtype, value.dtype))
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS:
            return self._widen("", args[0]).to(self._dtype)
        if getattr(func, "__name__", "") == "__set__":
            return func(*args)
        result = func(*mapped(self._widen, args), **mapped(self._widen, kwargs or {}))
        # What `torch.zeros(n)` gives must be wide at once, or a later write would go into a copy.
        return self._widen("", result) if isinstance(result, torch.Tensor) else result
