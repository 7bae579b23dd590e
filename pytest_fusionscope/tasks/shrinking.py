"""A smaller case, for a check that would not fit the machine."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_fusionscope.tasks.cases import Case, Input
from pytest_fusionscope.tasks.contents import Counts, Integers, Normal, Positive

# So many multiplications take about as long as checking one element, on a CPU with no bfloat16 of its own.
_PRODUCTS_AN_ELEMENT = 4
_SHORTEST, _NARROWEST = 8, 64


class _Tally(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.elements = self.products = 0
        self.cuts_past_an_end = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        name = str(func).split(".")[1]
        if name == "slice" and len(args) > 3:
            ends = [each for each in args[2:4] if each not in (None, sys.maxsize)]
            self.cuts_past_an_end |= not made or any(end > args[0].shape[args[1]] for end in ends)
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.products += made * args[-1].shape[-2]
        self.elements += 0 if func.is_view else made
        return result


class Work:
    """What a reference reads and makes on one case."""

    def __init__(self, reference: Callable[..., Any], case: Case) -> None:
        self.case, tally = case, _Tally()
        inputs = [each.empty("meta") for each in case.inputs.values()]
        try:
            with tally, torch.no_grad():
                reference(*inputs)
            self.runs = not tally.cuts_past_an_end
        except Exception:  # the shapes do not fit each other, or one depends on values
            self.runs = False
        self.elements = sum(each.numel() for each in inputs) + tally.elements
        self.effort = self.elements + tally.products // _PRODUCTS_AN_ELEMENT


def shrunk(reference: Callable[..., Any], case: Case, *, most_effort: float, most_elements: float) -> Work:
    """With fewer rows until it is quick, and then, if it must be, with narrower ones until it fits.

    A kernel is often written for one width, so that is the last thing to change.
    """
    work = Work(reference, case)
    while work.effort > most_effort or work.elements > most_elements:
        widths = _widths(work.case)
        lengths = sorted({size for each in work.case.inputs.values() for size in each.shape}, reverse=True)
        rows = [size for size in lengths if size not in widths and size >= 2 * _SHORTEST]
        narrowed = [size for size in lengths if size in widths and size >= 2 * _NARROWEST]
        sizes = rows + narrowed if work.elements > most_elements else rows
        tries = (
            Work(reference, _resized(work.case, new))
            for size in sizes
            for new in _halvings(size, rows, widths)
        )
        smaller = next((each for each in tries if each.runs), None)
        if smaller is None:
            break
        work = smaller
    return work


def _widths(case: Case) -> set[int]:
    """The last axis of data, and every axis of a weight matrix."""
    widths: set[int] = set()
    for each in case.inputs.values():
        if isinstance(each.contents, Normal):
            widths.update(each.shape)
        elif each.dtype.is_floating_point and isinstance(each.contents, Positive | None):
            widths.update(each.shape[-1:])
    return widths


def _halvings(size: int, rows: list[int], widths: set[int]) -> Iterator[dict[int, int]]:
    """Alone, and then with its multiples, as when the batch and the length are one axis somewhere."""
    unit = _NARROWEST if size in widths else 2
    half = size // 2 // unit * unit
    yield {size: half}
    others = widths if size in widths else rows
    yield {each: each // size * half for each in others if each % size == 0}


def _resized(case: Case, lengths: Mapping[int, int]) -> Case:
    return Case(case.calls, **{name: _with_lengths(each, lengths) for name, each in case.inputs.items()})


def _with_lengths(tensor: Input, lengths: Mapping[int, int]) -> Input:
    shape, contents = tuple(lengths.get(size, size) for size in tensor.shape), tensor.contents
    for old, new in lengths.items():
        if (
            isinstance(contents, Integers)
            and contents.low < new < contents.stop <= old
            and tensor.dtype.itemsize > 1
        ):
            contents = replace(contents, stop=new)
    if isinstance(contents, Counts):
        contents = replace(contents, total=lengths.get(contents.total, contents.total))
    return replace(tensor, shape=shape, contents=contents, strides=_strides(tensor, shape))


def _strides(tensor: Input, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes keep their order in memory, and the gaps between them their proportion."""
    if tensor.strides is None:
        return None
    strides, old_reach, new_reach = list(tensor.strides), 1, 1
    for stride, axis in sorted((stride, axis) for axis, stride in enumerate(strides) if shape[axis] > 1):
        strides[axis] = max(new_reach, math.ceil(stride * new_reach / old_reach))
        old_reach, new_reach = max(stride, 1) * tensor.shape[axis], strides[axis] * shape[axis]
    return tuple(strides)
