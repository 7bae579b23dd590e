"""A kernel as the analysis sees it: one position of a repeated sequence, with median figures."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.tensors import Tensors, parse_tensors
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Backend, Launch
from pytest_fusionscope.capture.families import FAMILIES
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import TENSOR_COLUMNS, Floats, Integers, column_medians
from pytest_fusionscope.catalogue.operators import (
    CUBE_FAMILIES,
    HARD_ANCHORS,
    VECTOR_FAMILIES,
    is_custom,
    stem,
)
from pytest_fusionscope.catalogue.words import words_for

_WORTH_TWO_THREADS = 50_000  # rows
# The median of so many is within a thirtieth of the repeats' standard deviation of that of all.
_MOST_REPEATS_READ = 2000
_PLAIN_LAUNCH = Launch()


class Pipes(NamedTuple):
    """Microseconds: the core's time, and how long each pipe was active."""

    core: float
    vec: float
    mac: float
    load: float
    store: float


# Never changed, but freezing would treble the cost of making one for each row of an irregular capture.
@dataclass(slots=True, unsafe_hash=True)
class Kernel:
    name: str
    op: str
    family: OpFamily
    inputs: Tensors | None
    outputs: Tensors | None
    duration_us: float
    pipes: Pipes | None
    words: frozenset[str]
    # It is known only by name, and its counters or task type show the Cube.
    uses_cube: bool = False
    # It is known only by name, and may be attention or a collective.
    opaque: bool = False
    launch: Launch = _PLAIN_LAUNCH
    is_cube: bool = field(init=False)
    # No unit holds or crosses it.
    is_wall: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_cube = self.family in CUBE_FAMILIES or self.uses_cube
        self.is_wall = self.family in HARD_ANCHORS or self.opaque

    @property
    def is_custom(self) -> bool:
        """The user's own pure-Vec kernel."""
        return not self.opaque and is_custom(self.op, self.family)

    @property
    def is_vector(self) -> bool:
        """Whether it may be a Vec member of a unit."""
        return not self.opaque and (self.family in VECTOR_FAMILIES or is_custom(self.op, self.family))


def tensors_by_row(capture: Capture, rows: Integers, side: str) -> Iterator[Tensors | None]:
    """The "input" or the "output" side of many rows, read by the column."""
    columns = (capture.table.text(column) for column in TENSOR_COLUMNS if column.startswith(side))
    return map(parse_tensors, *(map(each.values.__getitem__, each.codes[rows].tolist()) for each in columns))


def typical_repeat(capture: Capture, rows: Integers) -> int:
    """The repeat whose time is the median. Its shapes stand for the rest where they vary."""
    return int(np.argsort(capture.duration_us[rows].sum(axis=1), kind="stable")[len(rows) // 2])


def _medians(capture: Capture, rows: Integers) -> Floats:
    """A row per position: the duration, then the fields of `Pipes`."""
    counters = capture.counters(rows)
    times = [counters.core_us, *(counters.time_us(pipe) for pipe in Pipes._fields[1:])]
    return np.stack([column_medians(values) for values in (counters.duration_us, *times)], axis=1)


def median_kernels(capture: Capture, rows: Integers) -> list[Kernel]:
    """`rows` holds one row of capture positions per repeat."""
    if len(rows) > _MOST_REPEATS_READ:
        # At random, since an even stride could meet the same layer of every step.
        rows = rows[np.sort(np.random.default_rng(0).choice(len(rows), _MOST_REPEATS_READ, replace=False))]
    if rows.size < _WORTH_TWO_THREADS or rows.shape[1] < 2:
        medians = _medians(capture, rows)
    else:
        pieces = min(rows.shape[1], rows.size // _WORTH_TWO_THREADS + 1)  # small ones keep memory flat
        with ThreadPoolExecutor(2) as pool:
            medians = np.concatenate(
                list(pool.map(partial(_medians, capture), np.array_split(rows, pieces, axis=1)))
            )
    typical = rows[typical_repeat(capture, rows)]
    labels = (capture.op, *map(capture.table.text, ("name", *TENSOR_COLUMNS)))
    texts = [map(each.values.__getitem__, each.codes[typical].tolist()) for each in labels]
    families = [FAMILIES[code] for code in capture.family.codes[typical].tolist()]
    flags = (mask[typical].tolist() for mask in capture.strangers)
    pipes: list[Pipes | None] = list(map(Pipes._make, medians[:, 1:].tolist()))
    for position in np.flatnonzero(np.isnan(medians[:, 1:].sum(axis=1))).tolist():
        pipes[position] = None
    described = map(partial(_described, capture.backend), families, *texts)
    rest = zip(described, medians[:, 0].tolist(), pipes, *flags, strict=True)
    return [
        Kernel(name, op, family, inputs, outputs, duration_us, own_pipes, words, uses_cube, opaque, launch)
        for (
            name,
            op,
            family,
            inputs,
            outputs,
            words,
            launch,
        ), duration_us, own_pipes, uses_cube, opaque in rest
    ]


@lru_cache(maxsize=2**14)
def _described(
    backend: Backend, family: OpFamily, op: str, name: str, *cells: str
) -> tuple[str, str, OpFamily, Tensors | None, Tensors | None, frozenset[str], Launch]:
    launch = backend.launch(name, op)
    inputs, outputs = parse_tensors(*cells[:3]), parse_tensors(*cells[3:])
    operand_word = (
        _operand_word(launch.call.endswith("Muls"), op, inputs) if family is OpFamily.ELEMENTWISE else ""
    )
    return name, op, family, inputs, outputs, _words(op, family, operand_word), launch


@lru_cache(maxsize=4096)
def _words(op: str, family: OpFamily, operand_word: str) -> frozenset[str]:
    return words_for(op, family, *operand_word.split())


def _operand_word(is_named_muls: bool, op: str, inputs: Tensors | None) -> str:
    shapes = sorted((tensor.shape for tensor in inputs or () if tensor.shape is not None), key=math.prod)
    if stem(op) == "mul" and (is_named_muls or (len(shapes) == 2 and shapes[0] in ((), (1,)))):
        return "muls"
    if stem(op) == "add" and len(shapes) == 2 and shapes[0] and len(shapes[1]) > 1:
        small, large = shapes
        if math.prod(small) == small[-1] == large[-1] and small != large:
            return "biasadd"
    return ""
