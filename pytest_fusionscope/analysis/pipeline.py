"""From a Capture to its Analysis."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from msgspec.structs import asdict, replace

from pytest_fusionscope.analysis.allocation import Pool
from pytest_fusionscope.analysis.block_reading import BlockReader
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.block_writing import analysed_blocks
from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.consistency import inconsistencies
from pytest_fusionscope.analysis.first_round import Names
from pytest_fusionscope.analysis.loops import loop_proposals
from pytest_fusionscope.analysis.phases import block_labels, by_block, passes
from pytest_fusionscope.analysis.plan import plan_of
from pytest_fusionscope.analysis.recordings import part_of
from pytest_fusionscope.analysis.results import Analysis, BlockPlan, qualification_of
from pytest_fusionscope.analysis.step_account import StepAccount, account, top_kernels
from pytest_fusionscope.analysis.tables import tables_of
from pytest_fusionscope.analysis.unknowns import unknown_operators
from pytest_fusionscope.analysis.waits import Wait, wait_signs
from pytest_fusionscope.base.collected import SLOWER_WHEN_PROFILED
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.benefit.models import RULES_VERSION
from pytest_fusionscope.benefit.theory import capture_theory
from pytest_fusionscope.capture.blocks import Block, find_blocks
from pytest_fusionscope.capture.chips import reported_chip
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import ORDER_LOST, Integers
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.scope.run import Run

_MAX_OPERATORS = 500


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


@dataclass(frozen=True, eq=False)
class Workings:
    """An analysis with what it was worked out from, so that a chain which it lacks can still be priced."""

    analysis: Analysis
    capture: Capture
    blocks: tuple[BlockPlan, ...] = ()
    # The proposals of each item of the plan.
    pools: tuple[Pool, ...] = ()
    # None unless one fits the capture.
    recording: Recording | None = None


@collector_paused()
def work_out(capture: Capture, configuration: Configuration, progress: Progress = silent) -> Workings:
    configuration = configuration.for_capture(capture)
    settings, catalogue, peaks = configuration.settings, configuration.catalogue, configuration.peaks
    run = Run.of(capture, catalogue, configuration.chip)
    chip = reported_chip(run.chips)
    drawn = capture.qualified or settings.structure_only
    analysis = Analysis(
        **asdict(qualification_of(capture, settings)),
        rules_version=RULES_VERSION,
        model=settings.model if capture.qualified and not settings.structure_only else None,
        chip=chip,
        drawn=drawn,
        from_theory=configuration.model.from_theory,
        peaks=peaks,
    )
    if not drawn and any(finding.code == ORDER_LOST for finding in capture.findings):
        return Workings(_with_operators(analysis, capture), capture)
    capture.require_order()
    capture = capture.mended()
    findings = [*capture.findings, *capture.steps.findings, *_stream_findings(capture, settings)]
    blocks = find_blocks(capture)
    parts = [part_of(capture, block) for block in blocks]
    evidenced = configuration.recordings.for_capture(capture, parts)
    findings += evidenced.findings
    # Before the graphs, so that the search's large arrays do not stand beside theirs.
    loops = list(loop_proposals(capture, evidenced.clues.explainer)) if blocks else []
    reader = BlockReader(capture, run, evidenced.clues, progress, stacks=settings.stacks)
    read = reader.read(dict(zip(blocks, parts, strict=True)))
    findings += reader.findings()
    signs = wait_signs(capture)
    step, labels = _step_and_labels(capture, list(read), signs) if read else (None, [])
    own_us = step.count * step.own_period_us if step else 0.0
    waits, names = signs != Wait.NONE, Names()
    tables = [
        tables_of(BlockView(capture, block, patterns, configuration, own_us, waits), names, overruled)
        for block, (patterns, overruled) in read.items()
    ]
    findings += _profiling_findings(step)
    analysis = replace(
        _with_operators(analysis, capture),
        findings=tuple(findings),
        aligned_pct=evidenced.aligned_pct,
        unanchored_pct=capture_theory(capture, peaks).unanchored_pct if peaks and drawn else None,
    )
    pools: tuple[Pool, ...] = ()
    if step:
        plan, total, pools = plan_of(capture, tables, step, settings, loops)
        heaviest = tuple(top_kernels(capture, step.count, waits))
        analysis = replace(analysis, step=step, top_kernels=heaviest, plan=plan, total=total)
    recording = evidenced.clues.explainer.recording if evidenced.clues.explainer else None
    if not drawn:
        return Workings(analysis, capture, (), pools, recording)
    written = tuple(analysed_blocks(capture, tables, labels, analysis.plan))
    plans = tuple(
        BlockPlan(table.view, block.units, block.refusals)
        for table, block in zip(tables, written, strict=True)
    )
    problems = tuple(inconsistencies(capture, plans, analysis.plan))
    return Workings(replace(analysis, blocks=written, problems=problems), capture, plans, pools, recording)


def _with_operators(analysis: Analysis, capture: Capture) -> Analysis:
    codes = np.flatnonzero(np.bincount(capture.op.codes[capture.warm & ~capture.communication]))
    operators = sorted(capture.op.values[code] for code in codes.tolist())[:_MAX_OPERATORS]
    return replace(analysis, operators=tuple(operators), unknown_operators=unknown_operators(capture))


def _step_and_labels(
    capture: Capture, blocks: Sequence[Block], signs: Integers
) -> tuple[StepAccount, list[str]]:
    by_pass = passes(capture)
    labels = block_labels(capture, blocks, by_pass)
    return account(capture, by_pass or by_block(capture, blocks, labels), signs), labels


def _profiling_findings(step: StepAccount | None) -> Iterator[Finding]:
    if step and step.unprofiled_us and step.compute_us > SLOWER_WHEN_PROFILED * step.unprofiled_us:
        yield warning(
            "slower-when-profiled",
            f"the kernels took {step.compute_us / step.unprofiled_us:.1f} times as long as a whole step did "
            "without the profiler, so the estimates may be far too high; a task times an item without it",
        )


def _stream_findings(capture: Capture, settings: Settings) -> Iterator[Finding]:
    critical = capture.critical
    waiting = capture.in_families(OpFamily.FUSED_COMMUNICATION)
    if (waiting_us := capture.duration_us[waiting].sum()) > capture.compute_us / 2:
        yield warning(
            "peer-wait",
            f"{100 * waiting_us / capture.compute_us:.0f}% of the compute time is in kernels "
            "that also wait for peers; a wait that stands out is left out of every share, "
            "but a shorter one cannot be told from work, so profile a balanced step to be sure",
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
