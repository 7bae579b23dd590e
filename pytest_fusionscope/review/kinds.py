"""Number kernels alike across the captures of a comparison. A kind is a kernel's name with its shapes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.tensors import largest, parse_tensors
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.signatures import shape_text, stable_name
from pytest_fusionscope.capture.table import TENSOR_COLUMNS, Floats, Integers, Labels, group_rows
from pytest_fusionscope.review.chain_names import common_name
from pytest_fusionscope.review.functions import fused_in, says_causal


class Label(NamedTuple):
    """As the capture has them, less the numbers that change from build to build."""

    op: str
    name: str


def _numbered(keys: Iterable[Hashable]) -> Integers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


class Kinds:
    def __init__(self, captures: Sequence[Capture]) -> None:
        # If one capture has no shapes, kernels are told apart by name alone.
        self.with_shapes = all(any(capture.table.text("input_shapes").values) for capture in captures)
        self._labels: dict[Label, int] = {}
        self._operators: list[Hashable] = []
        self._numbers: dict[tuple[int, tuple[str, ...]], int] = {}
        self._examples: list[tuple[Capture, int]] = []
        self._templates: dict[tuple[object, ...], Kernel] = {}
        self._kernels: dict[int, Kernel] = {}
        # By capture position.
        self.of = {capture: self._number(capture) for capture in captures}
        self.labels = list(self._labels)
        # By kind: its tensor columns, its index in `labels`, and a number for what it computes.
        self.cells = [cells for _, cells in self._numbers]
        self.label = np.array([label for label, _ in self._numbers], np.int32)
        operators = _numbered(self._operators)
        self.operator = operators[self.label]
        # By that number, the first spelling that was met.
        self.operator_names = [
            self.labels[at].op for at in np.unique(operators, return_index=True)[1].tolist()
        ]

    def _label(self, capture: Capture, row: int) -> int:
        op, name = capture.op[row], capture.table.text("name")[row]
        label = Label(capture.operators[row], stable_name(name, op))
        if label not in self._labels:
            self._labels[label] = len(self._labels)
            # Another version of an operator, or another binary for it, computes the same.
            operator = (
                common_name(label.op),
                fused_in(name, op, capture.backend.launch(name, op)),
                says_causal(name),
            )
            self._operators.append(operator if self.with_shapes else label.name)
        return self._labels[label]

    def _number(self, capture: Capture) -> Integers:
        pairs, first = group_rows(capture.table.text("name"), capture.op)
        labels = np.array([self._label(capture, row) for row in first.tolist()], np.int32)[pairs]
        cells = [capture.table.text(column) for column in TENSOR_COLUMNS]
        groups, first = group_rows(Labels(labels, [""] * len(self._labels)), *cells)
        texts = zip(
            *([each.values[code] for code in each.codes[first].tolist()] for each in cells), strict=True
        )
        numbers = []
        for row, key in zip(first.tolist(), zip(labels[first].tolist(), texts, strict=True), strict=True):
            if key not in self._numbers:
                self._numbers[key] = len(self._numbers)
                self._examples.append((capture, row))
            numbers.append(self._numbers[key])
        return np.asarray(np.array(numbers, np.int32)[groups])

    def kernel(self, kind: int) -> Kernel:
        """Its operator and operands. Its times are those of some one launch."""
        if kind not in self._kernels:
            (capture, row), cells = self._examples[kind], self.cells[kind]
            # A custom kernel may use the Cube at one shape and not at another.
            key = (
                capture,
                self.label[kind],
                capture.family_at(row),
                *(mask[row] for mask in capture.strangers),
            )
            if key not in self._templates:
                [self._templates[key]] = median_kernels(capture, np.array([[row]]))
            tensors = parse_tensors(*cells[:3]), parse_tensors(*cells[3:])
            self._kernels[kind] = replace(self._templates[key], inputs=tensors[0], outputs=tensors[1])
        return self._kernels[kind]

    def shape_text(self, kind: int) -> str:
        return shape_text(self.cells[kind]) if self.with_shapes else ""

    @cached_property
    def identity(self) -> Integers:
        """Equal for the kinds that count as the same kernel: one operator on the same operands."""
        return _numbered(
            (operator, self.shape_text(kind)) for kind, operator in enumerate(self.operator.tolist())
        )

    @cached_property
    def output_elements(self) -> Integers:
        """Of each kind's largest output; 0 where it is not recorded. A sum of them fits in 64 bits."""
        outputs = (largest(parse_tensors(*cells[3:])) if self.with_shapes else None for cells in self.cells)
        return np.array([min(tensor.elements or 0, 2**44) if tensor else 0 for tensor in outputs], np.int64)

    @cached_property
    def input_elements(self) -> Floats:
        """Of all of each kind's inputs."""
        inputs = (parse_tensors(*cells[:3]) or () for cells in self.cells)
        return np.array([sum(tensor.elements or 0 for tensor in each) for each in inputs], np.float64)

    def sizes(self, kind: int) -> set[int]:
        """Element counts of its tensors, which survive the reshaping that a fusion may do."""
        kernel = self.kernel(kind)
        tensors = (*(kernel.inputs or ()), *(kernel.outputs or ()))
        return {tensor.elements for tensor in tensors if tensor.elements and tensor.elements > 1}
