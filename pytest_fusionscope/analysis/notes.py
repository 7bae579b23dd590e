"""What whoever builds a unit should know: its hazards, and where removing kernels beats fusing them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Advice
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue import patterns
from pytest_fusionscope.scope.matching import Candidate


def hazards(view: BlockView, candidate: Candidate) -> Iterator[str]:
    kernels = _kernels(view, candidate)
    yield from candidate.pattern.hazards if candidate.pattern else ()
    for kernel in kernels:
        if (
            "add" in kernel.words
            and len({tensor.dtype for tensor in kernel.inputs or () if tensor.shape}) > 1
        ):
            yield patterns.MIXED_ADD
    if any("cast" in kernel.words for kernel in kernels):
        yield patterns.ROUNDING_CAST
    if any(kernel.family == OpFamily.REDUCTION for kernel in kernels[:-1]):
        yield patterns.WHOLE_ROW
    if view.capture.trains and any(
        kernel.family in (OpFamily.ACTIVATION, OpFamily.SOFTMAX) for kernel in kernels[1:]
    ):
        yield patterns.SAVED_FOR_BACKWARD
    if not candidate.ready_made:
        yield patterns.ON_CHIP


def advice(view: BlockView, sites: Sequence[Candidate]) -> Iterator[Advice]:
    pattern = sites[0].pattern
    # While training, BatchNorm's statistics change at every step, so there is nothing to fold.
    if pattern and pattern.advice and not (pattern.action == "fold" and view.capture.trains):
        yield Advice(pattern.action, pattern.advice, None)
    text = view.matcher.spell(kernel.words for kernel in _kernels(view, sites[0]))
    for pattern, expression in view.matcher.expressions("advice"):
        stretches = [
            _kernels(view, site)[match.start() : match.end()]
            for match in expression.finditer(text)
            for site in sites
        ]
        stretches = [stretch for stretch in stretches if _applies(view, pattern.action, stretch)]
        if stretches:
            removed = [
                k
                for stretch in stretches
                for k in stretch
                if pattern.action != "delete" or k.family == OpFamily.LAYOUT
            ]
            removes_us = sum(kernel.duration_us for kernel in removed) / len(sites) if view.priced else None
            yield Advice(pattern.action, pattern.advice or pattern.name, removes_us)


def _kernels(view: BlockView, candidate: Candidate) -> list[Kernel]:
    return [view.unrolled.kernels[member] for member in candidate.members]


def _applies(view: BlockView, action: str, stretch: Sequence[Kernel]) -> bool:
    if action == "hoist":  # only what several layers of one step rebuild
        return view.graph.cyclic
    if action == "delete":  # only a round trip
        before, after = stretch[0].inputs, stretch[-1].outputs
        return bool(before and after and before[0].shape == after[0].shape)
    return True
