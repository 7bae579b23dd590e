"""Rotary position embedding, half-split, interleaved or partial, and its backward pass."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    Strided,
    UnrecordedError,
    caveat,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, VIEWS, Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Expr,
    Op,
    Value,
    add,
    among,
    either,
    maybe,
    mul,
    of_three,
    op,
    part_of,
    scale,
    sub,
)

_X, _COS, _SIN = Value("x"), Value("cos"), Value("sin")
_HALF = part_of(_X).named("half")


def _rotation(half: Expr, other_half: Expr) -> Expr:
    """x * cos + rotate_half(x) * sin"""
    turned = among("concat", either(op("neg", half).named("negated"), scale(half)), other_half).named(
        "turned"
    )
    return add(mul(_X, _COS).named("straight"), mul(turned, _SIN))


def _term(half: str, table: str) -> Op:
    return mul(maybe(part_of, Value(half)), maybe(part_of, Value(table)))


# (x1 * cos - x2 * sin, x1 * sin + x2 * cos), joined or written into every other element of the result.
_FIRST_TERM = _term("x", "cos").named("term")
_REAL = either(
    sub(_FIRST_TERM, _term("x2", "sin")),
    add(_FIRST_TERM, mul(maybe(part_of, Value("x2")), op("neg", maybe(part_of, _SIN)))),
)
_IMAGINARY = add(_term("x", "sin"), _term("x2", "cos"))
_PAIRWISE = either(
    among("concat", _REAL, _IMAGINARY).named("joined"),
    among("viewcopy", among("viewcopy", _REAL), _IMAGINARY),
    among("viewcopy", among("viewcopy", _IMAGINARY), _REAL),
)


def _is_rotation(m: Operands) -> bool:
    if m.has("term"):
        return m.size("result") >= 2 * m.size("term") and m.shape("cos") == m.shape("sin")
    return (
        m.size("straight") == m.size("result") == m.size("turned") == 2 * m.size("half")
        and m.shape("cos") == m.shape("sin")
        and m.width("cos") == m.width("result")
    )


def _head_size(m: Operands) -> int:
    return 2 * m.width("term") if m.has("term") else m.width("result")


def _join(m: Operands) -> str | None:
    return next((name for name in ("turned", "joined") if m.has(name)), None)


def _writes_neighbours(m: Operands) -> bool:
    return (join := _join(m)) is not None and m.width(join) == 2


def _recorded_half(m: Operands) -> Strided | None:
    """How the code takes one half of x. A copy of that half does not show it."""
    recorded, join = m.recorded("term") or m.recorded("negated"), m.recorded(_join(m) or "")
    if not recorded or (join and join.joins_as_neighbours != _writes_neighbours(m)):  # other code
        return None
    half = max(recorded.inputs, key=lambda each: (each.elements, each.step))
    return None if half.part_of is None else half


def _negation(m: Operands) -> tuple[bool, bool] | None:
    """Whether the negated half is the second of x, and whether it is joined first. It takes a recording."""
    negated, join = _recorded_half(m) if m.has("negated") else None, m.recorded("turned")
    if not (negated and join):
        return None
    others = [(at, each) for at, each in enumerate(join.inputs) if each.part_of == negated.part_of]
    return (negated.offset > others[0][1].offset, others[0][0] == 1) if len(others) == 1 else None


def _turns_backwards(m: Operands) -> bool | None:
    """cat(x2, -x1)"""
    negation = _negation(m)
    return None if negation is None else not negation[0]


def _is_interleaved(m: Operands) -> bool:
    return half.step == 2 if (half := _recorded_half(m)) else _writes_neighbours(m)


def _changes_layout(m: Operands) -> bool:
    """It reads neighbours and writes halves, or the reverse."""
    return bool(_join(m) and _recorded_half(m)) and _is_interleaved(m) != _writes_neighbours(m)


def _swaps_each_pair(m: Operands) -> bool:
    is_mirrored = _negation(m) in ((True, False), (False, True))
    return not (is_mirrored or (m.has("turned") and _changes_layout(m)))


def _turns_groups(m: Operands) -> bool:
    """As axial RoPE does, with one group for the rows of an image and one for its columns."""
    try:
        return m.has("turned") and 2 < 2 * m.width("half") == m.width("turned") < m.width("result")
    except UnrecordedError:
        return False


def _is_partial(m: Operands) -> bool:
    return m.has("half", "@slice") and (m.inputs("half")[0].elements or 0) > m.size("result")


def _few_broadcast_rows(m: Operands) -> bool:
    """The table is broadcast over the batch and the heads."""
    name = "term" if m.has("term") else "result"
    table = min(m.inputs("term"), key=lambda t: t.elements or 0).shape if m.has("term") else m.shape("cos")
    sizes = zip(reversed(m.shape(name)), reversed(table or ()), strict=False)
    return all(size < 1000 for size, in_table in sizes if in_table == 1)


ROPE = Motif(
    "RoPE",
    # A half is a kernel only where the next operator cannot read a strided view.
    (
        _rotation(_HALF, part_of(_X)),
        _rotation(either(_HALF, Value("half")), either(part_of(_X), ANY)),
        _PAIRWISE,
    ),
    _is_rotation,
    through=VIEWS,
    distinctive=True,
    becomes="RotaryPositionEmbedding",
    takes=("x", "cos", "sin"),
    hazards=("half-split and interleaved rotation are different operators",),
)
_SMALL_HEAD = Need(
    lambda m: _head_size(m) < 896, "the head size must be even and under 896", "the head size is 896 or more"
)
_INTERLEAVE = ('"half"', '"interleave"')
_ROPE = ReadyMade(
    "RotaryPositionEmbedding",
    ROPE,
    (
        _SMALL_HEAD,
        Need(_few_broadcast_rows, "the batch and the number of heads must each be under 1,000"),
        Need(_swaps_each_pair, "", "its halves are joined in an order that is no rotation"),
        caveat(
            "the code writes the pairs in another layout than it reads them, and the call does not: "
            "change the queries, the keys and any cached keys together",
            lambda m: m.has("joined") and bool(_recorded_half(m)) and _changes_layout(m),
        ),
        caveat("each group of a head turns on its own: call it once for each group", _turns_groups),
        caveat('the pairs are interleaved: pass rotary_mode="interleave"', _is_interleaved, _INTERLEAVE),
        caveat(
            'pass rotary_mode="interleave" if the code pairs neighbours (x[..., 0::2]), and "half" if halves',
            lambda m: m.has("term") and not m.has("joined") and not _recorded_half(m),
        ),
        caveat(
            "the code turns the other way: pass -sin",
            lambda m: bool(_turns_backwards(m)),
            ("cos, sin,", "cos, -sin,"),
        ),
        caveat(
            "the call gives x1 * cos - x2 * sin first: if the code turns the other way, pass -sin",
            lambda m: _turns_backwards(m) is None,
        ),
        caveat("repeat cos and sin to the full head size", lambda m: m.has("term")),
        caveat("x is part of a larger tensor: pass that part alone, and keep the rest as it is", _is_partial),
        caveat("x, cos and sin must have one dtype", lambda m: m.dtype("x") != m.dtype("cos")),
    ),
    "torch_npu.npu_rotary_mul",
    chips("A3 A2 310P 910A"),
    backward=True,
    snippet="# x is 4-D, and cos and sin broadcast over its heads\n"
    'y = torch_npu.npu_rotary_mul(x, cos, sin, rotary_mode="half")',
)

# The gradient of a slice is that slice written into zeros.
_BY_SIN = mul(_X, _SIN).named("by_sin")


def _padded(half: Expr) -> Expr:
    return either(op("viewcopy", op("zeroslike fill"), half), among("stridedslicegrad pad", half))


ROPE_BACKWARD = Motif(
    "RoPE backward",
    (
        of_three(
            add,
            _padded(op("neg", part_of(_BY_SIN)).named("half")),
            _padded(part_of(_BY_SIN)),
            mul(_X, _COS),
        ),
    ),
    lambda m: m.size("x") == m.size("result") == 2 * m.size("half") and m.shape("cos") == m.shape("sin"),
    through=LAYOUTS,
    distinctive=True,
    becomes="RotaryPositionEmbeddingGrad",
    is_backward=True,
)

ENTRIES = (_ROPE, replace(_ROPE, motif=ROPE_BACKWARD, needs=(_SMALL_HEAD,)))
