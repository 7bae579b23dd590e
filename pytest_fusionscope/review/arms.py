"""An arm's complete steps, lined up kernel by kernel so that any place in a step can be measured."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_fusionscope.analysis.recordings import Recordings
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.dataflow.boundary import has_operands
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.dataflow.wiring import wired
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.steps import SteppedCapture

# A column of the capture that a guard's record gives, in place of its recording.
WIRES = "wires"


def often_enough(steps: int, of: int) -> bool:
    """Whether a shape runs in enough of an arm's steps to be judged on its own."""
    return steps >= min(MIN_REPEATS, of) and steps >= thresholds.COMMON_SHARE * of


@dataclass(frozen=True, eq=False)
class AlikeSteps:
    """Steps that launch the same kernels. Their sizes are the same too, or else each too rare to set apart.

    Matrices have a row for each step, capture after capture, and a column for each place in the step.
    """

    known: Kinds
    recordings: Recordings
    # By capture: its number in the arm, and a matrix of capture positions.
    rows: dict[Capture, tuple[int, Integers]]
    # From each step's first kernel to the next step's; NaN where that one was not recorded.
    period_us: Floats

    def __len__(self) -> int:
        return len(self.period_us)

    @cached_property
    def capture(self) -> Capture:
        return next(iter(self.rows))

    @cached_property
    def capture_numbers(self) -> Integers:
        return np.concatenate([np.full(len(rows), number) for number, rows in self.rows.values()])

    def matrix(
        self, value: Callable[[Capture, Integers], np.ndarray], places: Integers | None = None
    ) -> np.ndarray:
        """`value` takes a capture and positions in it."""
        parts = [value(c, rows if places is None else rows[:, places]) for c, (_, rows) in self.rows.items()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @cached_property
    def kinds(self) -> Integers:
        return self.matrix(lambda capture, rows: self.known.of[capture][rows])

    @cached_property
    def exposed_us(self) -> Floats:
        return self.matrix(lambda capture, rows: capture.exposed_us[rows])

    @cached_property
    def varies(self) -> Mask:
        """For each place, whether its shapes change from step to step."""
        identities = self.known.identity[self.kinds]
        return np.asarray((identities != identities[0]).any(axis=0))

    @cached_property
    def first_rows(self) -> Integers:
        return np.asarray(self.rows[self.capture][1][0])

    @cached_property
    def critical(self) -> Mask:
        return self.capture.on_critical_stream[self.first_rows]

    @cached_property
    def communication(self) -> Mask:
        return self.capture.communication[self.first_rows]

    def kernel(self, place: int, step: int = 0) -> Kernel:
        return self.known.kernel(int(self.kinds[step, place]))

    @cached_property
    def graph(self) -> Graph:
        """Of the first step, with a recording's links where the capture has one that fits."""
        kernels = list(map(self.known.kernel, self.kinds[0].tolist()))
        graph = Linker(self.recordings.for_capture(self.capture).clues).chain(kernels)
        if wires := self.capture.table.texts.get(WIRES):
            return wired(graph, [wires[row] for row in self.first_rows.tolist()])
        return graph

    @property
    def has_a_recording(self) -> bool:
        return WIRES in self.capture.table.texts or bool(
            self.recordings.for_capture(self.capture).clues.explainer
        )

    def recorded(self, places: Sequence[int]) -> tuple[Graph, Members] | None:
        """The graph and these places in it, if a recording says which tensors their kernels take and give."""
        is_explained = self.has_a_recording and all(
            place in self.graph.facts for place in places if has_operands(self.kernel(place))
        )
        return (self.graph, tuple(places)) if is_explained else None

    @cached_property
    def span_us(self) -> Floats:
        """From each step's first start to its last end."""
        first = self.matrix(lambda capture, rows: capture.table.start_ns[rows.min(axis=1)])
        return np.asarray(
            (self.matrix(lambda capture, rows: capture.end_ns[rows].max(axis=1)) - first) / 1000
        )


def alike_steps(runs: Sequence[SteppedCapture], kinds: Kinds, recordings: Recordings) -> list[AlikeSteps]:
    """The most frequent first."""
    # Outputs alone tell a prefill from a decode, and stay the same while a KV cache grows.
    keys = [
        list(
            zip(
                run.contents(run.names),
                run.contents(kinds.output_elements[kinds.of[run.capture][run.steps.rows]]),
                strict=True,
            )
        )
        for run in runs
    ]
    times = Counter(key for own in keys for key in own)
    total = times.total()
    groups: dict[object, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, own in enumerate(keys):
        for step, key in enumerate(own):
            groups[key if often_enough(times[key], total) else key[0]][number].append(step)
    alike = (AlikeSteps(kinds, recordings, *_lined_up(runs, steps)) for steps in groups.values())
    return sorted(alike, key=len, reverse=True)


def _lined_up(
    runs: Sequence[SteppedCapture], steps: dict[int, list[int]]
) -> tuple[dict[Capture, tuple[int, Integers]], Floats]:
    number = next(iter(steps))
    first, model = runs[number], slice(*runs[number].steps.spans[steps[number][0]])
    rows, periods = {}, []
    for number, own in steps.items():
        run = runs[number]
        starts = run.steps.spans[own, 0]
        index = starts[:, None] + np.arange(model.stop - model.start)
        if (run.kinds[index] != first.kinds[model]).any():
            # Streams interleave differently from step to step: the k-th launch of a kernel is its own twin.
            same_shapes = (np.sort(run.kinds[index], axis=1) == np.sort(first.kinds[model])).all()
            numbers, wanted = (run.kinds, first.kinds) if same_shapes else (run.names, first.names)
            in_order = np.take_along_axis(index, np.argsort(numbers[index], axis=1, kind="stable"), 1)
            index[:, np.argsort(wanted[model], kind="stable")] = in_order
        rows[run.capture] = number, run.steps.rows[index]
        periods.append(_periods_us(run)[own])
    return rows, np.concatenate(periods)


def _periods_us(run: SteppedCapture) -> Floats:
    firsts, known = run.steps.rows[run.steps.spans[:, 0]], run.steps.consecutive
    if stand_ins := run.capture.stand_ins:  # a stand-in's start is a guess
        known = known & ~stand_ins.borrowed[firsts[:-1]] & ~stand_ins.borrowed[firsts[1:]]
    return np.append(np.where(known, np.diff(run.capture.table.start_ns[firsts]) / 1000, np.nan), np.nan)
