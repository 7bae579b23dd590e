"""The slices, transposes and reshapes that give one view of an allocation from another.

The code goes by positions and not by addresses, so it is right whatever strides the tensor has when it runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import structs

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.tasks.code import listed, number, size

# A slice that stops so near the end drops the last few, whatever the length.
_NEAR_THE_END = 2


class _Axis(NamedTuple):
    size: int
    stride: int


_Axes = list[_Axis]


def steps_between(base: View, wanted: View, *, to_write: bool = False) -> str | None:
    """Such as `[..., :32].transpose(1, 2)`. None if `base` does not hold it, or not in a way that we find."""
    own, target = _axes(base), _axes(without_repeats(wanted))
    moving = _moving(target)
    found = []
    for prefix, frame in _frames(own, moving, to_write=to_write):
        for axes in (moving, _merged(moving), _cut(_merged(moving), {each.stride for each in frame})):
            if taken := _taken(frame, axes, wanted.offset - base.offset):
                steps, shape = taken
                found.append(prefix + steps + reshaping(shape, _shape(target), to_write=to_write))
    if not found:
        return None
    best = min(found, key=lambda steps: (steps.count("(") + steps.count("["), steps.count("«")))
    if _shape(target) == list(wanted.shape or ()):
        return best
    sizes = zip(wanted.shape or (), _shape(target), strict=True)
    return f"{best}.expand({listed('-1' if full == held else size(full) for full, held in sizes)})"


def without_repeats(view: View) -> View:
    """An axis along which it is broadcast gets the length 1."""
    shape = tuple(each.size if each.stride else min(each.size, 1) for each in _axes(view))
    return structs.replace(view, shape=shape)


def reshaping(old: Sequence[int], new: Sequence[int], *, to_write: bool = False) -> str:
    """With `to_write`, only steps that never copy."""
    old, new = list(old), list(new)
    if old == new:
        return ""
    start = end = 0
    while start < min(len(old), len(new)) and old[start] == new[start]:
        start += 1
    while start + end < min(len(old), len(new)) and old[-1 - end] == new[-1 - end]:
        end += 1
    before, after = old[start : len(old) - end], new[start : len(new) - end]
    if (before, after) in (([], [1]), ([1], [])):
        return f".{'unsqueeze' if after else 'squeeze'}({start if end else -1})"
    if not before and not start:
        return f"[{listed(['None'] * len(after))}]"
    if len(before) > 1 and len(after) == 1 and not to_write:
        return f".flatten({start}, {start + len(before) - 1})" if end else f".flatten({start or ''})"
    if len(before) == 1 and len(after) > 1:
        return f".unflatten({start if end else -1}, ({_sizes(after, are_rows=bool(end))}))"
    return f".{'view' if to_write else 'reshape'}({_sizes(new) or '()'})"


def _sizes(shape: Sequence[int], *, are_rows: bool = False) -> str:
    """One is left to follow from the rest: of rows the longest, and otherwise the first."""
    free = next(
        (at for at, each in enumerate(shape) if each > 1 and (each == max(shape) or not are_rows)), None
    )
    return listed("-1" if at == free else size(each) for at, each in enumerate(shape))


def _axes(view: View) -> _Axes:
    return list(map(_Axis, view.shape or (), view.strides))


def _shape(axes: _Axes) -> list[int]:
    return [each.size for each in axes]


def _moving(axes: _Axes) -> _Axes:
    return [each for each in axes if each.size > 1]


def _merged(axes: _Axes) -> _Axes:
    runs: _Axes = []
    for length, stride in axes:
        joins = bool(runs) and runs[-1].stride == length * stride
        runs.append(_Axis(length * runs.pop().size if joins else length, stride))
    return runs


def _cut(axes: _Axes, strides: set[int]) -> _Axes:
    """Each axis as several, at those of the strides that divide it."""
    parts = []
    for length, stride in axes:
        edges = [length * stride]
        for cut in sorted(strides, reverse=True):
            if stride < cut < edges[-1] and cut % stride == 0 and edges[-1] % cut == 0:
                edges.append(cut)
        parts += [_Axis(outer // inner, inner) for outer, inner in pairwise([*edges, stride])]
    return parts


def _frames(own: _Axes, wanted: _Axes, *, to_write: bool) -> Iterator[tuple[str, _Axes]]:
    """Shapes of the whole base, in which the wanted axes may be slices."""
    yield "", own
    strides = {each.stride for each in wanted}
    for arranged in (_moving(own), sorted(_moving(own), key=lambda each: -each.stride)):
        steps, shape = _arranging(own, arranged)
        for axes in (_cut(arranged, strides), _cut(_merged(arranged), strides)):
            yield steps + reshaping(shape, _shape(axes), to_write=to_write), axes


def _arranging(axes: _Axes, moving: _Axes) -> tuple[str, list[int]]:
    """Put the axes that are longer than 1 in this order. The others stay where they are."""
    following = iter(moving)
    order = [axes.index(next(following)) if each.size > 1 else at for at, each in enumerate(axes)]
    moved = [at for at, source in enumerate(order) if at != source]
    shape = [axes[source].size for source in order]
    if len(moved) == 2:
        return ".t()" if len(axes) == 2 else f".transpose({moved[0]}, {moved[1]})", shape
    return f".permute({listed(map(str, order))})" if moved else "", shape


def _taken(frame: _Axes, wanted: _Axes, offset: int) -> tuple[str, list[int]] | None:
    """Index the frame, and put what is left in the wanted order."""
    by_stride = sorted(
        (at for at, each in enumerate(frame) if each.size > 1), key=lambda at: -frame[at].stride
    )
    if offset < 0 or len({frame[at].stride for at in by_stride} - {0}) < len(by_stride):
        return None
    starts = {}
    for at in by_stride:
        starts[at], offset = divmod(offset, frame[at].stride)
    slices: dict[int, _Axis] = {}
    for axis in wanted:
        host = next((at for at in by_stride if frame[at].stride <= axis.stride), None)
        if host is None or host in slices or axis.stride % frame[host].stride:
            return None
        slices[host] = axis
    indices, left = [], []
    for at, axis in enumerate(frame):
        start, part = starts.get(at, 0), slices.get(at)
        step = part.stride // axis.stride if part else 1
        if offset or start + (part.size - 1 if part else 0) * step >= axis.size:
            return None
        if part or axis.size == 1:
            indices.append(_slice(axis.size, start, part.size if part else 1, step))
            left.append(part or axis)
        else:
            indices.append("-1" if start == axis.size - 1 > 1 else str(start))
    if offset:
        return None
    steps, shape = _arranging(left, wanted)
    return _subscript(indices) + steps, shape


def _slice(length: int, start: int, count: int, step: int) -> str:
    def position(at: int) -> str:
        if 2 * at == length > 2 * _NEAR_THE_END:
            return f"{size(length)} // 2"
        return str(at - length) if length - at <= _NEAR_THE_END < at else number(at)

    stop = start + count * step
    ends = [position(start) if start else "", position(stop) if stop < length else ""]
    ends += [str(step)] if step > 1 else []
    return " : ".join(ends).strip() if any(" " in each for each in ends) else ":".join(ends)


def _subscript(indices: list[str]) -> str:
    cut = [at for at, each in enumerate(indices) if each != ":"]
    if not cut:
        return ""
    if cut[-1] == len(indices) - 1 and cut[0] > 0:
        return f"[..., {listed(indices[cut[0] :])}]"
    return f"[{listed(indices[: cut[-1] + 1])}]"
