"""A smaller case, for a check that would not fit the machine."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_fusionscope.tasks.cases import Case, Input
from pytest_fusionscope.tasks.contents import Counts, Integers, Normal, Positive

# So many multiplications take about as long as checking one element, on a CPU with no bfloat16 of its own.
_PRODUCTS_AN_ELEMENT = 8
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
        cases = _halved(work.case, widths=False)
        if work.elements > most_elements:
            cases = chain(cases, _halved(work.case, widths=True))
        tries = (Work(reference, each) for each in cases)
        smaller = next((each for each in tries if each.runs), None)
        if smaller is None:
            break
        work = smaller
    return work


def _axes(tensor: Input, *, widths: bool) -> range:
    """All of them, or only its rows: not the last axis of data, nor any of a weight matrix."""
    rank = len(tensor.shape)
    if widths:
        return range(rank)
    if isinstance(tensor.contents, Normal):
        return range(0)
    is_data = tensor.dtype.is_floating_point and isinstance(tensor.contents, Positive | None)
    return range(rank - 1 if is_data else rank)


def _halved(case: Case, *, widths: bool) -> Iterator[Case]:
    """Each length alone, and then with its multiples, as when the batch and the length are one axis."""
    lengths = {each.shape[axis] for each in case.inputs.values() for axis in _axes(each, widths=widths)}
    unit, least = (_NARROWEST, _NARROWEST) if widths else (2, _SHORTEST)
    for size in sorted((each for each in lengths if each >= 2 * least), reverse=True):
        half = size // 2 // unit * unit
        for new in ({size: half}, {each: each // size * half for each in lengths if each % size == 0}):
            inputs = {
                name: _with_lengths(each, new, _axes(each, widths=widths))
                for name, each in case.inputs.items()
            }
            yield Case(case.calls, **inputs)


def _with_lengths(tensor: Input, lengths: Mapping[int, int], axes: range) -> Input:
    shape = tuple(lengths.get(size, size) if axis in axes else size for axis, size in enumerate(tensor.shape))
    contents = tensor.contents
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
