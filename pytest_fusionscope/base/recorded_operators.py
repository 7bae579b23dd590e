"""An operator of a recorded step, and its tensors. docs/stored-files.md describes their file."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

Index = Annotated[int, Meta(ge=0)]
# A float that is not finite is one of these words.
NOT_FINITE = ("inf", "-inf", "nan")
Plain = bool | int | float | str
Argument = Plain | list[Plain]
# An operator's place in the file, and the place of one of its outputs.
Result = tuple[Index, Index]


class View(Struct, omit_defaults=True, gc=False):
    """Strides and the offset count elements. A sparse, nested or symbolic tensor has no shape."""

    dtype: str
    shape: tuple[Index, ...] | None = None
    strides: tuple[int, ...] = ()
    offset: int = 0
    # Equal for views of one allocation.
    storage: Index = 0
    # It covers less than that allocation.
    partial: bool = False
    # For an input: the results that it holds, the newest first. Without any, `source` says what it is.
    writers: tuple[Result, ...] = ()
    # "unseen" may have been filled by something that is no operator, such as a Triton kernel.
    source: Literal["input", "parameter", "buffer", "unseen", "overwritten"] | None = None
    # The rest came with schema 2. For an input: the argument that it was, and its place in a list.
    argument: str = ""
    item: Index | None = None
    # What a one-element tensor holds, if that is a constant of the code.
    value: Plain | None = None
    # For real integers that no operator wrote: a coarse range to draw indices from, with both its ends.
    bounds: tuple[int, int] | None = None
    needs_gradient: bool = False
    # For an input: its gradient passes through a hook or an autograd.Function on the way to its writer.
    hooked: bool = False
    # For an output: its memory was handed to code outside torch, which may read it and write it.
    exposed: bool = False

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def distinct_elements(self) -> int:
        """Without the repeats of a broadcast."""
        return math.prod(size for size, stride in zip(self.shape or (), self.strides, strict=False) if stride)

    @property
    def order(self) -> object:
        """Equal for views that walk the same elements in the same order, a broadcast's repeats aside."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape or (), self.strides, strict=False):
            if size == 1 or stride == 0:
                continue
            if axes and axes[-1][1] == size * stride:
                size *= axes.pop()[0]
            axes.append((size, stride))
        return self.offset, tuple(axes)

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape or ()), reversed(self.strides), strict=False):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


class Operator(Struct, omit_defaults=True, gc=False):
    name: str
    # An index into `places`. A backward operator has the place of its forward call.
    place: Index
    inputs: tuple[View, ...]
    outputs: tuple[View | None, ...]
    # Those that are numbers, axes or words, by the name that the operator's schema gives them.
    arguments: dict[str, Argument] = {}
    backward: bool = False
    random: bool = False
    # From schema 2 on. The length of each list of tensors, whose slots with no input held None.
    lengths: dict[str, Index] = {}
    # Dtypes, layouts and memory formats, by torch's names for them.
    constants: dict[str, str] = {}
    # The arguments that could not be kept.
    lost: tuple[str, ...] = ()
    # In training: what kept autograd from following it, though an input needs a gradient.
    untracked: Literal["function", "no_grad"] | None = None
    # Its backward pass is differentiated too, as for a gradient penalty.
    twice: bool = False

    @property
    def known_arguments(self) -> dict[str, Argument]:
        """`arguments`, with the values of its constant tensors. One in a list goes by `tensors[1]`."""
        values = {
            view.argument if view.item is None else f"{view.argument}[{view.item}]": view.value
            for view in self.inputs
            if view.value is not None
        }
        return self.arguments | values

    @property
    def learns(self) -> bool:
        """It uses the values of a tensor that needs a gradient."""
        return any(view.needs_gradient and view.source != "overwritten" for view in self.inputs)

    @property
    def short_name(self) -> str:
        """`aten.add_.Tensor` gives `add`."""
        return self.name.split(".")[min(1, self.name.count("."))].strip("_")
