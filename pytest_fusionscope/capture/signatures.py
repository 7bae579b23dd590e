"""When two rows are the same kernel. Steps, blocks, reviews and guards all ask here.

A kernel is its operator, its name and its shapes, less the numbers that a compiler or a launch gives it.
Each user takes as much of that as its job needs. A guard counts operators, steps and blocks repeat in
operators and shapes, and a review also tells two kernels of one operator apart by their names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.capture.table import TENSOR_COLUMNS, KernelTable, Labels, group_rows

DIMENSION = re.compile(r"(?<!\w)\d{1,10}(?!\w)", re.ASCII)
# It stands for a dimension that changes from step to step.
VARYING = "*"
# A compiler numbers the kernels that it fuses, so the same kernel has another name in each layer or build.
_GENERATED = re.compile(r"fus(?:ed?|ion)", re.IGNORECASE)
_SERIAL_NUMBER = re.compile(r"(?:_(?:\d+|[0-9a-f]{8,64})){1,4}$")
_GRAPH_NODE = re.compile(r"[A-Z]|trans_")
# A binary's name ends in its tiling key, which says which route it takes.
_BINARY = re.compile(r"_[0-9a-f]{32}|_(ND|NZ)_")
# One operator may have several growing series side by side, as the two matmuls of attention do.
_MAX_INTERLEAVED = 8
# Three sizes in even steps may be layer widths (128, 256, 384). A growing length moves by little.
_SMALL_GROWTH = 0.25


def stable_op(op: str) -> str:
    """`triton_poi_fused_add_12` gives `triton_poi_fused_add`. A hand-written `gemm_128` keeps its number."""
    return _SERIAL_NUMBER.sub("", op) if _GENERATED.search(op) else op


def stable_name(name: str, op: str) -> str:
    """The kernel's full name, less the numbers that change from build to build or from call to call."""
    name = name.rsplit("/", 1)[-1] or name
    bare = name if name.startswith(op) else name.removeprefix("trans_")
    is_counted_op = bare.startswith(op) and re.fullmatch(r"_?\d*", bare[len(op) :])
    if is_counted_op or name.startswith(("hcom_", "atomic_memset")):
        return stable_op(op)
    if _BINARY.search(name):
        return name
    return re.sub(r"_\d+", "", name) if _GRAPH_NODE.match(name) else stable_op(name)


def shape_text(cells: Sequence[str]) -> str:
    """Of a row's `TENSOR_COLUMNS`. Formats are left out, as one tensor may get another label in each run."""
    return "|".join((*cells[:2], *cells[3:5])).replace('"', "")


def signatures(operators: Labels, table: KernelTable) -> Labels:
    """Each row's operator, shapes and dtypes as text. A dimension that grows in even steps reads `*`."""
    parts = [operators, *map(table.text, TENSOR_COLUMNS)]
    groups, first = group_rows(*parts[:3], *parts[4:6])
    cells = [[labels.values[code] for code in labels.codes[first].tolist()] for labels in parts]
    shapes = [shape_text(row).replace("{", "(").replace("}", ")") for row in zip(*cells[1:], strict=True)]
    alike = defaultdict(list)
    for index, (op, text) in enumerate(zip(cells[0], shapes, strict=True)):
        alike[op, DIMENSION.sub("{}", text)].append(index)
    for (_, skeleton), indices in alike.items():
        if len(indices) >= 3:
            sizes = np.array([DIMENSION.findall(shapes[index]) for index in indices], np.int64)
            growing = _growing_dimensions(sizes)
            for at in np.flatnonzero(growing.any(axis=1)).tolist():
                masked = (
                    VARYING if g else s for g, s in zip(growing[at].tolist(), sizes[at].tolist(), strict=True)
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
