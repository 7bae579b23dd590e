"""A case's tensors. They are kept as NumPy arrays, and laid out afresh for each call in either library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.references import Array

HALVES = ("float16", "bfloat16")
# The mildest value that models use for "masked out" is -1e4, which bf16 rounds to -9984.
MASK_FILL = 9000.0
# Elements after each tensor, so that a kernel which runs past its end meets NaN and not someone's memory.
_MARGIN = 8192


def is_real(values: Array) -> bool:
    """An 8-bit float is not: it is a quantiser's code, as an int8 is."""
    return values.itemsize > 1 and (values.dtype.kind in "fc" or values.dtype.name == "bfloat16")


def widened(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def same_bits(one: Array, other: Array) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and one.tobytes() == other.tobytes()


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def to_numpy(value: Any) -> Array:
    """Always a copy."""
    if not hasattr(value, "detach"):
        return np.array(value, order="C")
    import torch

    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        if hasattr(ml_dtypes, name):
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
            return np.array(bits.numpy().view(getattr(ml_dtypes, name)), order="C")
        return np.array(tensor.numpy(), order="C")
    except (TypeError, RuntimeError) as error:
        raise FusionscopeError(f"cannot compare a {tensor.layout} tensor of {name}: {error}") from error


def to_device(values: Array, device: str | None) -> Any:
    """A torch tensor, or with no device the array itself."""
    if device is None:
        return values
    try:
        import torch
    except ImportError as error:
        raise FusionscopeError(
            "device= needs torch; without a device the kernel gets NumPy arrays"
        ) from error
    bits = values.view(f"i{values.itemsize}") if hasattr(ml_dtypes, values.dtype.name) else values
    tensor = torch.from_numpy(bits).view(getattr(torch, values.dtype.name))
    try:
        return tensor.to(device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise FusionscopeError(f"cannot put a tensor on device {device!r}: {error}") from error


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Operand:
    # Its place among the arguments: "1", or "1[0]" inside a list.
    name: str
    values: Array
    # None for a NumPy array.
    device: str | None = None
    requires_grad: bool = False
    # In elements. None is contiguous.
    strides: tuple[int, ...] | None = None
    offset: int = 0

    @classmethod
    def of(cls, name: str, tensor: Any) -> Operand:
        values = to_numpy(tensor)
        if not isinstance(tensor, np.ndarray):
            layout = tuple(tensor.stride()), tensor.storage_offset()
            return cls(name, values, str(tensor.device), tensor.requires_grad, *layout)
        if values.dtype.kind in "OSUMm" or values.dtype.names:
            raise FusionscopeError(f"input {name} holds {values.dtype}, not numbers")
        if any(step < 0 or step % tensor.itemsize for step in tensor.strides):
            return cls(name, values)
        return cls(name, values, strides=tuple(step // tensor.itemsize for step in tensor.strides))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_index(self) -> bool:
        """Integers of one byte are quantised data."""
        return self.values.dtype.kind in "iu" and self.values.itemsize > 1

    @cached_property
    def is_data(self) -> bool:
        """Whether other values would be as valid: not so for an index or a mask."""
        if not is_real(self.values) or not self.values.size:
            return False
        with np.errstate(all="ignore"):
            return self.values.dtype.kind == "c" or not self.values.astype(np.float32).min() <= -MASK_FILL

    def holding(self, values: Array) -> Operand:
        """With other values, which keep the layout if they keep the shape."""
        if values.shape == self.shape:
            return replace(self, values=values)
        return replace(self, values=values, strides=None, offset=0)

    def without_gradient(self) -> Operand:
        return replace(self, requires_grad=False)

    def times(self, factor: Any) -> Operand:
        with np.errstate(all="ignore"):
            scaled = np.asarray(widened(self.values) * factor).astype(self.values.dtype)
        # An expanded tensor cannot hold a value for each element.
        return replace(self, values=scaled, strides=None if 0 in (self.strides or ()) else self.strides)


class Placed:
    """An operand inside a larger buffer, whose other elements show stray reads and writes."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand
        values = operand.values
        self._strides = operand.strides or dense_strides(values.shape)
        span = sum(max(size - 1, 0) * step for size, step in zip(values.shape, self._strides, strict=True))
        self._filler = np.full((), np.nan if is_real(values) else 0, values.dtype)
        flat = np.full(operand.offset + max(span, values.size) + _MARGIN, self._filler)
        self._within(flat)[...] = values
        self._buffer = to_device(flat, operand.device)
        self.tensor: Any = self._within(flat)
        if operand.device:
            view = self._buffer.as_strided(values.shape, self._strides, operand.offset)
            self.tensor = view.detach().requires_grad_(operand.requires_grad)

    def _within(self, flat: Array) -> Array:
        strides = [step * flat.itemsize for step in self._strides]
        start = self.operand.offset * flat.itemsize
        return np.ndarray(self.operand.shape, flat.dtype, flat.view(np.uint8).data, start, strides)

    def written_outside(self) -> bool:
        flat = to_numpy(self._buffer)
        self._within(flat)[...] = self._filler
        return not same_bits(flat, np.full(flat.shape, self._filler))


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(branch)
    else:
        yield tree


def mapped(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Lists, tuples and dicts rebuilt, with `change(path, leaf)` for each leaf."""

    def branch(key: Any, value: Any) -> Any:
        return mapped(change, value, f"{path}[{key!r}]" if path else str(key))

    if type(tree) is dict:
        return {key: branch(key, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [branch(*each) for each in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(branches)
    return change(path, tree)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    # The call's arguments, with an Operand for each tensor.
    arguments: tuple[Any, ...]
    # Whether the gradients that reach the results are views.
    strided_gradients: bool = False

    @classmethod
    def of(cls, name: str, inputs: Sequence[Any]) -> Case:
        return cls(name, mapped(lambda path, v: Operand.of(path, v) if is_tensor(v) else v, tuple(inputs)))

    @property
    def operands(self) -> list[Operand]:
        return [each for each in leaves(self.arguments) if isinstance(each, Operand)]

    @property
    def main(self) -> Operand:
        """The activations, taken to be the first floating-point input that has rows."""
        return max(self.operands, key=lambda each: (is_real(each.values), min(len(each.shape), 2)))

    def filled(self, change: Callable[[Operand], Any]) -> tuple[Any, ...]:
        return tuple(mapped(lambda _, v: change(v) if isinstance(v, Operand) else v, self.arguments))

    def changed(self, change: Callable[[Operand], Operand], name: str | None = None) -> Case:
        return replace(self, name=name or self.name, arguments=self.filled(change))

    def on(self, device: str | None) -> Case:
        return self.changed(lambda each: replace(each, device=device))
