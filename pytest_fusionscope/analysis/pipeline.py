"""From a Capture to its Analysis."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.first_round import Names, first_round
from pytest_fusionscope.analysis.merges import later_rounds
from pytest_fusionscope.analysis.operators import recognised_operators
from pytest_fusionscope.analysis.phases import block_labels, by_block, passes
from pytest_fusionscope.analysis.plan import plan_of
from pytest_fusionscope.analysis.recordings import part_of
from pytest_fusionscope.analysis.refusals import refusals_from
from pytest_fusionscope.analysis.results import AlreadyFused, Analysis, BlockPlan
from pytest_fusionscope.analysis.step_account import StepAccount, account, top_kernels
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import OpFamily, RefusalCode
from pytest_fusionscope.benefit.theory import capture_theory
from pytest_fusionscope.capture.blocks import Block, find_blocks
from pytest_fusionscope.capture.chips import reported_chip
from pytest_fusionscope.capture.cut_steps import with_whole_steps
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import ORDER_LOST
from pytest_fusionscope.catalogue.operators import is_already_fused, stem
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.dataflow.link_source import Overruled
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.objections import Objection
from pytest_fusionscope.scope.opening import best_opening
from pytest_fusionscope.scope.rules import draw
from pytest_fusionscope.scope.run import Run


@contextmanager
def collector_paused() -> Iterator[None]:
    """A long remainder makes millions of acyclic objects, which the collector would keep walking."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@collector_paused()
def analyze(capture: Capture, configuration: Configuration, progress: Progress = silent) -> Analysis:
    settings, catalogue, peaks = configuration.settings, configuration.catalogue, configuration.peaks
    run = Run.of(capture, catalogue, configuration.chip)
    chip = reported_chip(run.chips)
    drawn = capture.qualified or settings.structure_only
    if not drawn and any(finding.code == ORDER_LOST for finding in capture.findings):
        return Analysis(capture, configuration, (), capture.findings, chip=chip)
    capture.require_order()
    capture = with_whole_steps(capture)
    findings = [*capture.findings, *_stream_findings(capture, settings)]
    blocks = find_blocks(capture)
    origins = _origins(capture, blocks, findings, progress) if settings.stacks else {}
    parts = [part_of(capture, block) for block in blocks]
    evidenced = configuration.recordings.for_capture(capture, parts)
    findings += evidenced.findings
    linker, names = Linker(evidenced.clues), Names()
    step, labels = _step_and_labels(capture, blocks) if blocks else (None, [])
    own_us = step.count * step.own_period_us if step else 0.0
    plans = []
    for block, part, label in zip(blocks, parts, labels, strict=True):
        graph, overruled = linker.block(
            part.kernels,
            block.waits.tolist(),
            [origins.get(row) for row in block.rows[0].tolist()],
            partial(best_opening, run=run) if part.cyclic else None,
        )
        patterns = Patterns(graph, run, _awaited(capture, block, graph))
        view = BlockView(capture, block, patterns, configuration, own_us)
        plans.append(replace(_plan(view, names, overruled), label=label))
    findings += linker.findings()
    unanchored_pct = capture_theory(capture, peaks).unanchored_pct if peaks and drawn else None
    analysis = Analysis(capture, configuration, _with_coverage(plans), tuple(findings), unanchored_pct, chip)
    analysis = replace(analysis, aligned_pct=evidenced.aligned_pct)
    if step:
        plan = plan_of(capture, analysis.blocks, step, settings, evidenced.clues.explainer)
        analysis = replace(
            analysis, step=step, top_kernels=tuple(top_kernels(capture, step.count)), plan=plan
        )
    return analysis if drawn else replace(analysis, blocks=())


def _step_and_labels(capture: Capture, blocks: Sequence[Block]) -> tuple[StepAccount, list[str]]:
    by_pass = passes(capture)
    labels = block_labels(capture, blocks, by_pass)
    return account(capture, by_pass or by_block(capture, blocks, labels)), labels


def _awaited(capture: Capture, block: Block, graph: Graph) -> dict[int, str]:
    """For each position that waits for a collective, that collective's type."""
    waiting = [position for position, waits in enumerate(graph.waits) if waits]
    collectives = capture.awaited[block.rows[:, graph.ring.in_block(waiting)]].max(axis=0).tolist()
    return {position: capture.op[at] for position, at in zip(waiting, collectives, strict=True) if at >= 0}


def _plan(view: BlockView, names: Names, overruled: Sequence[Overruled]) -> BlockPlan:
    candidates, objections = draw(view.patterns)
    objections += [Objection(RefusalCode.CODE_OVERRULES, (one, other), why) for one, other, why in overruled]
    first = first_round(view, candidates, names)
    merges, refused_merges = later_rounds(view, first, names) if view.priced else ([], [])
    units = (*first.units, *merges)
    # An early objection is moot where its kernels ended up in one unit after all.
    home = {member: site for unit in units for site in unit.sites for member in site}
    standing = [o for o in objections if len({home.get(m, (m,)) for m in o.members}) > 1]
    stated = {objection.members for objection in standing}
    refused_merges = [merge for merge in refused_merges if not stated.issuperset(merge.sites)]
    fused = Counter(kernel.op for kernel in view.graph.kernels if is_already_fused(kernel.op, kernel.family))
    carried = tuple(AlreadyFused(op, count) for op, count in fused.items())
    refusals = (*first.refusals, *refused_merges, *refusals_from(view, standing))
    return BlockPlan(view, units, refusals, carried, tuple(recognised_operators(view, units)))


def _with_coverage(plans: list[BlockPlan]) -> tuple[BlockPlan, ...]:
    """Rule 6: a fused kernel does not run at every site if the capture also holds what it replaces."""
    unfused = {stem(each.ready_made.kernel) for plan in plans for each in plan.operators if each.fits}
    return tuple(
        replace(
            plan, carried=tuple(replace(c, at_every_site=stem(c.op) not in unfused) for c in plan.carried)
        )
        for plan in plans
    )


def _origins(
    capture: Capture, blocks: list[Block], findings: list[Finding], progress: Progress
) -> dict[int, Origin]:
    try:
        rows = (row for block in blocks for row in block.rows[0].tolist())
        return capture.backend.origins(capture, rows, progress)
    except FusionscopeError as error:
        findings.append(warning("stacks-unreadable", f"{error}, so units name no function"))
        return {}


def _stream_findings(capture: Capture, settings: Settings) -> Iterator[Finding]:
    critical = capture.critical
    waiting = capture.in_families(OpFamily.FUSED_COMMUNICATION)
    if (waiting_us := capture.duration_us[waiting].sum()) > capture.compute_us / 2:
        yield warning(
            "peer-wait",
            f"{100 * waiting_us / capture.compute_us:.0f}% of the compute time is in kernels "
            "that also wait for peers, which shrinks a unit's share of its block, so that fusion_scope.md "
            "may leave out what the plan lists; follow the plan, or profile a balanced step",
        )
    if (
        critical.runner_up is not None
        and 100 * critical.runner_up_ns >= settings.runner_up_pct * critical.busy_ns
    ):
        yield warning(
            "critical-stream-close",
            f"only stream {'+'.join(critical.streams)} is priced, but stream {critical.runner_up} covers "
            f"{100 * critical.runner_up_ns / (critical.busy_ns or 1):.0f}% as much time; "
            "review which one the step waits for",
        )
