"""When two rows count as the same kernel: equal operators and shapes, serial numbers and growth aside."""

from __future__ import annotations

import re
from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Labels, group_rows

_SHAPE_COLUMNS = ("input_shapes", "input_dtypes", "output_shapes", "output_dtypes")
_DIMENSION = re.compile(r"(?<!\w)\d{1,10}(?!\w)", re.ASCII)
# A compiler numbers the kernels that it generates, so the same kernel has another name in each layer.
_SERIAL_NUMBER = re.compile(r"(?:_(?:\d+|[0-9a-f]{8,64})){1,4}$")
# One operator may have several growing series side by side, as the two matmuls of attention do.
_MAX_INTERLEAVED = 8
# Three sizes in even steps may be layer widths (128, 256, 384). A growing length moves by little.
_SMALL_GROWTH = 0.25
GROWING = "*"
# Mending lost rows and cutting blocks both need them.
_known: WeakKeyDictionary[Capture, Labels] = WeakKeyDictionary()


def signatures(capture: Capture) -> Labels:
    """Each row's operator, shapes and dtypes as text. A dimension that grows in even steps reads `*`."""
    if capture not in _known:
        _known[capture] = _signatures(capture)
    return _known[capture]


def _signatures(capture: Capture) -> Labels:
    ops = Labels.of((_SERIAL_NUMBER.sub("", op) for op in capture.op.values), capture.op.codes)
    parts = [ops, *(capture.table.text(column) for column in _SHAPE_COLUMNS)]
    groups, first = group_rows(*parts)
    cells = [[labels.values[code] for code in labels.codes[first].tolist()] for labels in parts]
    shapes = [
        "|".join(row).replace('"', "").replace("{", "(").replace("}", ")")
        for row in zip(*cells[1:], strict=True)
    ]
    alike = defaultdict(list)
    for index, (op, text) in enumerate(zip(cells[0], shapes, strict=True)):
        alike[op, _DIMENSION.sub("{}", text)].append(index)
    for (_, skeleton), indices in alike.items():
        if len(indices) >= 3:
            sizes = np.array([_DIMENSION.findall(shapes[index]) for index in indices], np.int64)
            growing = _growing_dimensions(sizes)
            for at in np.flatnonzero(growing.any(axis=1)).tolist():
                masked = (
                    GROWING if g else s for g, s in zip(growing[at].tolist(), sizes[at].tolist(), strict=True)
                )
                shapes[indices[at]] = skeleton.format(*masked)
    return Labels.of((f"{op}|{text}" for op, text in zip(cells[0], shapes, strict=True)), groups)


def _growing_dimensions(sizes: np.ndarray) -> np.ndarray:
    """`sizes` has one row per distinct shape, in order of first appearance."""
    growing = np.zeros(sizes.shape, bool)
    for lag in range(1, min(_MAX_INTERLEAVED, (len(sizes) - 1) // 2) + 1):
        step = sizes[lag:] - sizes[:-lag]
        even = (step[lag:] == step[:-lag]).all(axis=1) & (step[lag:] >= 0).all(axis=1)
        small = (step[lag:] <= _SMALL_GROWTH * sizes[: -2 * lag]).all(axis=1)
        four_terms = np.zeros(len(even), bool)
        four_terms[:-lag] = even[:-lag] & even[lag:]
        four_terms[lag:] |= four_terms[:-lag].copy()
        starts = np.flatnonzero(even & (small | four_terms))
        for term in range(3):
            growing[starts + term * lag] |= step[starts] > 0
    return growing
