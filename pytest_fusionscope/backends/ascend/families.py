"""The one place that decides each kernel's family: from its operator, then from how it really ran."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.backends.ascend.counters import counters_at
from pytest_fusionscope.backends.ascend.fused_names import fused_parts, may_list_operators
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.families import FAMILIES, Strangers, in_families
from pytest_fusionscope.capture.table import KernelTable, Labels, Mask, group_rows
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.operators import EPILOGUE_FAMILIES, VECTOR_FAMILIES, is_custom, stem

# The CCU is the 950's own unit for collectives.
_COMMUNICATION_CORES = ("HCCL", "COMMUNICATION", "CCU")
_TWIN_SUFFIXES = ("AivKernel", "AicpuKernel")
# These run beside the AI cores, so nothing can be fused with them.
_OFF_CORE = ("AI_CPU", "DSA_SQE", "DVPP", "DPU")
# A kernel that runs this long with no pipe busy for this share of the time is waiting for something.
_LONG_WAIT_US, _IDLE_SHARE = 100.0, 0.05


def is_twin(table: KernelTable) -> Mask:
    """Named as the second row that a collective has on a real stream."""
    name = table.text("name")
    return name.where(value.endswith(_TWIN_SUFFIXES) for value in name.values)


def kernel_families(table: KernelTable, op: Labels, catalogue: Catalogue) -> Labels:
    core = table.text("core")
    by_operator = np.array([FAMILIES.index(catalogue.family(name)) for name in op.values], np.int8)
    family = Labels(by_operator[op.codes], FAMILIES)
    _compiled_families(table, op, family, catalogue)

    def runs_on(*labels: str) -> Mask:
        return core.where(value.upper() in labels for value in core.values)

    def assign(rows: Mask, decided: OpFamily) -> None:
        family.codes[rows] = FAMILIES.index(decided)

    # The task type decides. A name counts only where there is none, on a collective's AI_CPU twin, or on a
    # DPU, which runs collectives among other tasks.
    named_collective = in_families(family, OpFamily.COMMUNICATION)
    collective = runs_on(*_COMMUNICATION_CORES) | (runs_on("", "DPU") & named_collective)
    collective |= runs_on("AI_CPU") & is_twin(table)
    assign(
        named_collective | (runs_on(*_OFF_CORE) & ~in_families(family, OpFamily.ATTENTION)), OpFamily.OTHER
    )
    assign(collective, OpFamily.COMMUNICATION)
    return family


def _compiled_families(table: KernelTable, op: Labels, family: Labels, catalogue: Catalogue) -> None:
    """A kernel that the graph compiler fused is as hard to take in as the hardest operator in it."""
    name = table.text("name")
    rows = np.flatnonzero(name.where(may_list_operators(value) for value in name.values))
    if not len(rows):
        return
    groups, first = group_rows(name.take(rows), op.take(rows))
    decided = family.codes[rows[first]]
    for group, row in enumerate(rows[first].tolist()):
        if stem(op[row]) not in catalogue.added_families and (parts := fused_parts(name[row], op[row])):
            families = [catalogue.family(part) for part in parts]
            decided[group] = FAMILIES.index(max(families, key=lambda each: each not in EPILOGUE_FAMILIES))
    family.codes[rows] = decided[groups]


def strangers(
    table: KernelTable, op: Labels, family: Labels, catalogue: Catalogue, impossible: Mask
) -> Strangers:
    """By the vote of all launches of an operator at one shape, since single rows may lack counters."""
    unlisted = op.where(not catalogue.lists(name) for name in op.values)
    unread = in_families(family, OpFamily.UNKNOWN, OpFamily.FUSED)
    rows = np.flatnonzero(unread | (unlisted & in_families(family, *VECTOR_FAMILIES)))
    found = Strangers(np.zeros(len(table), bool), np.zeros(len(table), bool))
    if not len(rows):
        return found
    groups, _ = group_rows(op.take(rows), table.text("input_shapes").take(rows))
    counters, core = counters_at(table, impossible, rows), table.text("core").take(rows)

    def mostly(yes: Mask, no: Mask) -> Mask:
        for_it, against = np.bincount(groups, yes), np.bincount(groups, no)
        return np.asarray((for_it > 0) & (for_it >= against))[groups]

    def runs_on(label: str) -> Mask:
        return core.where(value.upper() == label for value in core.values)

    counted = mostly(~np.isnan(counters.mac), np.zeros(len(rows), bool))
    cube = np.where(counted, mostly(counters.mac > 0, counters.mac == 0), runs_on("MIX_AIC"))
    busiest_us = np.maximum.reduce([counters.time_us(pipe) for pipe in ("vec", "load", "store")])
    idle = (counters.duration_us > _LONG_WAIT_US) & (busiest_us < _IDLE_SHARE * counters.duration_us)
    # Kernels that wait on peers synchronise their cores, and so are labelled MIX.
    may_wait = runs_on("MIX_AIV") | runs_on("MIX_AIC") | mostly(idle, ~idle)
    shown_harmless = (counted | runs_on("AI_VECTOR_CORE")) & ~may_wait
    is_custom_op = op.where(is_custom(name, catalogue.family(name)) for name in op.values)
    found.uses_cube[rows] = cube
    found.opaque[rows] = cube | ((is_custom_op & unread)[rows] & ~shown_harmless)
    return found
