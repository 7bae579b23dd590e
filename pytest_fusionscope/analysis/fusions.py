"""A block's proposals to call an operator that exists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.loops import SUM_OF_NORMS
from pytest_fusionscope.analysis.operators import OperatorSites
from pytest_fusionscope.analysis.proposals import Edit, Proposal, fusion_at, outline_at
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.benefit import estimates
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.dataflow.graph import Members


def calls(view: BlockView, operators: Iterable[OperatorSites], *, exclusive: bool) -> Iterator[Proposal]:
    """Recognised operators that fit: those that hold their kernels, or else the alternatives."""
    for operator in operators:
        if operator.exclusive != exclusive or not operator.sites[0].fits:
            continue
        ready, evidence = operator.ready_made, operator.evidence
        edit = _calling(ready)
        for found in operator.sites:
            site = found.members
            call = fusion_at(
                view,
                edit,
                found.snippet,
                site,
                _saving(view, ready, site, found.still_run),
                partial(outline_at, view.graph, site, found.conditions, evidence),
                still_run=found.still_run,
                follows=ready.motif.is_backward,
            )
            yield _with_its_collective(view, call) if ready.motif.is_alternative and len(site) == 1 else call


def _calling(ready: ReadyMade) -> Edit:
    if ready.call == SUM_OF_NORMS.call:
        return SUM_OF_NORMS
    return Edit(ItemKind.CALL, ready.advice, ready.kernel, ready.call)


def backward_of(view: BlockView, ready: ReadyMade, site: Members) -> Proposal:
    outline = partial(outline_at, view.graph, site)
    return fusion_at(view, _calling(ready), Snippet(), site, view.estimate(site), outline, follows=True)


def _saving(view: BlockView, ready: ReadyMade, site: Members, still_run: Members) -> estimates.Estimate:
    estimator = estimates.packed if ready.motif.repeats else estimates.fused
    # Leaving a slow kernel out lowers the fused kernel's floor, but cannot add to the saving.
    parts = dict.fromkeys((tuple(member for member in site if member not in still_run) or site, site))
    return min((view.estimate(part, estimator) for part in parts), key=lambda estimate: estimate.likely)


def _with_its_collective(view: BlockView, call: Proposal) -> Proposal:
    """The collective is the one that this MatMul waits for, or that the next kernel waits for."""
    capture, matmuls = view.capture, call.positions[:, 0]
    gathers = "gather" in (call.edit.operator or "").lower()
    order = capture.critical.rows
    waiters = matmuls if gathers else order[np.minimum(np.searchsorted(order, matmuls) + 1, len(order) - 1)]
    pairs = np.sort(np.stack((matmuls, capture.awaited[waiters]), axis=1), axis=1)
    pairs = pairs[pairs[:, 0] >= 0]
    if not len(pairs):
        return call
    alone, matmul = call.outline(), int(gathers)
    inputs, outputs = (tuple((matmul, slot) for _, slot in side) for side in (alone.inputs, alone.outputs))
    return replace(
        call,
        ops=tuple(capture.op[row] for row in pairs[0].tolist()),
        positions=pairs,
        estimate=estimates.overlapped(*np.median(capture.duration_us[pairs], axis=0).tolist()),
        gone=(0, 1),
        calls_gone=(1,),
        outline=partial(alone._replace, inputs=inputs, outputs=outputs, links=((0, 1),)),
    )
