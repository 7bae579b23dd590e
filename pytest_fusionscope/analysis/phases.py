"""Which part of a step each kernel belongs to: the forward pass, the backward pass or the optimiser."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.blocks import Block
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Labels, Mask
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, is_backward, stem

FORWARD, BACKWARD, OPTIMISER = _PASSES = ("forward", "backward", "optimiser")
_UPDATES = re.compile(
    r"^apply(adam|momentum|gradient|rms|lamb|ada)|adam|^foreach|^lpnorm|addcdiv|^lerp|^sgd|^axpy"
)
_BLOCKS_NAMED = 6
# With this many forward kernels for each of their gradients, the forward pass runs twice.
_RECOMPUTED = 1.7


def passes(capture: Capture) -> Labels | None:
    """For each kernel of the critical stream. None unless the capture shows a backward pass.

    A trace says which kernels autograd launched. Otherwise a kernel goes with the nearest one that is sure:
    a gradient, or an operator whose gradient runs too.
    """
    rows, op = capture.critical.rows, capture.op
    forwards = {stem(re.split("Grad|Backprop|Backward", name)[0]) for name in op.values if is_backward(name)}
    backward = op.where(map(is_backward, op.values))[rows]
    forward = op.where(stem(name) in forwards and not is_backward(name) for name in op.values)[rows]
    by_autograd = capture.table.number("backward")[rows] == 1
    if is_stated := bool(by_autograd.any()):
        backward, forward = by_autograd, forward & ~by_autograd
    elif not (capture.trains and backward.any() and forward.any()):
        return None
    updates = op.where(bool(_UPDATES.search(stem(name))) for name in op.values)[rows]
    heavy = capture.in_families(*CUBE_FAMILIES)[rows] | backward
    codes = np.zeros(len(rows), np.int8)
    starts = np.flatnonzero(np.diff(capture.steps.numbers[rows], prepend=-1))
    for low, high in zip(starts.tolist(), [*starts[1:].tolist(), len(rows)], strict=True):
        sure = low + np.flatnonzero(backward[low:high] | forward[low:high])
        if not len(sure):
            continue
        in_backward = backward[sure] if is_stated else _with_recomputation(backward[sure])
        nearest = np.searchsorted((sure[:-1] + sure[1:]) / 2, np.arange(low, high))
        codes[low:high] = backward[low:high] if is_stated else in_backward[nearest]
        # Without step ids, one "step" holds several iterations, each with its optimiser.
        for end in np.flatnonzero(in_backward & ~np.append(in_backward[1:], False)).tolist():
            last, following = int(sure[end]), int(sure[end + 1]) if end + 1 < len(sure) else high
            if len(found := last + 1 + np.flatnonzero(updates[last + 1 : following])):
                first = int(found[0])
                if is_stated:
                    first = last + 1
                elif (
                    stem(op[rows[first]]) == "axpy"
                ):  # plain SGD: its momentum comes before, in common kernels
                    first = last + int(np.flatnonzero(heavy[last:first])[-1:].sum()) + 1
                stop = high if following == high else int(found[-1]) + 1
                codes[last:first], codes[first:stop], codes[stop:following] = 1, 2, 0
    return Labels(codes, _PASSES)


def _with_recomputation(backward: Mask) -> Mask:
    """Checkpointing runs each layer's forward pass again just before its backward pass, as part of that."""
    edges = np.flatnonzero(np.diff(backward, prepend=True, append=True))
    runs = edges.reshape(-1, 2)
    lengths = runs[:, 1] - runs[:, 0]
    short = lengths < lengths.max(initial=0) / 2
    if lengths.sum() < _RECOMPUTED * backward.sum() or not short.any():
        return backward
    layer, marked = int(np.median(lengths[short])), backward.copy()
    for (start, end), is_short in zip(runs.tolist(), short.tolist(), strict=True):
        marked[start if is_short else end - layer : end] = end < len(backward)
    return marked


def block_labels(capture: Capture, blocks: Sequence[Block], by_pass: Labels | None) -> list[str]:
    """What a person would call each block, such as "forward layer"."""
    labels = []
    for block in blocks:
        if block.pieces:
            labels.append("chains that run apart")
            continue
        first = block.rows[0]
        what = "loop" if len(block.rows) >= MIN_REPEATS and len(first) > 1 else "stretch"
        families = {capture.family_at(row) for row in first[:256].tolist()}
        if what == "loop" and families & {OpFamily.MATMUL, OpFamily.CONV, OpFamily.ATTENTION}:
            what = "layer"
        elif what == "loop" and not block.continues.any():
            what = "stretch"
        if by_pass:
            own = by_pass.codes[np.searchsorted(capture.critical.rows, first)]
            counts = np.bincount(own, minlength=len(_PASSES))
            what = f"{_PASSES[counts.argmax()]} {what}" if counts.max() >= 0.8 * len(own) else "training step"
        ends = dict.fromkeys(capture.op[row] for row in (first[0], first[-1]))
        labels.append(what if what.endswith("layer") else f"{what}, {' to '.join(ends)}")
    return labels


def by_block(capture: Capture, blocks: Sequence[Block], labels: Sequence[str]) -> Labels:
    """The phases of a capture that shows no passes: its largest blocks, and the rest."""
    largest = sorted(range(len(blocks)), key=lambda at: -capture.duration_us[blocks[at].rows].sum())
    named = sorted(largest[:_BLOCKS_NAMED])
    codes = np.full(capture.rows, len(named), np.int8)
    for code, at in enumerate(named):
        codes[blocks[at].rows] = code
    names = [f"{labels[at]} ({blocks[at].name})" for at in named]
    return Labels(codes[capture.critical.rows], [*names, "the rest"])
