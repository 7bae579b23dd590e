"""Number kernels alike across the captures of a comparison. A kind is a name with its shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_fusionscope.base.tensors import largest, parse_tensors
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.signatures import shape_text, stable_name
from pytest_fusionscope.capture.table import TENSOR_COLUMNS, Integers, Labels, group_rows


class Kinds:
    def __init__(self, captures: Sequence[Capture]) -> None:
        # If one capture has no shapes, kernels are told apart by name alone.
        self.with_shapes = all(any(capture.table.text("input_shapes").values) for capture in captures)
        self._names: dict[tuple[str, str], int] = {}
        self._numbers: dict[tuple[int, tuple[str, ...]], int] = {}
        self._examples: list[tuple[Capture, int]] = []
        self._templates: dict[tuple[object, ...], Kernel] = {}
        self._kernels: dict[int, Kernel] = {}
        # By capture position.
        self.of = {capture: self._number(capture) for capture in captures}
        self._keys = list(self._numbers)
        self.name = np.array([name for name, _ in self._keys], np.int32)

    def __len__(self) -> int:
        return len(self._keys)

    def _number(self, capture: Capture) -> Integers:
        name, op = capture.table.text("name"), capture.op
        pairs, first = group_rows(name, op)
        keys = (
            (capture.operators[row] if self.with_shapes else "", stable_name(name[row], op[row]))
            for row in first.tolist()
        )
        names = np.array([self._names.setdefault(key, len(self._names)) for key in keys], np.int32)[pairs]
        cells = [capture.table.text(column) for column in TENSOR_COLUMNS]
        groups, first = group_rows(Labels(names, [""] * len(self._names)), *cells)
        texts = zip(
            *([each.values[code] for code in each.codes[first].tolist()] for each in cells), strict=True
        )
        numbers = []
        for row, key in zip(first.tolist(), zip(names[first].tolist(), texts, strict=True), strict=True):
            if key not in self._numbers:
                self._numbers[key] = len(self._numbers)
                self._examples.append((capture, row))
            numbers.append(self._numbers[key])
        return np.asarray(np.array(numbers, np.int32)[groups])

    def kernel(self, kind: int) -> Kernel:
        """Its operator and operands. Its times are those of some one launch."""
        if kind not in self._kernels:
            (capture, row), (name, cells) = self._examples[kind], self._keys[kind]
            # A custom kernel may use the Cube at one shape and not at another.
            key = capture, name, capture.family_at(row), *(bool(mask[row]) for mask in capture.strangers)
            if key not in self._templates:
                [self._templates[key]] = median_kernels(capture, np.array([[row]]))
            tensors = parse_tensors(*cells[:3]), parse_tensors(*cells[3:])
            self._kernels[kind] = replace(self._templates[key], inputs=tensors[0], outputs=tensors[1])
        return self._kernels[kind]

    def shape_text(self, kind: int) -> str:
        return shape_text(self._keys[kind][1]) if self.with_shapes else ""

    @cached_property
    def identity(self) -> Integers:
        """Equal for the kinds that count as the same kernel."""
        numbers: dict[tuple[int, str], int] = {}
        keys = ((name, self.shape_text(kind)) for kind, name in enumerate(self.name.tolist()))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)

    @cached_property
    def output_elements(self) -> Integers:
        """Of each kind's largest output; 0 where it is not recorded."""
        outputs = (
            largest(parse_tensors(*cells[3:])) if self.with_shapes else None for _, cells in self._keys
        )
        return np.array([min(tensor.elements or 0, 2**44) if tensor else 0 for tensor in outputs], np.int64)

    def sizes(self, kind: int) -> set[int]:
        """Element counts of its tensors, which survive the reshaping that a fusion may do."""
        kernel = self.kernel(kind)
        tensors = (*(kernel.inputs or ()), *(kernel.outputs or ()))
        return {tensor.elements for tensor in tensors if tensor.elements and tensor.elements > 1}
