"""A RoPE inside a larger pattern, whether it is one kernel or written out: how it pairs, and its tensors."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.rope_call import negates_the_first, recorded_pairs
from pytest_fusionscope.catalogue.motifs.tracing import call_of, holds
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, converted

ROTARY = "rotarymul rotarypositionembedding"


class Pairing(Enum):
    HALVES = "pairs the two halves of a head"
    NEIGHBOURS = "pairs neighbours and leaves them in place"
    # As in DeepSeek's own code.
    EVENS_FIRST = "pairs neighbours and puts the even columns first"


_MODES = {"half": Pairing.HALVES, "interleave": Pairing.NEIGHBOURS}


class RotatedTensors(NamedTuple):
    x: RecordedTensor
    cos: RecordedTensor
    sin: RecordedTensor
    y: RecordedTensor


class Rotation(NamedTuple):
    """What the capture does not show is None."""

    pairing: Pairing | None = None
    shape: tuple[int, ...] | None = None
    table_shape: tuple[int, ...] | None = None
    dtype: str | None = None
    table_dtype: str | None = None
    # Its tables have one column for each pair, and not for each element.
    has_half_tables: bool = False
    recorded: RotatedTensors | None = None

    @property
    def tokens(self) -> int | None:
        """The rows of its tables, if x has its heads after them and shares no row otherwise."""
        if not (self.shape and self.table_shape):
            return None
        table = ((1,) * len(self.shape) + self.table_shape)[-len(self.shape) : -1]
        last = max((axis for axis, size in enumerate(table) if size > 1), default=-1)
        return math.prod(table) if table[: last + 1] == self.shape[: last + 1] else None

    def table(self, name: str, dtype: str | None) -> str:
        """As code, as wide as x."""
        return converted(name, self.table_dtype, dtype) + ".tile(2)" * self.has_half_tables


def rotation_of(step: Bound, s: Draft, place: int = 0) -> Rotation:
    """A kernel that rotates both q and k has k at `place` 1."""
    if step.inner:
        if step.words.isdisjoint(ROTARY.split()):
            s.refuse("the RoPE is not one that npu_rotary_mul takes")
        return _in_pairs(step.inner, s) if step.inner.has("term") else _by_rotate_half(step.inner, s)
    if step.words.isdisjoint((*ROTARY.split(), "interleaverope", "applyrotaryposemb")):
        return Rotation()
    pairing = _MODES.get(step.argument("rotary_mode", default="half"))
    if "interleaverope" in step.words:
        pairing = Pairing.EVENS_FIRST
    if not (call := call_of(step)):
        at = 2 if "applyrotaryposemb" in step.words else 1
        shapes = [each.shape for each in step.inputs or ()]
        if len(shapes) <= at:
            return Rotation(pairing)
        return Rotation(pairing, shapes[place], shapes[at], step.dtype, step.read(at).dtype)
    if call.tensor("rotate") or step.argument("rotary_mode") not in (None, *_MODES):
        s.refuse("the RoPE pairs neither halves nor neighbours")
    source = call.tensor("key") if place else call.tensor("self", "x", "query")
    tensors = _all_of(source, call.tensor("r1", "cos"), call.tensor("r2", "sin"), call.result(place))
    return _as_recorded(pairing, tensors) if tensors else Rotation(pairing)


def _all_of(
    x: RecordedTensor | None, cos: RecordedTensor | None, sin: RecordedTensor | None, y: RecordedTensor | None
) -> RotatedTensors | None:
    return RotatedTensors(x, cos, sin, y) if x and cos and sin and y and x.shape and cos.shape else None


def _as_recorded(pairing: Pairing | None, tensors: RotatedTensors, has_half_tables: bool = False) -> Rotation:
    x, cos, _, y = tensors
    table_dtype = cos.held_dtype or cos.view.dtype
    return Rotation(pairing, x.shape, cos.shape, y.view.dtype, table_dtype, has_half_tables, tensors)


def _require_forwards(is_backwards: bool | None, s: Draft) -> None:
    if is_backwards:
        s.refuse("the RoPE turns the other way")
    if is_backwards is None:
        s.condition("the RoPE must give x1 * cos - x2 * sin first; if it turns the other way, pass -sin")


def _by_rotate_half(m: Operands, s: Draft) -> Rotation:
    turned, shape = m["turned"], m["result"].shape
    pairing = None
    if turned.shape and shape:
        pairs_neighbours = turned.recorded.joins_as_neighbours if turned.recorded else turned.shape[-1] == 2
        if not pairs_neighbours and turned.shape[-1] != shape[-1]:
            s.refuse("each group of a head turns on its own")
        pairing = Pairing.NEIGHBOURS if pairs_neighbours else Pairing.HALVES
    _require_forwards(negates_the_first(m, s, pairing is Pairing.NEIGHBOURS), s)
    if tensors := _all_of(*(m[name].seen for name in ("x", "cos", "sin", "result"))):
        return _as_recorded(pairing, tensors)
    return Rotation(pairing, shape, m["cos"].shape, m["result"].dtype, m["cos"].dtype)


def _in_pairs(m: Operands, s: Draft) -> Rotation:
    if not m.has("joined"):
        s.refuse("the RoPE writes its result piece by piece")
    found, term = recorded_pairs(m, s), m["term"]
    _require_forwards(found and found[3], s)
    if not (found and (tensors := _all_of(found[0].whole, found[1], found[2], m["result"].seen))):
        table = min(term.inputs or (), key=lambda each: each.elements or 0, default=None)
        shape = term.shape and (*term.shape[:-1], 2 * term.shape[-1])
        return Rotation(None, shape, table and table.shape, m["result"].dtype, table and table.dtype, True)
    if term.shape and term.shape[-1] == 1:
        s.refuse("the RoPE keeps its pairs on an axis of their own")
    join = m["joined"].recorded
    writes_neighbours = bool(join and join.joins_as_neighbours)
    if found[0].interleaved:
        return _as_recorded(Pairing.NEIGHBOURS if writes_neighbours else Pairing.EVENS_FIRST, tensors, True)
    if writes_neighbours:
        s.refuse("the RoPE pairs halves and then interleaves them")
    return _as_recorded(Pairing.HALVES, tensors, True)


def with_its_swap(rotation: Rotation, s: Draft) -> Rotation:
    """Takes in the copy by which a model moves the even columns first, before it rotates halves."""
    if not rotation.recorded or rotation.pairing is not Pairing.HALVES:
        return rotation
    x = rotation.recorded.x
    source, width = x.before_copies(), x.shape[-1]
    if source.shape[-2:] != (2, width // 2) or source.view.strides[-1] != 2 * source.view.strides[-2]:
        return rotation
    step = source.view.strides[-2]
    before = source.viewed((*source.shape[:-2], width), (*source.view.strides[:-2], step))
    if not holds(source, x):
        s.refuse("the RoPE reads its columns in another order")
    return rotation._replace(pairing=Pairing.EVENS_FIRST, recorded=rotation.recorded._replace(x=before))


def require_halves_after_the_swap(rotation: Rotation, s: Draft) -> None:
    """Without a recording, where a kernel seems to move the even columns first."""
    if rotation.pairing not in (None, Pairing.HALVES):
        require_pairing(rotation, Pairing.EVENS_FIRST, s)
    s.condition("the code must move a head's even columns first, and then pair its two halves")


def require_pairing(rotation: Rotation, wanted: Pairing, s: Draft) -> None:
    if rotation.pairing is None:
        s.condition(f"the call {wanted.value}, so the model's RoPE must do the same")
    elif rotation.pairing is not wanted:
        s.refuse(f"it {wanted.value}, and the model's RoPE {rotation.pairing.value}")


def token_tables(rotation: Rotation, tokens: int, s: Draft) -> list[RecordedTensor]:
    """The recorded cos and sin, each with a row for each token, which all of that token's heads share."""
    if not rotation.recorded:
        return []
    x, *tables, _ = rotation.recorded
    leading = x.shape[:-1]
    axes = next((at for at in range(len(leading), -1, -1) if math.prod(leading[:at]) == tokens), None)
    found = []
    for table in tables:
        steps = [stride * (size > 1) for size, stride in zip(table.shape, table.view.strides, strict=False)]
        strides = ([0] * len(x.shape) + steps)[-len(x.shape) :]
        if axes is None or any(strides[axes:-1]):
            s.refuse("it takes tokens before heads, and one angle for all of a token's heads")
        rows = table.viewed((*leading[:axes], table.shape[-1]), (*strides[:axes], strides[-1]))
        found.append(rows.reshaped(tokens, table.shape[-1]))
    return found
