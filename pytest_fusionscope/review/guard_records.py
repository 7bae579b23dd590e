"""A guard's record holds a capture's steps. Read back, it is the before arm of a comparison."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import warning
from pytest_fusionscope.base.records import GuardRecord, RecordedKernel, RecordedSteps
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.counters import Counters, no_counters
from pytest_fusionscope.capture.cube_work import uses_cube
from pytest_fusionscope.capture.families import FAMILIES, Strangers, in_families
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.steps import ROWS_LOST
from pytest_fusionscope.capture.table import (
    TENSOR_COLUMNS,
    Floats,
    Integers,
    KernelTable,
    Labels,
    column_medians,
)
from pytest_fusionscope.dataflow.wiring import UNEXPLAINED, wires_of
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import WIRES, AlikeSteps, alike_steps
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.steps import SteppedCapture

_BETWEEN_CELLS = "|"


def guard_record(capture: Capture, configuration: Configuration) -> GuardRecord:
    kinds = Kinds([capture])
    groups = alike_steps([SteppedCapture.of(capture, kinds)], kinds, configuration.recordings)
    share = min(1.0, thresholds.RECORDED_STEPS / len(capture.steps))
    # Steps that were inferred are kept with ids only if too few are kept to infer them again.
    has_ids = capture.steps.numbered or len(groups) > 1
    steps = tuple(_recorded(group, math.ceil(share * len(group))) for group in groups)
    return GuardRecord(
        steps,
        capture.backend.name,
        has_ids,
        capture.id,
        capture.profiled_with,
        _outside(capture),
        capture.lost_rows,
    )


def _outside(capture: Capture) -> dict[str, int]:
    steps, most = capture.steps.by_repeats(), Counter[str]()
    for rows in () if steps.numbered else (steps.rows[: steps.spans[0, 0]], steps.rows[steps.spans[-1, 1] :]):
        most |= Counter(map(capture.operators.__getitem__, rows.tolist()))
    return dict(most)


def more_outside(record: GuardRecord, capture: Capture, expected: Collection[str]) -> str | None:
    """What repeats may be layers, and the one layer that lost its fusion then lies outside the steps."""
    most = Counter(record.outside_steps)
    for steps in record.kinds_of_step:
        most |= Counter(steps.kernels[at].op for at in steps.launches)
    for op, calls in _outside(capture).items():
        if calls > most[op] and op not in expected:
            return (
                f"{op} is launched {calls} times outside what repeats, "
                f"against at most {most[op]} in the record"
            )
    return None


def _recorded(group: AlikeSteps, count: int) -> RecordedSteps:
    chosen = np.unique(np.linspace(0, len(group) - 1, count).round().astype(int))
    capture, known, exposed_us = group.capture, group.known, group.exposed_us[chosen]
    cycles = column_medians(capture.counters(group.rows[capture][1][chosen]).cycles)
    # One entry serves all the places that hold the same kernel in each step.
    entries: dict[tuple[int, ...], list[int]] = {}
    for place, column in enumerate(group.kinds[chosen].T.tolist()):
        entries.setdefault(tuple(column), []).append(place)
    order, kernels = np.zeros(exposed_us.shape[1], int), []
    for number, (column, places) in enumerate(entries.items()):
        order[places] = number
        kernel, label = known.kernel(column[0]), known.labels[known.label[column[0]]]
        own = column if len(set(column)) > 1 else column[:1]
        tensors = (
            _BETWEEN_CELLS.join(c.replace(_BETWEEN_CELLS, "?") for c in known.cells[kind]) for kind in own
        )
        counted = cycles[places][~np.isnan(cycles[places])]
        kernels.append(
            RecordedKernel(
                label.op,
                label.name,
                kernel.family,
                tuple(tensors),
                _rounded(exposed_us[:, places].sum(axis=1)),
                round(float(counted.mean())) if len(counted) else None,
                uses_cube(kernel),
            )
        )
    span_us = group.span_us[chosen]
    pauses = tuple(None if math.isnan(each) else each for each in _rounded(group.period_us[chosen] - span_us))
    idle_us = _rounded(span_us - exposed_us.sum(axis=1))
    wires = " ".join(wires_of(group.graph)) if group.has_a_recording else ""
    return RecordedSteps(tuple(kernels), " ".join(map(str, order.tolist())), idle_us, pauses, wires)


def _rounded(times_us: Floats) -> tuple[float, ...]:
    return tuple(np.maximum(times_us, 0).round(3).tolist())


@dataclass(frozen=True, eq=False, repr=False)
class _RecordedCapture(Capture):
    """Its kernels run one after another, each for as long as the step waited for it."""

    def counters(self, rows: Integers) -> Counters:
        return replace(no_counters(self.duration_us[rows]), cycles=self.table.number("cycles")[rows])


def as_capture(record: GuardRecord, path: Path, today: Capture) -> Capture:
    if record.backend != today.backend.name:
        raise FusionscopeError(
            f"{path} is of the backend {record.backend}, and {today.id} of {today.backend.name}; "
            "keep a record for each, or write it again with --fusion-update"
        )
    kernels: list[tuple[RecordedKernel, str]] = []
    launched, durations, starts, ids = [], [], [], []
    wires: list[str] = []
    now_us, step_id = 0.0, 0
    for steps, step in _in_order(record):
        order = np.array(steps.launches)
        launched.append(order + len(kernels))
        wires += steps.wires.split() or [UNEXPLAINED] * len(order)
        kernels += [(kernel, kernel.tensors[step % len(kernel.tensors)]) for kernel in steps.kernels]
        durations.append(
            (np.array([kernel.time_us[step] for kernel in steps.kernels]) / np.bincount(order))[order]
        )
        ends = np.cumsum(durations[-1]) + np.linspace(0, steps.idle_us[step], len(order))
        starts.append(now_us + ends - durations[-1])
        ids.append(np.full(len(order), step_id if record.step_ids else np.nan))
        # No period is taken across an id that is skipped.
        pause_us = steps.pause_us[step]
        now_us, step_id = now_us + ends[-1] + (pause_us or 0.0), step_id + 1 + (pause_us is None)
    rows = np.concatenate(launched)
    cells = zip(*(tensors.split(_BETWEEN_CELLS) for _, tensors in kernels), strict=True)
    texts = {column: Labels.of(values, rows) for column, values in zip(TENSOR_COLUMNS, cells, strict=True)}
    texts["name"] = Labels.of((kernel.name for kernel, _ in kernels), rows)
    if any(steps.wires for steps in record.kinds_of_step):
        texts[WIRES] = Labels.of(wires, np.arange(len(rows)))
    numbers = {
        "duration_us": np.concatenate(durations),
        "step": np.concatenate(ids).astype(float),
        "cycles": np.array([kernel.cycles for kernel, _ in kernels], float)[rows],
    }
    table = KernelTable(
        np.arange(len(rows)), np.rint(1000 * np.concatenate(starts)).astype(np.int64), texts, numbers
    )
    family = Labels(
        np.array([FAMILIES.index(kernel.family) for kernel, _ in kernels], np.int8)[rows], FAMILIES
    )
    is_stranger = in_families(family, OpFamily.UNKNOWN, OpFamily.FUSED)
    on_cube, is_vector = (
        np.array([kernel.cube is each for kernel, _ in kernels])[rows] for each in (True, False)
    )
    nothing = np.zeros(len(rows), bool)
    return _RecordedCapture(
        today.backend,
        "the record",
        path.parent,
        (path,),
        table,
        Labels.of((kernel.op for kernel, _ in kernels), rows),
        family,
        in_families(family, OpFamily.COMMUNICATION),
        nothing,
        nothing,
        (warning(ROWS_LOST, "the recorded capture lost rows"),) * record.rows_lost,
        Strangers(uses_cube=is_stranger & on_cube, opaque=is_stranger & ~is_vector),
        profiled_with=record.profiled_with,
    )


def _in_order(record: GuardRecord) -> Iterator[tuple[RecordedSteps, int]]:
    """The rarest kinds lie in the middle, where no step is taken for one that the profiler cut short."""
    usual, *others = ([(steps, step) for step in range(len(steps.idle_us))] for steps in record.kinds_of_step)
    yield from usual[:1]
    yield from (step for steps in others for step in steps)
    yield from usual[1:]
