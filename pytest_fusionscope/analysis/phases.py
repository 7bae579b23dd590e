"""Which part of a step each kernel belongs to: the forward pass, the backward pass or the optimiser."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.blocks import Block
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Labels
from pytest_fusionscope.catalogue.operators import is_backward, stem

FORWARD, BACKWARD, OPTIMISER = _PASSES = ("forward", "backward", "optimiser")
_UPDATES = re.compile(r"^apply(adam|momentum|gradient|rms|lamb|ada)|adam|^foreach|^lpnorm|addcdiv|^lerp|^sgd")
_BLOCKS_NAMED = 6


def passes(capture: Capture) -> Labels | None:
    """For each kernel of the critical stream. None unless the capture shows a backward pass.

    A kernel goes with the nearest one that is sure: a gradient, or an operator whose gradient runs too.
    """
    rows, op = capture.critical.rows, capture.op
    forwards = {stem(re.split("Grad|Backprop|Backward", name)[0]) for name in op.values if is_backward(name)}
    backward = op.where(map(is_backward, op.values))[rows]
    forward = op.where(stem(name) in forwards and not is_backward(name) for name in op.values)[rows]
    if not (backward.any() and forward.any()):
        return None
    updates = op.where(bool(_UPDATES.search(stem(name))) for name in op.values)[rows]
    codes = np.zeros(len(rows), np.int8)
    starts = np.flatnonzero(np.diff(capture.step_numbers[rows], prepend=-1))
    for low, high in zip(starts.tolist(), [*starts[1:].tolist(), len(rows)], strict=True):
        sure = np.flatnonzero(backward[low:high] | forward[low:high])
        if len(sure):
            nearest = np.searchsorted((sure[:-1] + sure[1:]) / 2, np.arange(high - low))
            codes[low:high] = backward[low:high][sure[nearest]]
            last = low + int(sure[-1])
            if backward[last] and updates[last:high].any():
                codes[last + int(updates[last:high].argmax()) : high] = _PASSES.index(OPTIMISER)
    return Labels(codes, _PASSES)


def block_labels(capture: Capture, blocks: Sequence[Block], by_pass: Labels | None) -> list[str]:
    """What a person would call each block, such as "forward layer"."""
    labels = []
    for block in blocks:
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
