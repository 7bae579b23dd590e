"""The variants of an item whose sites a recording explains. This needs torch, for the operators' schemas."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.recorded_operators import Operator
from pytest_fusionscope.catalogue.gradients import gradient_doubt
from pytest_fusionscope.contracts.oracles import said
from pytest_fusionscope.dataflow.recording.allocations import Allocations, in_a_set_order
from pytest_fusionscope.dataflow.recording.schemas import dtype_of, from_schema_1
from pytest_fusionscope.tasks.bindings import is_an_optimiser
from pytest_fusionscope.tasks.candidates import Candidate, candidate_of
from pytest_fusionscope.tasks.cases import Case, Input
from pytest_fusionscope.tasks.code import UnwritableError, listed
from pytest_fusionscope.tasks.contents import Twice
from pytest_fusionscope.tasks.functions import Function, shared
from pytest_fusionscope.tasks.program import LIKE, Program
from pytest_fusionscope.tasks.rehearsal import check_reference, endings_of, why_inputs_are_not_valid
from pytest_fusionscope.tasks.rolling import rolled
from pytest_fusionscope.tasks.sites import Occurrence
from pytest_fusionscope.tasks.valid_inputs import Valid, valid_contents
from pytest_fusionscope.tasks.variants import Variant, Weighed

# A site that is recorded oddly must not cost the others their tasks.
_FAULTS = (FusionscopeError, ArithmeticError, LookupError, TypeError, ValueError)
# ATen's names that tell a reader nothing.
_ARGUMENTS = dict.fromkeys(("other", "self", "value", "alpha"), "a number, such as a scale or an epsilon")
_WORKED_BACK = (
    "The candidate's lr, weight_decay and step were worked back from one recorded update, so it passes for "
    "any rule that gives that update. Check that they are your optimiser's: if not, its rule is not AdamW's."
)


@dataclass
class _Written:
    """The sites that have one program and one shape."""

    program: Program
    reference: Function
    occurrences: list[Occurrence] = field(default_factory=list)
    case: Case = field(default_factory=lambda: Case(0))
    candidate: Candidate = field(default_factory=lambda: Candidate((), ()))
    no_candidate: str = ""
    no_comparison: str = ""

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.reference, *self.candidate.functions

    @property
    def form(self) -> object:
        forms = tuple(each.form for each in self.functions)
        return forms, self.candidate.definitions, self.no_candidate, self.no_comparison

    @property
    def time_us(self) -> float:
        return sum(each.time_us for each in self.occurrences)


class RecordedVariants:
    def __init__(self, operators: Sequence[Operator], schema: int, modules: Mapping[str, Any]) -> None:
        """`modules` are the vendor's, by the names that its snippets call them."""
        self._modules, self._schema = modules, schema
        self.memory = Allocations(
            list(map(in_a_set_order, from_schema_1(operators) if schema < 2 else operators))
        )

    def of(self, occurrences: Sequence[Occurrence], failed: dict[str, list[Occurrence]]) -> Iterator[Variant]:
        """Sites for which no reference can be written go into `failed`, under the reason."""
        alike: dict[object, _Written] = {}
        for occurrence in occurrences:
            try:
                program = Program(self.memory, occurrence)
                written = _Written(program, program.reference())
                inputs = tuple(_input(program, number) for number in range(len(program.inputs)))
            except _FAULTS as error:
                failed[_reason(error)].append(occurrence)
                continue
            alike.setdefault((written.reference, program.snippet, inputs), written).occurrences.append(
                occurrence
            )
        forms: dict[object, list[_Written]] = defaultdict(list)
        for written in sorted(alike.values(), key=lambda each: -each.time_us):
            try:
                self._finish(written)
            except _FAULTS as error:
                failed[_reason(error)] += written.occurrences
                continue
            forms[written.form].append(written)
        for group in forms.values():
            yield from map(_variant, _sharing_their_code(group))

    def _finish(self, written: _Written) -> None:
        program = written.program
        if not self._modules and re.search(r"torch\.ops\.(?!aten\.)", written.reference.body):
            raise UnwritableError(
                "it calls a vendor's operator, and the capture is not of that vendor's device"
            )
        valid = {each.name: valid_contents(self.memory, program.site, each) for each in program.inputs}
        twice = program.snippet.twice if program.snippet else {}
        valid |= {name: Valid(Twice(twice[name])) for name in valid.keys() & twice}
        inputs = {
            name: replace(_input(program, number), contents=each.contents)
            for number, (name, each) in enumerate(valid.items())
        }
        calls = sum(each.calls for each in written.occurrences)
        written.case = Case(calls, **inputs or {LIKE: Input((1,), torch.float32)})
        check_reference(program, written.reference, written.case, self._modules)
        written.no_comparison = why_inputs_are_not_valid(written.reference, written.case, self._modules)
        if program.is_random:
            written.no_comparison = "the reference draws random numbers, and a fused kernel draws others"
        if program.snippet is None:
            return
        if program.reads_noise:
            written.no_comparison = "the call uses random numbers in its own way, so it gives other values"
        is_hoisted = written.occurrences[0].proposal.keeps_one
        try:
            plain = candidate_of(program, self._modules, is_hoisted=is_hoisted)
        except UnwritableError as error:
            written.no_candidate = f"{error}; record the step again" if self._schema < 2 else str(error)
            return
        endings = endings_of(program, plain, written.reference, written.case, self._modules)
        written.candidate = candidate_of(program, self._modules, is_hoisted=is_hoisted, endings=endings)
        if made_up := [name for name in plain.unread if name in valid and not valid[name].is_exact]:
            written.no_comparison = (
                f"the snippet does not read {listed(made_up)}, so it is right only for the model's own values"
            )


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, FusionscopeError) else f"we cannot write its code ({said(error)})"


def _input(program: Program, number: int) -> Input:
    argument = program.inputs[number]
    view, dtype = argument.tensor.view, dtype_of(argument.tensor.view)
    strides = None if view.is_contiguous else view.strides
    requires_grad = program.needs_gradient(argument) and (dtype.is_floating_point or dtype.is_complex)
    return Input(argument.tensor.shape, dtype, strides=strides, requires_grad=requires_grad)


def _sharing_their_code(group: Sequence[_Written]) -> list[list[_Written]]:
    parts: list[list[_Written]] = []
    for written in group:
        if part := next((each for each in parts if _functions([*each, written])), None):
            part.append(written)
        else:
            parts.append([written])
    return parts


def _functions(part: Sequence[_Written]) -> list[Function]:
    """Empty if they cannot share them."""
    shapes = [{name: each.shape for name, each in written.case.inputs.items()} for written in part]
    found = [shared(functions, shapes) for functions in zip(*(each.functions for each in part), strict=True)]
    return [each for each in found if each] if all(found) else []


def _variant(part: Sequence[_Written]) -> Variant:
    first, (reference, *candidate) = part[0], _functions(part)
    lists = first.program.lists
    if lists and len(candidate) == 1 and (looped := rolled(reference, candidate[0], lists)):
        reference, candidate = looped[0], [looped[1]]
    else:
        lists = {}
    occurrences = [each for written in part for each in written.occurrences]
    variant = Variant(
        occurrences,
        [Weighed(each.case, each.time_us) for each in part],
        reference,
        tuple(candidate),
        first.candidate.definitions,
        no_candidate=first.no_candidate,
        no_comparison=first.no_comparison,
        lists=lists,
        is_quantised=first.program.is_quantised,
    )
    if varying := sorted({_ARGUMENTS.get(name, name) for each in occurrences for name in each.varying}):
        variant.notes.append(
            f"The layers differ in {listed(varying)}. The reference has the values of one layer."
        )
    if first.candidate.functions and first.program.snippet and is_an_optimiser(first.program.snippet):
        variant.notes.append(_WORKED_BACK)
    if any(gradient_doubt(first.program.memory.operators, each.operators) for each in occurrences):
        variant.no_gradient_check = (
            "the model sets this gradient itself and the reference does not; add that, and remove this mark"
        )
    if any(first.program.memory.operators[at].short_name in ("topk", "sort") for at in first.program.site):
        variant.notes.append(
            "The reference's top-k is sorted and its sort is stable, even if the model's are not."
        )
    if reference.parameters == (LIKE,):
        variant.notes.append(f"It reads no tensor. The argument {LIKE} only says which device to use.")
    return variant
