"""Who last wrote each part of each allocation. It keeps no allocation alive."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pytest_fusionscope.base.recorded_operators import Result, View

# A read of a buffer that was filled piece by piece names so many of its writers, the newest first.
_MOST_WRITERS = 64


@dataclass
class _Storage:
    number: int
    # It also keeps the storage's address from being given to another.
    reference: StorageWeakRef | None
    source: Literal["input", "parameter", "buffer", "unseen"] = "input"
    writes: list[tuple[View, Result]] = field(default_factory=list)
    # Code outside torch has its address, and may keep that for as long as it likes.
    exposed: bool = False


class Storages:
    def __init__(self) -> None:
        self._by_address: dict[int, _Storage] = {}
        self._all: list[_Storage] = []

    def view_of(self, tensor: torch.Tensor) -> View:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.layout is not torch.strided or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            return View(dtype, storage=self._added(None, "unseen").number)
        storage = tensor.untyped_storage()
        known = self._known(storage)
        if known.source == "input" and isinstance(tensor, torch.nn.Parameter):
            known.source = "parameter"
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if not all(isinstance(number, int) for number in (*shape, *strides, offset, storage.nbytes())):
            return View(dtype, storage=known.number)
        view = View(dtype, shape, strides, int(offset), known.number)
        view.partial = view.distinct_elements * tensor.element_size() < storage.nbytes()
        return view

    def _known(self, memory: torch.UntypedStorage) -> _Storage:
        if memory._cdata not in self._by_address:
            self._by_address[memory._cdata] = self._added(StorageWeakRef(memory), "input")
        return self._by_address[memory._cdata]

    def _added(self, reference: StorageWeakRef | None, source: Literal["input", "unseen"]) -> _Storage:
        self._all.append(_Storage(len(self._all), reference, source))
        return self._all[-1]

    def mark(self, view: View, source: Literal["buffer", "unseen"]) -> None:
        self._all[view.storage].source = source

    def expose(self, memory: torch.UntypedStorage) -> None:
        storage = self._known(memory)
        storage.exposed = True
        for written, _ in storage.writes:
            written.exposed = True

    def is_exposed(self, view: View) -> bool:
        return self._all[view.storage].exposed

    def is_written(self, view: View) -> bool:
        return bool(self._all[view.storage].writes)

    def is_fixed(self, number: int) -> bool:
        """It is no weight, no buffer that the step writes, and out of reach of other code."""
        storage = self._all[number]
        if storage.exposed or storage.source == "parameter":
            return False
        return not (storage.source == "buffer" and storage.writes)

    def read(self, view: View) -> None:
        """Note in an input who wrote it."""
        storage, writers = self._all[view.storage], []
        for written, result in storage.writes[: -_MOST_WRITERS - 1 : -1]:
            if may_overlap(written, view):
                writers.append(result)
                if not written.partial or _region(written) == _region(view):
                    break
        if (storage.exposed and storage.writes) or (not writers and len(storage.writes) > _MOST_WRITERS):
            view.source = "unseen"
        else:
            view.writers, view.source = tuple(writers), None if writers else storage.source

    def overwritten(self, view: View) -> None:
        """An input whose values are not used. A write into a part still follows the write before it."""
        writes = self._all[view.storage].writes
        view.writers, view.source = (writes[-1][1],) if view.partial and writes else (), "overwritten"

    def write(self, view: View, result: Result) -> None:
        writes, view.exposed = self._all[view.storage].writes, self.is_exposed(view)
        if not view.partial:
            writes.clear()
        writes.append((view, result))


def _region(view: View) -> object:
    return view.shape, view.strides, view.offset, view.dtype


def may_overlap(one: View, other: View) -> bool:
    """False only if they are apart as a whole, or are different columns of rows of some length."""
    if not (one.partial and other.partial) or one.dtype != other.dtype:
        return True
    if one.offset > _last(other) or other.offset > _last(one):
        return False
    for pitch in {*one.strides, *other.strides} - {0, 1}:
        (low, high), (other_low, other_high) = _columns(one, pitch), _columns(other, pitch)
        if max(high, other_high) < pitch and (high < other_low or other_high < low):
            return False
    return True


def _last(view: View) -> int:
    return view.offset + sum(
        (size - 1) * step for size, step in zip(view.shape or (), view.strides, strict=False)
    )


def _columns(view: View, pitch: int) -> tuple[int, int]:
    """The first and last column that it touches, in rows of `pitch` elements."""
    first, axes = view.offset % pitch, zip(view.shape or (), view.strides, strict=False)
    return first, first + sum((size - 1) * step for size, step in axes if step % pitch)
