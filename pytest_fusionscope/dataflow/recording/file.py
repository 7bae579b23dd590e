"""The file that `record_dataflow` writes. docs/recording.md describes it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text

DEFAULT_NAME = "fusion_dataflow.json"
RECORDING_SCHEMA = 2
# About half a million operators.
_MAX_BYTES = 256 * 2**20

Index = Annotated[int, Meta(ge=0)]
# A float that is not finite is one of these words.
_NOT_FINITE = ("inf", "-inf", "nan")
Plain = bool | int | float | str
Argument = Plain | list[Plain]
# An operator's place in the file, and the place of one of its outputs.
Result = tuple[Index, Index]


class View(Struct, omit_defaults=True, gc=False):
    """Strides and the offset count elements. A sparse, nested or symbolic tensor has no shape."""

    dtype: str
    shape: tuple[Index, ...] | None = None
    strides: tuple[int, ...] = ()
    offset: int = 0
    # Equal for views of one allocation.
    storage: Index = 0
    # It covers less than that allocation.
    partial: bool = False
    # For an input: the results that it holds, the newest first. Without any, `source` says what it is.
    writers: tuple[Result, ...] = ()
    # "unseen" may have been filled by something that is no operator, such as a Triton kernel.
    source: Literal["input", "parameter", "buffer", "unseen", "overwritten"] | None = None
    # The rest came with schema 2. For an input: the argument that it was, and its place in a list.
    argument: str = ""
    item: Index | None = None
    # What a one-element tensor holds, if that is a constant of the code.
    value: Plain | None = None
    # For real integers that no operator wrote: a coarse range to draw indices from, with both its ends.
    bounds: tuple[int, int] | None = None
    needs_gradient: bool = False
    # For an output: its memory was handed to code outside torch, which may read it and write it.
    exposed: bool = False

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def distinct_elements(self) -> int:
        """Without the repeats of a broadcast."""
        return math.prod(size for size, stride in zip(self.shape or (), self.strides, strict=False) if stride)

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape or ()), reversed(self.strides), strict=False):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


class Place(Struct, omit_defaults=True, frozen=True):
    # Function, file and line, the outermost first.
    frames: tuple[tuple[str, str, int], ...] = ()
    module: str | None = None
    module_class: str | None = None


class Operator(Struct, omit_defaults=True, gc=False):
    name: str
    # An index into `places`. A backward operator has the place of its forward call.
    place: Index
    inputs: tuple[View, ...]
    outputs: tuple[View | None, ...]
    # Those that are numbers, axes or words, by the name that the operator's schema gives them.
    arguments: dict[str, Argument] = {}
    backward: bool = False
    random: bool = False
    # From schema 2 on. The length of each list of tensors, whose slots with no input held None.
    lengths: dict[str, Index] = {}
    # Dtypes, layouts and memory formats, by torch's names for them.
    constants: dict[str, str] = {}
    # The arguments that could not be kept.
    lost: tuple[str, ...] = ()

    @property
    def known_arguments(self) -> dict[str, Argument]:
        """`arguments`, with the values of its constant tensors. One in a list goes by `tensors[1]`."""
        values = {
            view.argument if view.item is None else f"{view.argument}[{view.item}]": view.value
            for view in self.inputs
            if view.value is not None
        }
        return self.arguments | values

    @property
    def short_name(self) -> str:
        """`aten.add_.Tensor` gives `add`."""
        return self.name.split(".")[min(1, self.name.count("."))].strip("_")


class RecordingFile(Struct):
    schema: int
    places: list[Place]
    operators: list[Operator]


class _Header(Struct):
    schema: int


class LaterSchemaError(FusionscopeError):
    """The file is sound, but a later release wrote it."""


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
        if (schema := msgspec.json.decode(text, type=_Header).schema) > RECORDING_SCHEMA:
            raise LaterSchemaError(
                f"{path.name} has schema {schema}, and this release reads up to {RECORDING_SCHEMA}; "
                "upgrade pytest-fusionscope, or record again with this release"
            )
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
        if not view.argument:
            return "has an input that is no argument"
        if view.item is not None and view.item >= operator.lengths.get(view.argument, 0):
            return f"has an input beyond the end of its list {view.argument}"
        if view.value is not None and view.elements != 1:
            return "has a value for a tensor of several elements"
        if isinstance(view.value, str) and view.value not in _NOT_FINITE:
            return "has a value that is no number"
        if view.bounds and view.bounds[0] > view.bounds[1]:
            return "has bounds that hold no number"
    return None
