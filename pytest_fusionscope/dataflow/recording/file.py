"""The file that `record_dataflow` writes. docs/stored-files.md describes it."""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec import Struct

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Operator
from pytest_fusionscope.base.validation import refuse_later

DEFAULT_NAME = "fusion_dataflow.json"
RECORDING_SCHEMA = 2
# About half a million operators.
_MAX_BYTES = 256 * 2**20


class Place(Struct, omit_defaults=True, frozen=True):
    # Function, file and line, the outermost first.
    frames: tuple[tuple[str, str, int], ...] = ()
    module: str | None = None
    module_class: str | None = None
    # It is inside a call of what torch.compile returned, which ran uncompiled for the recording.
    compiled: bool = False


class RecordingFile(Struct):
    schema: int
    places: list[Place]
    operators: list[Operator]


class _Header(Struct):
    schema: int


def as_bytes(recording: RecordingFile) -> bytes:
    """One place or operator on each line, so that a change to the model makes a small diff."""
    places, operators = (
        b",\n".join(map(msgspec.json.encode, each)) for each in (recording.places, recording.operators)
    )
    return b'{"schema": %d,\n"places": [\n%s\n],\n"operators": [\n%s\n]}\n' % (
        recording.schema,
        places,
        operators,
    )


def read_recording(path: Path) -> RecordingFile:
    text = read_text(path, _MAX_BYTES)
    try:
        refuse_later(msgspec.json.decode(text, type=_Header).schema, RECORDING_SCHEMA, path.name)
        recording = msgspec.json.decode(text, type=RecordingFile)
        _check(recording)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FusionscopeError(
            f"{path} is not a recording that record_dataflow wrote ({error}); record the step again"
        ) from None
    return recording


def _check(recording: RecordingFile) -> None:
    if recording.schema < 1:
        raise ValueError(f"there is no schema {recording.schema}")
    for index, operator in enumerate(recording.operators):
        if operator.place >= len(recording.places):
            raise ValueError(f"operator {index} names a place that is not listed")
        for writer, slot in (each for view in operator.inputs for each in view.writers):
            if writer >= index or slot >= len(recording.operators[writer].outputs):
                raise ValueError(f"operator {index} reads a result that no earlier operator gives")
        if recording.schema >= 2 and (fault := _fault_in_arguments(operator)):
            raise ValueError(f"operator {index} {fault}")


def _fault_in_arguments(operator: Operator) -> str | None:
    slots = {(view.argument, view.item) for view in operator.inputs}
    single = [view.argument for view in operator.inputs if view.item is None]
    names = [*single, *operator.lengths, *operator.arguments, *operator.constants, *operator.lost]
    if len(slots) < len(operator.inputs) or len(set(names)) < len(names):
        return "gives an argument twice"
    if not all(name.isidentifier() for name in operator.constants.values()):
        return "has a constant that is no name of torch's"
    for view in operator.inputs:
        if len(view.strides) != len(view.shape or ()):
            return "has an input whose strides do not fit its shape"
        if not view.argument:
            return "has an input that is no argument"
        if view.item is not None and view.item >= operator.lengths.get(view.argument, 0):
            return f"has an input beyond the end of its list {view.argument}"
        if view.value is not None and view.elements != 1:
            return "has a value for a tensor of several elements"
        if isinstance(view.value, str) and view.value not in NOT_FINITE:
            return "has a value that is no number"
        if view.bounds and view.bounds[0] > view.bounds[1]:
            return "has bounds that hold no number"
    return None
