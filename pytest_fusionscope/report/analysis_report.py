"""Fill the report model from an analysis."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from pytest_fusionscope.analysis.consistency import inconsistencies
from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.results import (
    Analysis,
    BlockPlan,
    Proposal,
    RecognisedOperator,
    Unit,
)
from pytest_fusionscope.analysis.step_account import StepAccount
from pytest_fusionscope.analysis.unknowns import unknown_operators
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.tensors import Tensors, describe
from pytest_fusionscope.benefit.models import RULES_VERSION
from pytest_fusionscope.benefit.theory import CaptureTheory
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import is_listed
from pytest_fusionscope.report.fields import filled
from pytest_fusionscope.report.model import (
    AdviceReport,
    AlreadyFusedReport,
    BlockReport,
    CaptureReport,
    KernelReport,
    OperatorReport,
    QualificationReport,
    RefusalReport,
    RivalReport,
    TheoryReport,
    UnitReport,
    UnknownOperatorReport,
)
from pytest_fusionscope.report.plan_model import (
    ItemReport,
    PhaseReport,
    ShapeReport,
    StepReport,
    TensorReport,
    TopKernelReport,
    TotalReport,
)

_MAX_OPERATORS = 500
# The page is for reading. The JSON holds every block.
_BLOCKS_WITH_A_TIMELINE, _TIMELINE_KERNELS = 40, 480
_REPEATS_SAMPLED = 64


def qualification_report(capture: Capture, settings: Settings) -> QualificationReport:
    return QualificationReport(
        id=capture.id,
        file=capture.file_label,
        rows=capture.rows,
        compute_us=capture.compute_us,
        qualified=capture.qualified,
        findings=capture.findings,
        allowed=is_listed(capture.id, capture.root, settings.allow_unqualified),
    )


def capture_report(analysis: Analysis) -> CaptureReport:
    qualification = msgspec.structs.asdict(qualification_report(analysis.capture.recorded, analysis.settings))
    qualification["findings"] = analysis.findings
    heaviest = sorted(analysis.blocks, key=lambda block: -block.count * block.compute_us)
    shown = _items_along(heaviest[:_BLOCKS_WITH_A_TIMELINE], analysis)
    return CaptureReport(
        **qualification,
        rules_version=RULES_VERSION,
        model=analysis.model,
        unanchored_pct=analysis.unanchored_pct,
        chip=analysis.chip,
        aligned_pct=analysis.aligned_pct,
        **_step_and_plan(analysis),
        unknown_operators=tuple(
            filled(UnknownOperatorReport, each) for each in unknown_operators(analysis.capture)
        ),
        blocks=tuple(_block_report(block, shown.get(block, [])) for block in analysis.blocks),
        drawn=analysis.drawn,
        from_theory=analysis.configuration.model.from_theory,
        peaks=analysis.configuration.peaks,
        operators=_compute_operators(analysis.capture),
        problems=tuple(inconsistencies(analysis)) if analysis.drawn else (),
    )


def _items_along(blocks: list[BlockPlan], analysis: Analysis) -> dict[BlockPlan, list[int]]:
    """For each kernel of a block's timeline, the rank of the item that holds it, or 0."""
    data_rows = analysis.capture.table.row
    # The spare last place takes the -1 that fills up short sites.
    ranks = np.zeros(int(data_rows.max(initial=0)) + 2, np.int32)
    for rank, item in enumerate(analysis.plan.items if analysis.plan else (), 1):
        ranks[item.row_matrix] = rank
    ranks[-1] = 0

    def along(rows: np.ndarray) -> list[int]:
        # Several repeats, since a site that wraps round the block is missing from a step's last one.
        return list(ranks[data_rows[rows[:_REPEATS_SAMPLED, :_TIMELINE_KERNELS]]].max(axis=0).tolist())

    return {block: along(block.view.block.rows) for block in blocks}


def _compute_operators(capture: Capture) -> tuple[str, ...]:
    codes = np.flatnonzero(np.bincount(capture.op.codes[capture.warm & ~capture.communication]))
    return tuple(sorted(capture.op.values[code] for code in codes.tolist())[:_MAX_OPERATORS])


def _step_and_plan(analysis: Analysis) -> dict[str, Any]:
    step, plan = analysis.step, analysis.plan
    if not (step and plan):
        return {}
    return {
        "step": step_report(step),
        "top_kernels": tuple(filled(TopKernelReport, each) for each in analysis.top_kernels),
        "plan": tuple(map(item_report, plan.items)),
        "total": filled(TotalReport, plan.total),
    }


def step_report(step: StepAccount) -> StepReport:
    return filled(StepReport, step, phases=tuple(filled(PhaseReport, each) for each in step.phases))


def item_report(item: Item) -> ItemReport:
    shapes = tuple(
        filled(ShapeReport, each, inputs=_tensors(each.inputs), outputs=_tensors(each.outputs))
        for each in item.shapes
    )
    return filled(ItemReport, item, inputs=shapes[0].inputs, outputs=shapes[0].outputs, shapes=shapes)


def _tensors(tensors: Tensors) -> tuple[TensorReport, ...]:
    return tuple(TensorReport(shape=each.shape, dtype=each.dtype or None) for each in tensors)


def kernel_report(kernel: Kernel, *, waits: bool = False, item: int | None = None) -> KernelReport:
    inputs, outputs = describe(kernel.inputs), describe(kernel.outputs)
    return filled(KernelReport, kernel, inputs=inputs, outputs=outputs, waits=waits, item=item)


def _block_report(block: BlockPlan, items: list[int]) -> BlockReport:
    graph = block.view.graph
    shown = ((graph.ring.in_line(position), rank or None) for position, rank in enumerate(items))
    return filled(
        BlockReport,
        block,
        noise_us=block.view.noise_us,
        shapes_vary=block.view.block.shapes_vary,
        carried=tuple(filled(AlreadyFusedReport, each) for each in block.carried),
        units=tuple(_unit_report(block, unit) for unit in block.units),
        refusals=tuple(
            filled(RefusalReport, each, **_proposal_fields(each), row_matrix=each.first_rows)
            for each in block.refusals
        ),
        operators=tuple(map(_operator_report, block.operators)),
        timeline=tuple(
            kernel_report(graph.kernels[at], waits=graph.waits[at], item=rank) for at, rank in shown
        ),
    )


def _operator_report(found: RecognisedOperator) -> OperatorReport:
    named = found.ready_made if found.fits else None
    return filled(
        OperatorReport,
        found,
        pattern=found.ready_made.motif.name,
        operator=named and named.kernel,
        call=named and named.call,
        snippet=named and found.snippets[0].text,
    )


def _proposal_fields(proposal: Proposal) -> dict[str, Any]:
    return {"advice": tuple(filled(AdviceReport, advice) for advice in proposal.advice)}


def _unit_report(block: BlockPlan, unit: Unit) -> UnitReport:
    return filled(
        UnitReport,
        unit,
        **_proposal_fields(unit),
        operator_name=unit.ready_made.kernel if unit.ready_made else unit.operator,
        rivals=tuple(filled(RivalReport, rival) for rival in block.rivals_of(unit)),
        places=list(map(block.view.graph.ring.in_block, unit.sites)),
    )


def theory_report(theory: CaptureTheory) -> TheoryReport:
    return filled(
        TheoryReport,
        theory,
        id=theory.capture.id,
        anchored_outside_attention_pct=theory.anchored_pct(outside_attention=True),
        bound_type_checked=theory.cross_checked,
        bound_type_disagrees=dict(theory.disagreeing.most_common()),
    )
