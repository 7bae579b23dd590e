"""The one place that decides each kernel's family: from its operator, then from how it really ran."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.counters import counters_at
from pytest_fusionscope.capture.table import KernelTable, Labels, Mask, group_rows
from pytest_fusionscope.catalogue.extensions import Catalogue

FAMILIES = list(OpFamily)
_COMMUNICATION_CORES = ("HCCL", "COMMUNICATION")
_TWIN_SUFFIXES = ("AivKernel", "AicpuKernel")
# These run beside the AI cores, so nothing can be fused with them.
_OFF_CORE = ("AI_CPU", "DSA_SQE", "DVPP")


def in_families(family: Labels, *wanted: OpFamily) -> Mask:
    return family.where(value in wanted for value in family.values)


def is_twin(table: KernelTable) -> Mask:
    """Named as the second row that a collective has on a real stream."""
    name = table.text("name")
    return name.where(value.endswith(_TWIN_SUFFIXES) for value in name.values)


def kernel_families(table: KernelTable, op: Labels, catalogue: Catalogue, impossible: Mask) -> Labels:
    core = table.text("core")
    by_operator = np.array([FAMILIES.index(catalogue.family(name)) for name in op.values], np.int8)
    family = Labels(by_operator[op.codes], FAMILIES)

    def runs_on(*labels: str) -> Mask:
        return core.where(value.upper() in labels for value in core.values)

    def assign(rows: Mask, decided: OpFamily) -> None:
        family.codes[rows] = FAMILIES.index(decided)

    # The task type decides. A name counts only where there is none, or on a collective's AI_CPU twin.
    named_collective = in_families(family, OpFamily.COMMUNICATION)
    collective = runs_on(*_COMMUNICATION_CORES) | (runs_on("") & named_collective)
    collective |= runs_on("AI_CPU") & is_twin(table)
    assign(
        named_collective | (runs_on(*_OFF_CORE) & ~in_families(family, OpFamily.ATTENTION)), OpFamily.OTHER
    )
    assign(collective, OpFamily.COMMUNICATION)
    custom = in_families(family, OpFamily.UNKNOWN, OpFamily.FUSED)
    assign(_uses_the_cube(table, op, custom, impossible), OpFamily.MATMUL)
    return family


def _uses_the_cube(table: KernelTable, op: Labels, among: Mask, impossible: Mask) -> Mask:
    """By the vote of all launches of an operator at one shape, since single rows may lack counters."""
    rows, uses = np.flatnonzero(among), np.zeros(len(table), bool)
    if len(rows):
        groups, _ = group_rows(op.take(rows), table.text("input_shapes").take(rows))
        mac = counters_at(table, impossible, rows).mac
        active, idle = np.bincount(groups, mac > 0), np.bincount(groups, mac == 0)
        uses[rows] = ((active > 0) & (active >= idle))[groups]
    return uses
