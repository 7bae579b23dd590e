"""Which of a recording's results could be kept instead of computed."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.dataflow.recording.unseen_writes import UnseenWrites


class Results(NamedTuple):
    """`constant` and `repeats` have an answer for each operator."""

    constant: list[bool]
    repeats: list[bool | None]
    # The operators whose results something unseen may change before they are read.
    rewritten: frozenset[int]


def results_of(recording: Recording, unseen: UnseenWrites, *, trains: bool) -> Results:
    return Results(
        _constants(recording, unseen.unsafe_to_keep, trains=trains),
        _repetitions(recording, unseen.rewritten),
        unseen.rewritten,
    )


def _constants(recording: Recording, unsafe: frozenset[int], *, trains: bool) -> list[bool]:
    """For each operator, whether it rests on nothing but buffers, numbers and, in inference, parameters.

    Those in `unsafe` do not, since something unseen may write into their tensors.
    """
    operators = recording.operators
    written = {view.storage for operator in operators for view in operator.outputs if view}
    lasting = ("buffer",) if trains else ("buffer", "parameter")
    constant: list[bool] = []

    def is_constant(view: View) -> bool:
        if view.writers:
            return all(constant[writer] for writer, _ in view.writers)
        if view.source == "overwritten":
            return not view.partial
        return view.source in lasting and view.storage not in written

    for index, operator in enumerate(operators):
        is_pure = operator.name.startswith("aten.") and not (operator.random or operator.backward)
        is_safe = index not in unsafe and not any(view.exposed for view in operator.outputs if view)
        # Autograd's own seed has no line of the model that could be moved.
        has_a_line = bool(recording.origin(index).frames)
        constant.append(is_pure and is_safe and has_a_line and all(map(is_constant, operator.inputs)))
    # What is filled with live data afterwards, or was there before the step, is no table to keep.
    live = {
        v.storage for op, kept in zip(operators, constant, strict=True) if not kept for v in op.outputs if v
    }
    live |= {
        view.storage
        for operator in operators
        for view in operator.inputs
        if not view.writers and view.source in ("input", "parameter", "buffer")
    }
    # A tensor that is only overwritten, as by zero_(), is the caller's unless an operator made it.
    made = {
        view.storage
        for operator in operators
        for view in operator.outputs
        if view and all(each.storage != view.storage for each in operator.inputs)
    }
    live |= written - made
    constant_so_far, constant = constant, []
    for operator, kept in zip(operators, constant_so_far, strict=True):
        constant.append(kept and all(view.storage not in live for view in operator.outputs if view))
    return constant


def _repetitions(recording: Recording, rewritten: frozenset[int]) -> list[bool | None]:
    """For each operator, whether its line always gives the same result.

    None where the line ran once, or where it seems to but rests on what something unseen may have written.
    """
    unknown = set(rewritten)
    numbers: dict[object, int] = {}
    values: list[int] = []
    by_line: dict[int, list[int]] = defaultdict(list)
    for index, (operator, line) in enumerate(zip(recording.operators, recording.lines, strict=True)):
        operands = tuple(
            (
                tuple((values[w], slot) for w, slot in view.writers) or view.storage,
                view.shape,
                view.strides,
                view.offset,
            )
            for view in operator.inputs
        )
        if any(v.source == "unseen" or any(w in unknown for w, _ in v.writers) for v in operator.inputs):
            unknown.add(index)
        arguments = str((operator.arguments, operator.constants))
        key = index if operator.random or operator.lost else (operator.name, arguments, operands)
        values.append(numbers.setdefault(key, len(numbers)))
        by_line[line].append(values[-1])
    answers = {line: len(set(each)) == 1 if len(each) > 1 else None for line, each in by_line.items()}
    for line in {recording.lines[index] for index in unknown}:
        if answers[line]:
            answers[line] = None
    return [answers[line] for line in recording.lines]
