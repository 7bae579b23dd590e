"""Take counters from the op_summary that lies beside a kernel_details."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.table import Integers, KernelTable, Labels


def with_summary_counters(
    details: KernelTable, summary: KernelTable, summary_name: str
) -> tuple[KernelTable, Finding | None]:
    """Keep kernel_details' rows and steps. op_summary's counters win, and it fills columns left out."""
    partner = _partners(details, summary)
    matched = partner >= 0
    numbers, texts = dict(details.numbers), dict(details.texts)
    if any(np.nan_to_num(summary.number(column)).any() for column in columns.RATIO_COLUMNS):
        for column in columns.COUNTER_COLUMNS:
            if column in summary.numbers and matched.any():
                numbers[column] = np.where(matched, summary.numbers[column][partner], details.number(column))
    for column, labels in summary.texts.items():
        if matched.any() and not any(details.text(column).values):
            texts[column] = Labels(
                np.where(matched, labels.codes[partner], labels.values.index("")), labels.values
            )
    finding = None
    if not matched.all():
        finding = warning(
            "summary-mismatch",
            f"{(~matched).sum():,} of {len(details):,} kernels have no row with their name and start time in "
            f"{summary_name}, so they take nothing from it; check that both files are from one run",
        )
    return replace(details, numbers=numbers, texts=texts), finding


def _partners(details: KernelTable, summary: KernelTable) -> Integers:
    """For each kernel, the summary row with its start, name and device, or -1."""
    order = np.argsort(summary.start_ns, kind="stable")
    starts = summary.start_ns[order]
    # MindSpore prefixes the launching operator in kernel_details only.
    names: dict[str, int] = {}
    own, other = (
        np.array([names.setdefault(v.rsplit("/", 1)[-1], len(names)) for v in labels.values])[labels.codes]
        for labels in (details.text("name"), summary.text("name"))
    )
    partner = np.full(len(details), -1)
    waiting = np.arange(len(details))
    position = np.searchsorted(starts, details.start_ns)
    while len(waiting):
        alive = position < len(starts)
        alive[alive] = starts[position[alive]] == details.start_ns[waiting[alive]]
        waiting, position = waiting[alive], position[alive]
        rows = order[position]
        other_device = np.abs(summary.number("device")[rows] - details.number("device")[waiting]) > 0
        same = (other[rows] == own[waiting]) & ~other_device
        partner[waiting[same]] = rows[same]
        waiting, position = waiting[~same], position[~same] + 1
    return partner
