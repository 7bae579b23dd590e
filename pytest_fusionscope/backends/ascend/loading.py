"""From a run's files to one Capture per device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from pytest_fusionscope.backends.ascend.counters import impossible_rows
from pytest_fusionscope.backends.ascend.duplicates import without_duplicates
from pytest_fusionscope.backends.ascend.families import is_twin, kernel_families, strangers
from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.backends.ascend.files.cells import MISSING_TEXTS
from pytest_fusionscope.backends.ascend.files.csv_reader import read_csv
from pytest_fusionscope.backends.ascend.files.database import SQLITE_MAGIC, read_database
from pytest_fusionscope.backends.ascend.files.discovery import summary_parts
from pytest_fusionscope.backends.ascend.files.run_info import rank_of, settings_in
from pytest_fusionscope.backends.ascend.files.summary_join import with_summary_counters
from pytest_fusionscope.backends.ascend.files.table_builder import TableBuilder
from pytest_fusionscope.backends.ascend.kernel_names import operator_of
from pytest_fusionscope.backends.ascend.qualification import qualify
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.families import in_families
from pytest_fusionscope.capture.model import Capture, end_times
from pytest_fusionscope.capture.opening import opened
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.capture.step_ids import skipped_steps, with_steps_filled
from pytest_fusionscope.capture.table import KernelTable, Labels, group_rows
from pytest_fusionscope.capture.timeline import repeated_collectives
from pytest_fusionscope.catalogue.extension_types import CaptureReader
from pytest_fusionscope.catalogue.extensions import Catalogue


def load_source(source: Source, catalogue: Catalogue, progress: Progress) -> list[Capture]:
    findings: list[Finding] = []
    if source.reader:
        table = _read_with(source.reader, source.files[0])
    elif is_database(source.files[0]):
        table = read_database(source.files[0])
    else:
        table = _read_slices(source.files, findings, progress)
    if source.counter_files:
        summary = _read_slices(source.counter_files, findings, progress)
        table, finding = with_summary_counters(table, summary, source.counter_files[0].name)
        findings += [finding] if finding else []
    table = _in_start_order(table)
    device = np.nan_to_num(table.number("device"), nan=-1)
    devices = [number for number in np.unique(device) if number >= 0] if np.ptp(device) else []
    if len(devices) < 2:
        return [_capture(source.id, source, table, catalogue, findings)]
    if (device < 0).any():
        raise FusionscopeError(
            f"{source.files[0]}: data row {table.row[device.argmin()]}, column 'Device_id': "
            "the cell is empty "
            "in a file of several devices; mend it or export the capture again"
        )
    return [
        _capture(
            f"{source.id}/device_{d:.0f}",
            source,
            table.take(np.flatnonzero(device == d)),
            catalogue,
            findings,
        )
        for d in devices
    ]


def is_database(path: Path) -> bool:
    with opened(path) as (_, raw):
        return path.suffix == ".db" or raw.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC


def _read_slices(files: Sequence[Path], findings: list[Finding], progress: Progress) -> KernelTable:
    slices, iterations = zip(*map(summary_parts, files), strict=True)
    for file, earlier, number in zip(files[1:], slices, slices[1:], strict=False):
        if number > earlier + 1:
            raise FusionscopeError(f"{file}: slice {earlier + 1} of this export is missing; copy every slice")
    if slices[0]:
        findings.append(
            warning("slice-missing", f"reading starts at slice {slices[0]}; earlier ones are absent")
        )
    table, counts = read_csv(files, findings, progress)
    if len(set(iterations)) > 1 and np.isnan(table.number("step")).all():
        return replace(
            table, numbers={**table.numbers, "step": np.repeat(np.array(iterations, float), counts)}
        )
    return table


def _read_with(reader: CaptureReader, path: Path) -> KernelTable:
    try:
        frame = reader.read(path)
        header = [str(title) for title in frame.columns]
    except Exception as error:  # an extension may raise anything
        raise FusionscopeError(f"{path}: the reader for {reader.glob!r} gave no frame: {error!r}") from error
    positions = columns.locate(header, str(path))
    batch = {}
    for column, position in positions.items():
        cells = [str(cell) for cell in frame.iloc[:, position].tolist()]
        batch[column] = pa.array([None if c in (*MISSING_TEXTS, "<NA>") else c for c in cells], pa.string())
    builder = TableBuilder()
    builder.add(batch, 0, lambda row, column: f"{path}: data row {row}, column {header[positions[column]]!r}")
    return builder.finish(path)


def _in_start_order(table: KernelTable) -> KernelTable:
    """Ties are broken by content, so the order of the file never matters."""
    if (np.diff(table.start_ns) > 0).all():
        return table
    tie_breakers = [table.text(column).ranks() for column in ("name", "stream")]
    return table.take(np.lexsort((*tie_breakers, table.number("duration_us"), table.start_ns)))


def _capture(
    capture_id: str, source: Source, table: KernelTable, catalogue: Catalogue, findings: list[Finding]
) -> Capture:
    name, recorded_type = table.text("name"), table.text("type")
    groups, first = group_rows(name, recorded_type)
    op = Labels.of((operator_of(name[row], recorded_type[row]) for row in first.tolist()), groups)
    impossible = impossible_rows(table)
    family = kernel_families(table, op, catalogue)
    communication, twin = in_families(family, OpFamily.COMMUNICATION), is_twin(table)
    if once := without_duplicates(table, communication):
        return _capture(capture_id, source, once[0], catalogue, [*findings, once[1]])
    table, filled = with_steps_filled(table)
    repeated = repeated_collectives(
        table.start_ns,
        end_times(table),
        communication & ~twin,
        communication & twin,
        in_families(family, OpFamily.FUSED_COMMUNICATION),
    )
    unread = strangers(table, op, family, catalogue, impossible)
    impossible &= ~communication
    found = (*qualify(table, ~communication, impossible), *filled, *skipped_steps(table), *findings)
    return Capture(
        source.backend,
        capture_id,
        source.root,
        source.files,
        table,
        op,
        family,
        communication,
        repeated,
        impossible,
        found,
        unread,
        rank_of(capture_id, source.root),
        settings_in(source.root),
    )
