"""When two rows are the same kernel. Steps, blocks, reviews and guards all ask here.

A kernel is its operator, its name and its shapes, less the numbers that a compiler or a launch gives it.
Each user takes as much of that as its job needs. A guard counts operators, steps and blocks repeat in
operators and shapes, and a review also tells two kernels of one operator apart by their names.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.repeats import numbered_as_they_appear, scrambled
from pytest_fusionscope.capture.table import Integers, KernelTable, Labels, Mask, group_rows

DIMENSION = re.compile(r"(?<!\w)\d{1,10}(?!\w)", re.ASCII)
# It stands for a dimension that changes from step to step.
VARYING = "*"
_DIGITS_ALONE = bytes(byte if chr(byte) in "0123456789" else ord(" ") for byte in range(256))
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


class Signatures(NamedTuple):
    """By row. Rows with one operator, the same dtypes and the same shapes have one code."""

    codes: Integers
    # A dimension of it grows in even steps, and does not count.
    grows: Mask


def signatures(operators: Labels, table: KernelTable) -> Signatures:
    shapes = [table.text(column) for column in ("input_shapes", "output_shapes")]
    others = [operators, table.text("input_dtypes"), table.text("output_dtypes")]
    groups, first = group_rows(*others, *shapes)
    # There may be a million distinct shapes, so they are taken apart as one text.
    inputs, outputs = (map(side.values.__getitem__, side.codes[first].tolist()) for side in shapes)
    text = b"\0".join(
        f"{read}|{written}".encode().translate(None, b'"#\0')
        for read, written in zip(inputs, outputs, strict=True)
    )
    sizes = np.fromstring(b"0 " + text.translate(_DIGITS_ALONE), np.int64, sep=" ")[1:]
    skeleton = Labels.of(_without_numbers(text).decode().split("\0"), np.arange(len(first)))
    counts = np.array([text.count("#") for text in skeleton.values])[skeleton.codes]
    starts = np.cumsum(counts) - counts

    alike, _ = group_rows(skeleton, *(labels.take(first) for labels in others))
    order, ends = np.argsort(alike, kind="stable"), np.cumsum(np.bincount(alike))
    growing = np.zeros(len(sizes), bool)
    for kind in np.flatnonzero(np.diff(ends, prepend=0) >= 3).tolist():
        members = order[ends[kind - 1] if kind else 0 : ends[kind]]
        places = starts[members, None] + np.arange(counts[members[0]])
        growing[places] = _growing_dimensions(sizes[places])

    owner, hashes = np.repeat(np.arange(len(first)), counts), scrambled(alike)
    axes = np.arange(len(sizes)) - starts[owner]
    np.add.at(hashes, owner, scrambled(scrambled(axes).view(np.int64) + np.where(growing, -1, sizes)))
    grows = np.bincount(owner[growing], minlength=len(first)) > 0
    return Signatures(numbered_as_they_appear(hashes).astype(np.int32)[groups], grows[groups])


def _without_numbers(text: bytes) -> bytes:
    """With one # for each. A regular expression would take a gigabyte for a million rows."""
    marked = np.frombuffer(text.translate(bytes.maketrans(b"0123456789", b"#" * 10)), np.uint8)
    is_digit = marked == ord("#")
    return bytes(marked[~(is_digit & np.append(False, is_digit[:-1]))])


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
