"""Sees a tensor's memory being handed to code outside torch, such as a Triton kernel, ctypes or NumPy.

No dispatch mode sees these methods. A function mode would, but it switches torch's fast paths off, and is
not active in a backward pass. So the methods are wrapped for as long as any recording runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

# `__array__` and `__cuda_array_interface__` go through these.
_METHODS = (
    (torch.Tensor, "data_ptr"),
    (torch.Tensor, "numpy"),
    (torch.Tensor, "__dlpack__"),
    (torch.UntypedStorage, "data_ptr"),
)
_listeners: list[Callable[[Any], None]] = []
_restore = ExitStack()
_lock = threading.Lock()


@contextmanager
def watching_pointers(listener: Callable[[Any], None]) -> Iterator[None]:
    """`listener` is given each tensor or storage whose memory is handed out, on whichever thread."""
    with _lock:
        if not _listeners:
            for owner, name in _METHODS:
                _wrap(owner, name)
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _restore.close()


def _wrap(owner: type, name: str) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for listener in tuple(_listeners):
            listener(self)
        return result

    if name in vars(owner):
        _restore.callback(setattr, owner, name, method)
    else:
        _restore.callback(delattr, owner, name)
    setattr(owner, name, watched)
