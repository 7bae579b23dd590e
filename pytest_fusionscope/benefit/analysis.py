"""From a Capture to its Analysis."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_fusionscope.base.catalogue import Catalogue
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.operators import is_already_fused, stem
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.pattern_language import Matcher
from pytest_fusionscope.base.peaks import Peaks, load_peaks
from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.block_view import BlockView, block_graph
from pytest_fusionscope.benefit.merges import later_rounds
from pytest_fusionscope.benefit.plan import Names, first_round
from pytest_fusionscope.benefit.results import Analysis, BlockPlan, Carried
from pytest_fusionscope.benefit.theory import capture_theory
from pytest_fusionscope.benefit.units import refusals_from
from pytest_fusionscope.capture.blocks import Block, find_blocks
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.stacks import read_origins
from pytest_fusionscope.scope.graph import Objection
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.rules import draw
from pytest_fusionscope.scope.source_alignment import Alignment, align
from pytest_fusionscope.scope.source_trace import Traced, trace_source


@dataclass(frozen=True)
class Method:
    """Everything that an analysis needs beside the capture. Building it checks the user's inputs."""

    settings: Settings
    catalogue: Catalogue
    peaks: Peaks | None
    traced: tuple[Traced, ...]

    @staticmethod
    def of(settings: Settings, catalogue: Catalogue) -> Method:
        peaks = load_peaks(settings, required=settings.model == "L1" and not settings.structure_only)
        traced = tuple(function for path in settings.source for function in trace_source(Path(path)))
        return Method(settings, catalogue, peaks, traced)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A long remainder makes millions of acyclic objects, which the collector would keep walking."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def analyze(capture: Capture, method: Method, progress: Progress = silent) -> Analysis:
    settings, peaks = method.settings, method.peaks
    if not (capture.qualified or settings.structure_only):
        return Analysis(capture, settings, peaks, (), capture.findings)
    capture.require_order()
    findings = [*capture.findings, *_stream_findings(capture, settings)]
    blocks = find_blocks(capture)
    origins = _origins(capture, blocks, findings, progress) if settings.stacks else {}
    matcher, names = Matcher(method.catalogue.patterns), Names()
    elapsed_us = float(capture.end_ns[capture.warm].max() - capture.table.start_ns[capture.warm].min()) / 1000
    plans, alignments = [], []
    for block in blocks:
        graph, shift = block_graph(capture, block, origins, matcher)
        overruled: Sequence[Objection] = ()
        if method.traced:
            alignments.append(align(graph, method.traced))
            graph, overruled = alignments[-1].graph, alignments[-1].overruled
        view = BlockView(capture, block, graph, shift, matcher, settings, peaks, elapsed_us)
        plans.append(_plan(view, names, overruled))
    if settings.source:
        findings += _source_findings(method.traced, alignments)
    unanchored_pct = capture_theory(capture, peaks).unanchored_pct if peaks else None
    return Analysis(capture, settings, peaks, _with_coverage(plans), tuple(findings), unanchored_pct)


def _plan(view: BlockView, names: Names, overruled: Sequence[Objection]) -> BlockPlan:
    patterns = Patterns(view.graph, view.matcher)
    candidates, objections = draw(patterns)
    entries = frozenset(
        c.members[0] for c in candidates if c.rejoined and "@norm" in patterns.node(c.members[0]).words
    )
    if entries:
        view = replace(view, graph=replace(view.graph, norm_entries=entries))
    first = first_round(view, patterns, candidates, names)
    merges, refused_merges = later_rounds(view, patterns, first, names) if view.priced else ([], [])
    units = (*first.units, *merges)
    # An early objection is moot where its kernels ended up in one unit after all.
    home = {member: site for unit in units for site in unit.sites for member in site}
    standing = [o for o in (*objections, *overruled) if len({home.get(m, (m,)) for m in o.members}) > 1]
    stated = {objection.members for objection in standing}
    refused_merges = [merge for merge in refused_merges if not stated.issuperset(merge.sites)]
    fused = Counter(kernel.op for kernel in view.graph.kernels if is_already_fused(kernel.op, kernel.family))
    carried = tuple(Carried(op, count) for op, count in fused.items())
    return BlockPlan(view, units, (*first.refusals, *refused_merges, *refusals_from(view, standing)), carried)


def _with_coverage(plans: list[BlockPlan]) -> tuple[BlockPlan, ...]:
    """Rule 6: a fused kernel does not run at every site if the capture also holds what it replaces."""
    unfused = {
        stem(u.operator.split()[0]) for plan in plans for u in (*plan.units, *plan.refusals) if u.operator
    }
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
        return read_origins(capture, (row for block in blocks for row in block.rows[0].tolist()), progress)
    except FusionscopeError as error:
        findings.append(warning("stacks-unreadable", f"{error}, so units name no function"))
        return {}


def _stream_findings(capture: Capture, settings: Settings) -> Iterator[Finding]:
    critical = capture.critical
    waiting = capture.family.where(name == "fused-communication" for name in capture.family.values)
    if (waiting_us := capture.duration_us[waiting].sum()) > capture.compute_us / 2:
        yield warning(
            "peer-wait",
            f"{100 * waiting_us / capture.compute_us:.0f}% of the compute time is in kernels "
            "that also wait for "
            "peers, which shrinks every percentage; read the microseconds, or profile a balanced step",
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


def _source_findings(traced: Sequence[Traced], alignments: Sequence[Alignment]) -> Iterator[Finding]:
    ambiguous = sorted({group for alignment in alignments for group in alignment.ambiguous})
    for group in ambiguous:
        yield warning("source-ambiguous", f"{' and '.join(group)} fit the same kernels, so neither is named")
    placed = {name for alignment in alignments for name in alignment.aligned}.union(*ambiguous)
    if unaligned := list(dict.fromkeys(each.function for each in traced if each.function not in placed)):
        yield warning(
            "source-unaligned",
            "these functions do not align with any block, so their kernels rest on shapes: "
            f"{', '.join(unaligned)}",
        )
    elif not traced:
        yield warning(
            "source-unaligned", "the source has no function with two or more tensor operations to align"
        )
