"""What whoever builds a unit should know: its hazards, and where removing kernels beats fusing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Advice
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.gradients import gradient_doubt
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.operands import recorded_at, recorded_operators

_MIXED_ADD = "an Add takes mixed dtypes: promote both operands as the unfused Add does"
_ROUNDING_CAST = "a Cast may be where rounding is meant to happen: keep it, or accept a tolerance"
_ON_CHIP = "on-chip capacity is unchecked"
_WHOLE_ROW = "a reduction needs its whole row before the next member can start"
_SAVED_FOR_BACKWARD = "the backward pass may need an intermediate, whose store then stays"
_BOTH_PASSES = "it has kernels of both passes, so the forward call must do that part of the backward pass"
_TWICE = "the step takes a second derivative, so your kernel's backward must have a gradient too"


def hazards(view: BlockView, candidate: Candidate) -> Iterator[str]:
    kernels = _kernels(view, candidate)
    yield from candidate.pattern.hazards if candidate.pattern else ()
    for kernel in kernels:
        if kernel.is_custom:
            yield (
                f"{kernel.op} is taken for your own Vec kernel, whose source you would have to change; "
                "if it is not, give its family with the fusionscope_operator_families hook"
            )
        if (
            "add" in kernel.words
            and len({tensor.dtype for tensor in kernel.inputs or () if tensor.shape}) > 1
        ):
            yield _MIXED_ADD
    if any("cast" in kernel.words for kernel in kernels):
        yield _ROUNDING_CAST
    if any(kernel.family == OpFamily.REDUCTION for kernel in kernels[:-1]):
        yield _WHOLE_ROW
    facts = [view.unrolled.facts.get(member) for member in candidate.members[:-1]]
    if all(facts):
        for kernel in (kernel for kernel, each in zip(kernels, facts, strict=False) if each and each.saved):
            yield f"the backward pass reads the result of {kernel.op}, so the price keeps its store"
    elif view.capture.trains and any(
        kernel.family in (OpFamily.ACTIVATION, OpFamily.SOFTMAX) for kernel in kernels[1:]
    ):
        yield _SAVED_FOR_BACKWARD
    yield from _gradient_hazards(view.unrolled, candidate.members)
    if not candidate.ready_made:
        yield _ON_CHIP


def _gradient_hazards(graph: Graph, members: Members) -> Iterator[str]:
    if not (recorded := recorded_at(graph, members[0])):
        return
    site = recorded_operators(graph, members)
    if doubt := gradient_doubt(recorded.operators, site):
        yield doubt
    if any(recorded.operators[index].twice for index in site):
        yield _TWICE
    if len({recorded.operators[index].backward for index in site}) > 1:
        yield _BOTH_PASSES


def advice(view: BlockView, sites: Sequence[Candidate]) -> Iterator[Advice]:
    pattern = sites[0].pattern
    # While training, BatchNorm's statistics change at every step, so there is nothing to fold.
    if pattern and pattern.advice and not (pattern.action == "fold" and view.capture.trains):
        yield Advice(action=pattern.action, text=pattern.advice, removes_us=None)
    stretches: dict[Motif, list[Members]] = defaultdict(list)
    for site in sites:
        for remedy, members in _stretches(view, site):
            if _applies(view, remedy, members):
                stretches[remedy].append(members)
    for remedy, found in stretches.items():
        kernels = (view.unrolled.kernels[member] for members in found for member in members)
        removed = (k for k in kernels if remedy.action != "delete" or k.family == OpFamily.LAYOUT)
        removes_us = sum(kernel.duration_us for kernel in removed) / len(sites) if view.priced else None
        yield Advice(action=remedy.action, text=remedy.advice or remedy.name, removes_us=removes_us)


def _stretches(view: BlockView, site: Candidate) -> Iterator[tuple[Motif, Members]]:
    for first in site.members:
        for motif, members in view.patterns.removals.get(first, ()):
            if set(members) <= set(site.members):
                yield motif, members


def _kernels(view: BlockView, candidate: Candidate) -> list[Kernel]:
    return [view.unrolled.kernels[member] for member in candidate.members]


def _applies(view: BlockView, remedy: Motif, members: Members) -> bool:
    if remedy.action == "hoist":  # only what several layers of one step rebuild
        return view.graph.cyclic
    if remedy.action == "delete" and members:  # only a round trip
        before, after = view.unrolled.kernels[members[0]].inputs, view.unrolled.kernels[members[-1]].outputs
        return bool(before and after and before[0].shape == after[0].shape)
    return bool(members)
