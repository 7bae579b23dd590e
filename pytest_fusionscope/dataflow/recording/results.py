"""Which of a recording's results could be kept instead of computed."""

from __future__ import annotations

from collections import defaultdict

from pytest_fusionscope.dataflow.recording.file import View
from pytest_fusionscope.dataflow.recording.launches import Recording


def constants(recording: Recording, *, trains: bool) -> list[bool]:
    """For each operator, whether it rests on nothing but buffers, numbers and, in inference, parameters."""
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

    for operator in operators:
        is_pure = operator.name.startswith("aten.") and not (operator.random or operator.backward)
        constant.append(is_pure and all(map(is_constant, operator.inputs)))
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
    constant_so_far, constant = constant, []
    for operator, kept in zip(operators, constant_so_far, strict=True):
        constant.append(kept and all(view.storage not in live for view in operator.outputs if view))
    return constant


def repetitions(recording: Recording) -> list[bool | None]:
    """For each operator, whether its line always gives the same result. None where the line ran once."""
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
        arguments = str((operator.arguments, operator.constants))
        key = index if operator.random or operator.lost else (operator.name, arguments, operands)
        values.append(numbers.setdefault(key, len(numbers)))
        by_line[line].append(values[-1])
    answers = {line: len(set(each)) == 1 if len(each) > 1 else None for line, each in by_line.items()}
    return [answers[line] for line in recording.lines]
