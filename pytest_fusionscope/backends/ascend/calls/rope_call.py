"""The call for a RoPE that is written out: which elements pair up, and which way they turn."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import Halves, RecordedTensor, halves_of
from pytest_fusionscope.catalogue.snippets import Draft, converted

_NO_ROTATION = "its halves are joined in an order that is no rotation"
_FORWARDS = "the code must give x1 * cos - x2 * sin first; if it turns the other way, pass -sin"
# The axes of a 4-D x over which the operator broadcasts a table.
_INTERLEAVED_BROADCASTS = ({0, 1}, {0, 2}, {1, 2})
_HALF_BROADCASTS = (*_INTERLEAVED_BROADCASTS, {1}, {2}, set[int]())
_MOST_BROADCAST = 1000
_HALF_MODE_ONLY = frozenset({Chip.ASCEND_310P, Chip.ASCEND_910A})


class _Rotation(NamedTuple):
    """Shapes are None where the capture has none. Their last axis is not used."""

    x_shape: tuple[int, ...] | None
    table_shape: tuple[int, ...] | None
    # The dtypes of x, cos and sin.
    dtypes: tuple[str | None, ...]
    # None if it is not known.
    is_backwards: bool | None


def write_rope(m: Operands, s: Draft) -> str:
    return _pairwise(m, s) if m.has("term") else _by_rotate_half(m, s)


def write_partial_rope(m: Operands, s: Draft) -> str:
    rope = m["rope"].inner
    assert rope
    s.take_values(rope)
    code = write_rope(rope, s)
    s.take("rest", m["join"].read(1))
    s.give("y", m["result"])
    return (
        "# x is the part of each head that turns, and rest the other. Cutting and joining them stays.\n"
        f"{code}\ny = torch.cat((y, rest), dim=-1)"
    )


def _call(m: Operands, s: Draft, rotation: _Rotation, mode: str, tables: str = "{}") -> str:
    """`tables` makes a table as wide as x."""
    dtype, rank = m["result"].dtype, len(rotation.x_shape or (1,) * 4)
    if reason := _refusal(m, rotation, mode):
        s.refuse(reason)
    if rotation.x_shape is None:
        s.condition("x, cos and sin must be 4-D: add axes of 1 in front")
    if rotation.is_backwards is None:
        s.condition(_FORWARDS)
    x = converted("x", rotation.dtypes[0], dtype) + _axes(4 - rank)
    cos, sin = (
        tables.format(converted(name, has, dtype)) + _axes(4 - len(rotation.table_shape or (1,) * 4))
        for name, has in zip(("cos", "sin"), rotation.dtypes[1:], strict=True)
    )
    sin = f"-{sin}" if rotation.is_backwards else sin
    s.needs_release(release("7.0.0"))  # for rotary_mode
    return f'torch_npu.npu_rotary_mul({x}, {cos}, {sin}, rotary_mode="{mode}")' + "[0]" * (4 - rank)


def _axes(count: int) -> str:
    return f"[{', '.join(['None'] * count)}]" if count > 0 else ""


def _refusal(m: Operands, rotation: _Rotation, mode: str) -> str | None:
    if m.chips and _HALF_MODE_ONLY.issuperset(m.chips) and (mode != "half" or head_size(m) != 128):
        return "a 310P or a 910A takes only halves of a head of 128"
    if rotation.x_shape is None or rotation.table_shape is None:
        return None
    if max(len(rotation.x_shape), len(rotation.table_shape)) > 4:
        return "x has more than four axes"
    x, table = ((1,) * (4 - len(shape)) + shape for shape in (rotation.x_shape, rotation.table_shape))
    spread = {axis for axis in range(3) if table[axis] == 1 < x[axis]}
    varying = {axis for axis in range(3) if table[axis] > 1}
    layouts = _HALF_BROADCASTS if mode == "half" else _INTERLEAVED_BROADCASTS
    if not any(spread <= axes and varying.isdisjoint(axes) for axes in layouts):
        return f"its {mode} mode does not take tables of this shape"
    sizes = [x[axis] for axis in spread] or [1]
    if (max(sizes) if mode == "half" else math.prod(sizes)) >= _MOST_BROADCAST:
        return f"its {mode} mode takes a batch and heads of under 1,000"
    return None


def head_size(m: Operands) -> int:
    return 2 * _squeezed(m.shape("term"))[-1] if m.has("term") else m.width("result")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape


def _original(tensor: RecordedTensor | None) -> RecordedTensor | None:
    return tensor and tensor.before_copies()


def _by_rotate_half(m: Operands, s: Draft) -> str:
    """x * cos + rotate_half(x) * sin"""
    turned, result = m["turned"], m["result"].shape
    joined_width = (turned.shape or (0,))[-1]
    is_interleaved = turned.recorded.joins_as_neighbours if turned.recorded else joined_width == 2
    if turned.shape is None and not turned.recorded:
        is_interleaved = "pack" in turned.words
        s.condition('rotary_mode is "interleave" if the code pairs neighbours, and "half" if it pairs halves')
    dtypes = tuple(m[name].dtype for name in ("x", "cos", "sin"))
    rotation = _Rotation(result, m["cos"].shape, dtypes, negates_the_first(m, s, is_interleaved))
    s.take("x", m["x"], m["result"].dtype)
    s.give("y", m["result"])
    if (
        m["half"].inputs
        and (m["half"].inputs[0].elements or 0) > math.prod(result or ())
        and not turned.recorded
    ):
        s.condition(
            "x is cut from a larger tensor: pass the part that turns, and keep any rest of a head as it is"
        )
    call = _call(m, s, rotation, "interleave" if is_interleaved else "half")
    if is_interleaved or not result or not 2 < joined_width < result[-1]:
        return f"y = {call}"
    return (
        "# Each group of a head turns on its own.\n"
        f"groups = zip(*(each.split({joined_width}, dim=-1) for each in (x, cos, sin)), strict=True)\n"
        f"y = torch.cat([{call} for x, cos, sin in groups], dim=-1)"
    )


def negates_the_first(m: Operands, s: Draft, is_interleaved: bool) -> bool | None:
    """As in cat(x2, -x1). None unless a recording shows it."""
    negation, join = m["negated"] if m.has("negated") else m["scaled"], m["turned"].recorded
    if m.has("scaled") and negation.factor != -1:
        if negation.factor is not None:
            s.refuse("one half is scaled, and not negated")
        s.condition("the number by which one half is multiplied must be -1")
    if not (negation.recorded and join and len(join.inputs) == 2):
        return None
    place = next((at for at, each in enumerate(join.inputs) if _is_made_by(each, negation)), None)
    if place is None:
        return None
    halves = halves_of(_original(negation.recorded.inputs[0]), _original(join.inputs[1 - place]))
    if halves is None:
        return None
    # The negated half changes sides: cat(-x2, x1), or cat(x2, -x1).
    if halves.axis != -1 or halves.interleaved != is_interleaved or halves.in_order != (place == 1):
        s.refuse(_NO_ROTATION)
    x = _original(m["x"].seen)
    if x and x.view.storage == halves.whole.view.storage and not x.is_same(halves.whole):
        s.refuse("the halves that change sides are not those of x")
    return halves.in_order


def _is_made_by(tensor: RecordedTensor, maker: Bound) -> bool:
    found = tensor.before_copies().maker
    return bool(found and maker.recorded and found.index == maker.recorded.index)


def _pairwise(m: Operands, s: Draft) -> str:
    """(x1 * cos - x2 * sin, x1 * sin + x2 * cos), with tables that are half as wide as x."""
    term, joined = m["term"], m["joined"]
    writes_neighbours = not m.has("joined") or (joined.shape or (0,))[-1] == 2 or "pack" in joined.words
    # A helper may gather a table in fewer axes than the Mul reads it in, so shapes are the Mul's own.
    sides = sorted(
        zip(term.inputs or (), term.reads, strict=False), key=lambda each: -(each[0].elements or 0)
    )
    (_, half), (as_read, table) = sides if len(sides) == 2 else [(None, Bound())] * 2
    shapes = [each and _squeezed(each) for each in (term.shape, as_read and as_read.shape)]
    rotation = _Rotation(shapes[0], shapes[1], (half.dtype, table.dtype, table.dtype), None)
    s.give("y", m["result"])
    comment = "# cos and sin are half as wide as x.\n"
    if not (recorded := recorded_pairs(m, s)):
        return comment + _either_pairing(m, s, rotation, writes_neighbours)
    halves, cos, sin, is_backwards = recorded
    cos, sin = (each.reshaped(*_squeezed(each.shape)) for each in (cos, sin))
    for name, tensor in (("x", halves.whole), ("cos", cos), ("sin", sin)):
        s.take(name, tensor)
    dtypes = tuple(each.view.dtype for each in (halves.whole, cos, sin))
    rotation = _Rotation(halves.whole.shape, cos.held_shape, dtypes, is_backwards)
    s.number("pairs_neighbours", halves.interleaved, "")
    return comment + _paired(m, s, rotation, halves.interleaved, writes_neighbours)


def _paired(
    m: Operands, s: Draft, rotation: _Rotation, reads_neighbours: bool, writes_neighbours: bool
) -> str:
    if reads_neighbours:
        code = f"y = {_call(m, s, rotation, 'interleave', '{}.repeat_interleave(2, dim=-1)')}"
        reordered = "torch.cat((y[..., 0::2], y[..., 1::2]), dim=-1)"
    else:
        code = f"y = {_call(m, s, rotation, 'half', '{}.tile(2)')}"
        reordered = "torch.stack(y.chunk(2, dim=-1), dim=-1).flatten(-2)"
    if reads_neighbours == writes_neighbours:
        return code
    return (
        f"{code}\n# The model's own order. Queries, keys and cached keys may all do without this copy.\n"
        f"y = {reordered}"
    )


def _either_pairing(m: Operands, s: Draft, rotation: _Rotation, writes_neighbours: bool) -> str:
    if _refusal(m, rotation, "interleave") and not writes_neighbours:
        s.condition("the code must pair the two halves of x, and not neighbours such as x[..., 0::2]")
        return _paired(m, s, rotation, False, writes_neighbours)
    meaning = "True if the code reads x[..., 0::2] and x[..., 1::2], and False if it reads the two halves"
    test = s.number("pairs_neighbours", None, meaning)
    branches = (
        _paired(m, s, rotation, reads, writes_neighbours).replace("\n", "\n    ") for reads in (True, False)
    )
    return "if {}:\n    {}\nelse:\n    {}".format(test, *branches)


def recorded_pairs(m: Operands, s: Draft) -> tuple[Halves, RecordedTensor, RecordedTensor, bool] | None:
    """The halves of x, cos, sin, and whether it turns backwards."""
    products = [_factors(m[name]) for name in ("term", "cross", "first_by_sin", "second_by_cos")]
    if not all(products):
        return None
    found = (
        (halves, a, b, cos, sin)
        for a, cos in (products[0], products[0][::-1])
        for b, sin in (products[1], products[1][::-1])
        if (halves := halves_of(a.before_copies(), b.before_copies()))
        and halves.axis == -1
        and a.shape == m["term"].shape
    )
    if not (best := max(found, key=lambda each: each[1].view.distinct_elements, default=None)):
        s.refuse("the two terms do not read the halves of one tensor")
    halves, a, b, cos, sin = best
    imaginary = [{_identity(each) for each in pair} for pair in products[2:]]
    if any({_identity(half), _identity(table)} not in imaginary for half, table in ((a, sin), (b, cos))):
        s.refuse("its terms are not those of a rotation")
    if (is_real_first := _is_real_first(m, s)) is None:
        return None
    if is_real_first != halves.in_order:
        s.refuse(_NO_ROTATION)
    return halves, cos, sin, not halves.in_order


def _identity(tensor: RecordedTensor) -> object:
    view = tensor.before_copies().view
    return view.storage, view.offset, view.distinct_elements


def _factors(product: Bound) -> list[RecordedTensor]:
    """Of a recorded Mul, each before any negation."""
    factors = product.recorded.inputs if product.recorded else []
    return [each.maker.inputs[0] if each.maker and each.maker.name == "neg" else each for each in factors]


def _is_real_first(m: Operands, s: Draft) -> bool | None:
    """Whether the difference comes before the sum. It binds a result that is written part by part."""
    real = m["real"] if m.has("real") else m["real_by_adding"]
    if join := m["joined"].recorded:
        return _is_made_by(join.inputs[0], real)
    copies = [step.recorded for step in m.steps if "viewcopy" in step.words and step.recorded]
    if len(copies) != 2 or any(len(each.inputs) != 2 for each in copies):
        return None
    if not (written := halves_of(copies[0].result(), copies[1].result())):
        s.refuse("the two results do not fill one tensor")
    if not written.interleaved:
        s.refuse("the results are written in halves, piece by piece")
    s.give("y", written.whole)
    return _is_made_by(copies[0 if written.in_order else 1].inputs[1], real)
