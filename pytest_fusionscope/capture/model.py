"""One profiler run on one device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.tensors import Tensors, parse_tensors
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Backend
from pytest_fusionscope.capture.counters import Counters
from pytest_fusionscope.capture.families import FAMILIES, Strangers, in_families
from pytest_fusionscope.capture.lost_rows import places_of_stand_ins
from pytest_fusionscope.capture.signatures import Signatures, signatures, stable_op
from pytest_fusionscope.capture.sources import as_unicode
from pytest_fusionscope.capture.step_ids import after_warm_up
from pytest_fusionscope.capture.steps import ABOUT_LOST_ROWS, Steps, find_steps
from pytest_fusionscope.capture.table import (
    ORDER_LOST,
    TENSOR_COLUMNS,
    Floats,
    Integers,
    KernelTable,
    Labels,
    Mask,
)
from pytest_fusionscope.capture.timeline import (
    CriticalStream,
    blocking_collectives,
    critical_stream,
    uncovered_ns,
)
from pytest_fusionscope.catalogue.operators import is_backward

if TYPE_CHECKING:
    import pandas as pd


class StandIns(NamedTuple):
    recorded: Capture
    # For each kernel of the copy: its position in `recorded`, and whether it stands in for a lost one.
    source: Integers
    borrowed: Mask


@dataclass(frozen=True, eq=False, repr=False)
class Capture:
    """Public: `id`, `rows`, `compute_us`, `qualified`, `findings` and `frame`.

    Arrays run over the kernels in start order. `table.row` maps them back to the file.
    """

    backend: Backend
    id: str
    root: Path
    files: tuple[Path, ...]
    table: KernelTable
    op: Labels
    family: Labels
    communication: Mask
    # Communication that another row already states.
    repeated: Mask
    impossible: Mask
    findings: tuple[Finding, ...]
    strangers: Strangers
    # Its process's number in the job, where the run says it.
    rank: int | None = None
    # The profiler's settings that cost the host time, as far as the run states them.
    profiled_with: dict[str, str] = field(default_factory=dict)
    # Set on a copy in which rows of other steps stand in for lost ones.
    stand_ins: StandIns | None = None

    def __repr__(self) -> str:
        return f"<Capture {self.id}: {self.rows} rows>"

    @property
    def rows(self) -> int:
        return len(self.table)

    @property
    def recorded(self) -> Capture:
        return self.stand_ins.recorded if self.stand_ins else self

    @property
    def compute_us(self) -> float:
        """Summed duration of the rows that are not communication."""
        return round(float(self.duration_us[~self.communication].sum()), 3)

    @property
    def qualified(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for one capture, whatever path led to it."""
        return self.files[0].resolve(), int(self.table.row[0])

    @property
    def lost_rows(self) -> bool:
        """Whether the profiler seems to have dropped some."""
        return any(finding.code in ABOUT_LOST_ROWS for finding in (*self.findings, *self.steps.findings))

    @property
    def file_label(self) -> str:
        """The first file, from the run's folder down, so that reports hold no machine's path."""
        label = as_unicode(self.files[0].relative_to(self.root.parent).as_posix())
        device = self.id.rsplit("/", 1)[-1]
        return f"{label} {device}" if device.startswith("device_") and device not in label else label

    @property
    def duration_us(self) -> Floats:
        return self.table.number("duration_us")

    @cached_property
    def end_ns(self) -> Integers:
        return end_times(self.table)

    @cached_property
    def operators(self) -> Labels:
        """`op`, with the kernels that a compiler numbered under one name."""
        names = list(map(stable_op, self.op.values))
        return self.op if names == list(self.op.values) else Labels.of(names, self.op.codes)

    @cached_property
    def signatures(self) -> Signatures:
        return signatures(self.operators, self.table)

    @cached_property
    def steps(self) -> Steps:
        return self.recorded.steps.in_copy(self) if self.stand_ins else find_steps(self)

    def mended(self) -> Capture:
        """A copy in which a row of another step stands in for each lost one, or else this capture."""
        lost = self.steps.lost
        if lost is None:
            return self
        places, start_ns = places_of_stand_ins(self, lost)
        source = np.insert(np.arange(self.rows), places, lost.donors)
        table = self.table.take(source)
        numbers = {**table.numbers, "step": np.insert(self.table.number("step"), places, lost.step_ids)}
        return replace(
            self,
            table=replace(table, start_ns=np.insert(self.table.start_ns, places, start_ns), numbers=numbers),
            op=self.op.take(source),
            family=self.family.take(source),
            communication=self.communication[source],
            repeated=self.repeated[source],
            impossible=self.impossible[source],
            strangers=Strangers(*(mask[source] for mask in self.strangers)),
            stand_ins=StandIns(self, source, np.insert(np.zeros(self.rows, bool), places, True)),
        )

    @cached_property
    def warm(self) -> Mask:
        """The rows of the steps that count."""
        return self.steps.numbers >= 0

    @cached_property
    def busiest_stream(self) -> CriticalStream:
        """Of all that follows the warm-up, so that it is known before the steps are."""
        compute = after_warm_up(self.table, self.communication) & ~self.communication
        return critical_stream(self.table.text("stream"), self.table.start_ns, self.end_ns, compute)

    @cached_property
    def critical(self) -> CriticalStream:
        """The busiest stream, in the steps that count."""
        stream = self.busiest_stream
        counts = self.warm[stream.rows]
        return stream if counts.all() else replace(stream, rows=stream.rows[counts])

    @cached_property
    def on_critical_stream(self) -> Mask:
        mask = np.zeros(self.rows, bool)
        mask[self.busiest_stream.rows] = True
        return mask

    @cached_property
    def exposed_us(self) -> Floats:
        """The part of each kernel that the step waits for, so that a sum counts no instant twice."""
        beside = ~self.on_critical_stream & ~self.repeated
        layers = (
            self.busiest_stream.rows,
            *(np.flatnonzero(beside & (self.communication == each)) for each in (False, True)),
        )
        exposed = uncovered_ns(self.table.start_ns, self.end_ns, layers) / 1000
        return np.where(self._counts_whole(), self.duration_us, exposed)

    def _counts_whole(self) -> Mask:
        """Kernels of one stream overlap only by their clocks. Streams that take turns may really overlap."""
        rows, whole = self.busiest_stream.rows, self.on_critical_stream.copy()
        stream, end = self.table.text("stream").codes[rows], self.end_ns[rows]
        if len(rows) and (stream != stream[0]).any():
            is_latest = end == np.maximum.accumulate(end)
            latest = np.maximum.accumulate(np.where(is_latest, np.arange(len(rows)), 0))
            whole[rows[1:]] = stream[1:] == stream[latest[:-1]]
        return whole

    @cached_property
    def idle_before_ns(self) -> Integers:
        """How long the critical stream stood idle before each of its kernels."""
        rows, idle = self.busiest_stream.rows, np.zeros(self.rows, np.int64)
        idle[rows[1:]] = np.maximum(self.table.start_ns[rows[1:]] - self.end_ns[rows[:-1]], 0)
        return idle

    @cached_property
    def awaited(self) -> Integers:
        """For each kernel, the position of the collective that compute waits for just before it, or -1."""
        compute, awaited = self.busiest_stream.rows, np.full(self.rows, -1, np.int32)
        collectives = np.flatnonzero(self.communication & ~self.repeated)
        waited, resumed = blocking_collectives(self.table.start_ns, self.end_ns, compute, collectives)
        awaited[compute[resumed]] = waited
        return awaited

    @cached_property
    def trains(self) -> bool:
        # A transposed convolution runs as the gradient of a convolution's input, in inference too.
        ops = (op for op in self.op.values if "BackpropInput" not in op)
        is_named = any(is_backward(op) or op.startswith(("BNTraining", "ApplyAdam")) for op in ops)
        return is_named or bool((self.table.number("backward") == 1).any())

    @cached_property
    def has_lone_cat(self) -> bool:
        """Whether a training run calls `cat` on a single tensor, which launches a copy."""
        names = self.table.text("name").values
        return self.trains and any(
            self.backend.launch(name, "").call == "Cat" for name in names if name.endswith("TensorMove")
        )

    def recorded_sites(self, positions: Integers) -> Integers:
        """A site that lost a kernel has no row to cite for it. Negative positions are padding."""
        if self.stand_ins is None:
            return positions
        whole = ~(self.stand_ins.borrowed[positions] & (positions >= 0)).any(axis=1)
        return positions[whole] if whole.any() else positions

    def family_at(self, row: int) -> OpFamily:
        return FAMILIES[int(self.family.codes[row])]

    def in_families(self, *wanted: OpFamily) -> Mask:
        return in_families(self.family, *wanted)

    def counters(self, rows: Integers) -> Counters:
        return self.backend.counters(self, rows)

    def tensors(self, row: int) -> tuple[Tensors | None, Tensors | None]:
        texts = self.table.texts
        cells = [texts[column][row] if column in texts else "" for column in TENSOR_COLUMNS]
        return parse_tensors(*cells[:3]), parse_tensors(*cells[3:])

    def require_order(self) -> None:
        for finding in self.findings:
            if finding.code == ORDER_LOST:
                raise FusionscopeError(finding.render(str(self.files[0])))

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The kernels in start order, indexed by their 0-based data row in the file."""
        import pandas as pd

        labels = {"op": self.op, "family": self.family, **self.table.texts}
        data: dict[str, Any] = {
            name: pd.Categorical.from_codes(
                column.codes, pd.Index(list(map(str, column.values)))
            ).remove_unused_categories()
            for name, column in labels.items()
        }
        data |= {"start_ns": self.table.start_ns, "communication": self.communication, **self.table.numbers}
        return pd.DataFrame(data, index=pd.Index(self.table.row, name="row"))


def end_times(table: KernelTable) -> Integers:
    return np.asarray(table.start_ns + np.rint(table.number("duration_us") * 1000).astype(np.int64))
