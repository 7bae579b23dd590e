"""Write each block as users get it, once the plan is known: its tables point to the plan's items."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.operators import recognised
from pytest_fusionscope.analysis.results import AlreadyFused, AnalysedBlock, Refusal, ShownKernel, Unit
from pytest_fusionscope.analysis.tables import Tables
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import is_already_fused, stem

# The page is for reading. The JSON holds every block.
_BLOCKS_WITH_A_TIMELINE, _TIMELINE_KERNELS = 40, 480
_REPEATS_SAMPLED = 64
_OF_THE_STEP = "since it judges by the share of the whole step"
_BY_DURATIONS = "with rough figures from durations"
# Why the plan may list kernels that the tables turn down.
_LISTED_ANYWAY = {
    RefusalCode.BELOW_SHARE: _OF_THE_STEP,
    RefusalCode.INDISTINGUISHABLE: _OF_THE_STEP,
    RefusalCode.NO_COUNTERS: _BY_DURATIONS,
    RefusalCode.UNANCHORED: _BY_DURATIONS,
}
Group = TypeVar("Group", Unit, Refusal)


def analysed_blocks(
    capture: Capture, blocks: Sequence[Tables], labels: Sequence[str], plan: Sequence[Item]
) -> Iterator[AnalysedBlock]:
    ranks = _ranks(capture, plan)
    heaviest = sorted(blocks, key=lambda block: -len(block.view.block.rows) * block.view.compute_us)
    shown = set(heaviest[:_BLOCKS_WITH_A_TIMELINE])
    unfused = _unfused(blocks)
    for block, label in zip(blocks, labels, strict=True):
        view = block.view
        counts = Counter((kernel.op, kernel.family) for kernel in view.graph.kernels)
        fused: Counter[str] = Counter()
        for (op, family), count in counts.items():
            if is_already_fused(op, family):
                fused[op] += count
        yield AnalysedBlock(
            name=view.block.name,
            label=label,
            kernels=len(view.graph),
            count=len(view.block.rows),
            compute_us=view.compute_us,
            noise_us=view.noise_us,
            shapes_vary=view.block.shapes_vary,
            carried=tuple(
                AlreadyFused(op=op, count=count, at_every_site=stem(op) not in unfused)
                for op, count in fused.items()
            ),
            units=tuple(_with_item(view, unit, ranks) for unit in block.units),
            refusals=tuple(_explained(view, refusal, ranks) for refusal in block.refusals),
            operators=tuple(recognised(view, operator) for operator in block.operators),
            timeline=tuple(_timeline(view, ranks)) if block in shown else (),
        )


def _unfused(blocks: Sequence[Tables]) -> set[str]:
    """Rule 6: a fused kernel does not run at every site if the capture also holds what it replaces."""
    operators = (operator for block in blocks for operator in block.operators)
    return {stem(operator.ready_made.kernel) for operator in operators if operator.sites[0].fits}


def _ranks(capture: Capture, plan: Sequence[Item]) -> Integers:
    """For each capture position, the rank of the item that holds it, or 0."""
    # The spare last place takes the -1 that fills up short sites.
    by_data_row = np.zeros(int(capture.table.row.max(initial=0)) + 2, np.int32)
    for rank, item in enumerate(plan, 1):
        by_data_row[item.row_matrix] = rank
    return np.asarray(by_data_row[capture.table.row])


def _with_item(view: BlockView, group: Group, ranks: Integers) -> Group:
    held = ranks[view.positions(group.sites)]
    whole = held[(held == held[:, :1]).all(axis=1) & (held[:, 0] > 0), 0]
    return replace(group, item=int(whole.min())) if len(whole) else group


def _explained(view: BlockView, refusal: Refusal, ranks: Integers) -> Refusal:
    """Where the plan lists what the tables turn down, the refusal says so, and why."""
    if not refusal.rule:
        return refusal
    refusal = _with_item(view, refusal, ranks)
    if refusal.item is None:
        return refusal
    listed = f"the plan has these kernels in item {refusal.item}"
    if why := _LISTED_ANYWAY.get(refusal.code):
        listed += f", {why}"
    return replace(refusal, reason=f"{refusal.reason}; {listed}")


def _timeline(view: BlockView, ranks: Integers) -> Iterator[ShownKernel]:
    # Several repeats, since a site that wraps round the block is missing from a step's last one.
    items = ranks[view.block.rows[:_REPEATS_SAMPLED, :_TIMELINE_KERNELS]].max(axis=0).tolist()
    for position, rank in enumerate(items):
        at = view.graph.ring.in_line(position)
        yield ShownKernel.of(view.graph.kernels[at], waits=view.graph.waits[at], item=rank or None)
