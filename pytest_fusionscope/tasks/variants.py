"""An item's sites, gathered by the code that they need. Each variant is one file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_fusionscope.analysis.items import TensorType
from pytest_fusionscope.analysis.shapes import shapes_of
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.tasks.cases import Case, Input
from pytest_fusionscope.tasks.functions import Function
from pytest_fusionscope.tasks.sites import Occurrence


class Weighed(NamedTuple):
    case: Case
    # Its kernels' time in a step.
    time_us: float
    # Without a reference, only the capture says what the results are.
    outputs: tuple[TensorType, ...] = ()


@dataclass
class Variant:
    occurrences: list[Occurrence]
    # The heaviest first.
    cases: list[Weighed]
    reference: Function | None = None
    # The last function is `candidate`. Empty if it is yet to be written.
    candidate: tuple[Function, ...] = ()
    definitions: tuple[str, ...] = ()
    # Why there is no reference, why the snippet is no candidate, and why values cannot be compared.
    no_reference: str = ""
    no_candidate: str = ""
    no_comparison: str = ""
    no_gradient_check: str = ""
    # Its reference has no float64 form.
    is_quantised: bool = False
    # For a loop: the inputs that are written as lists.
    lists: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def time_us(self) -> float:
        return sum(each.time_us for each in self.occurrences)


def from_the_capture(
    capture: Capture, reasons: Mapping[str, Sequence[Occurrence]], steps: int
) -> Iterator[Variant]:
    """For sites that have no reference, by why they have none. Their inputs are their kernels' operands."""
    for reason, found in reasons.items():
        by_code: dict[object, list[Occurrence]] = defaultdict(list)
        for each in found:
            by_code[each.snippet].append(each)
        for alike in by_code.values():
            outlines = {each.proposal: each.proposal.outline() for each in alike}
            shapes = shapes_of(capture, outlines, steps, alike[0].proposal.ops)
            cases = [
                Weighed(Case(each.calls, **_inputs(each.inputs)), each.time_us, each.outputs)
                for each in shapes.listed
            ]
            variant = Variant(alike, cases, no_reference=reason)
            if shapes.unlisted_calls:
                variant.notes.append(
                    f"{shapes.unlisted_calls:g} calls a step at lighter shapes are left out."
                )
            if any(
                len(each.case.inputs) < len(shape.inputs)
                for each, shape in zip(cases, shapes.listed, strict=True)
            ):
                variant.notes.append(
                    "An operand is left out, since torch lacks its dtype or its shape is not known."
                )
            yield variant


def _inputs(tensors: Sequence[TensorType]) -> dict[str, Input]:
    """A dtype is text here, since these cases are written without torch."""
    known = [(each.shape, torch_name(each.dtype or "")) for each in tensors]
    return {
        f"x{count}": Input(shape, f"torch.{dtype}")
        for count, (shape, dtype) in enumerate(known, 1)
        if shape is not None and dtype
    }
