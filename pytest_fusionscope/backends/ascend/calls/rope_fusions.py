"""RoPE operators that take in a second RoPE, or the reordering of a head."""

from __future__ import annotations

import math
from functools import partial

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rotations import (
    ROTARY,
    Pairing,
    Rotation,
    require_halves_after_the_swap,
    require_pairing,
    rotation_of,
    with_its_swap,
)
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.tracing import (
    is_equal,
    may_be_overwritten,
    require_nothing_lost,
)
from pytest_fusionscope.catalogue.operands import (
    INFERENCE_ONLY,
    Need,
    Operands,
    floating,
    half_precision,
    no_bf16_on_310p,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import Value, op

_COS, _SIN = Value("cos"), Value("sin")


def q_and_k(m: Operands, s: Draft) -> tuple[Rotation, Rotation]:
    """Binds both, before and after. The one with more heads is q."""
    both = [rotation_of(step, s) for step in m.steps if step.name in ("first", "second")]
    q, k = sorted(both, key=lambda each: -math.prod(each.shape or ()))
    if q.dtype != k.dtype and q.dtype and k.dtype and bool(q.recorded) == bool(k.recorded):
        s.refuse("q and k differ in dtype")
    if q.pairing and k.pairing and q.pairing is not k.pairing:
        s.refuse("q and k are paired differently")
    if q.recorded and k.recorded:
        if not all(map(is_equal, q.recorded[1:3], k.recorded[1:3])):
            s.refuse("q and k are rotated by different tables")
        require_nothing_lost(m, s, q.recorded.y, k.recorded.y)
    for name, rotation in (("q", q), ("k", k)):
        if rotation.recorded:
            s.take(name, rotation.recorded.x)
            s.give(name, rotation.recorded.y)
    return q, k


def _padded(shape: tuple[int, ...] | None) -> tuple[int, ...]:
    return (1,) * (4 - len(shape or ())) + (shape or ())


def _in_front(shape: tuple[int, ...] | None) -> str:
    """The index that makes it 4-D."""
    return f"[{', '.join(['None'] * (4 - len(shape)))}]" if shape and len(shape) < 4 else ""


def _axis_of_heads(s: Draft, first_choice: int, *rotations: Rotation) -> int:
    """Of the 4-D tensors: 1 or 2. The tables are shared along it, and q and k differ along no other."""
    if not all(each.shape and each.table_shape for each in rotations):
        return first_choice
    shapes = [_padded(each.shape) for each in rotations]
    tables = [_padded(each.table_shape) for each in rotations]
    for axis in (first_choice, 3 - first_choice) if all(len(each) == 4 for each in shapes + tables) else ():
        others = {shape[:axis] + shape[axis + 1 :] for shape in shapes}
        if len(others) == 1 and all(table[axis] == 1 for table in tables):
            return axis
    s.refuse("its tables must be shared by the heads, and these must be the second or third axis")


def _take_tables(rotation: Rotation, s: Draft) -> None:
    for name, table in zip(("cos", "sin"), (rotation.recorded or ())[1:3], strict=False):
        s.take(name, table)


def _apply_rotary_pos_emb(m: Operands, s: Draft) -> str:
    q, k = q_and_k(m, s)
    require_pairing(q, Pairing.HALVES, s)
    _take_tables(q, s)
    swap = ".transpose(1, 2)" * (_axis_of_heads(s, 2, q, k) == 1)
    if not (q.shape and q.table_shape):
        s.condition("q and k must be [batch, tokens, heads, size], and cos and sin [batch, tokens, 1, size]")
    elif swap and _padded(q.shape)[2] > 1:
        s.condition("it takes tokens before heads: unless q and k lie so in memory, copies take the gain")
    arguments = []
    for name, rotation in (("q", q), ("k", k)):
        if not rotation.recorded:
            s.condition("it overwrites q and k: pass a clone of one that is read again unrotated")
        is_needed = rotation.recorded and not may_be_overwritten(m, rotation.recorded.x)
        arguments.append(name + ".clone()" * bool(is_needed) + _in_front(rotation.shape) + swap)
    if q.recorded and k.recorded and q.recorded.x.is_same(k.recorded.x):
        s.refuse("q and k are one tensor")
    table = q.table("each", q.dtype) + _in_front(q.table_shape) + swap
    lines = [f"q, k = {', '.join(arguments)}"] if arguments != ["q", "k"] else []
    lines += [
        f"tables = [{table}.expand(*q.shape[:2], 1, -1) for each in (cos, sin)]",
        'q, k = torch_npu.npu_apply_rotary_pos_emb(q, k, *tables, layout="BSND")  # in place',
    ]
    back = [
        name + swap + "[0]" * (4 - len(each.shape or _padded(None))) for name, each in (("q", q), ("k", k))
    ]
    return "\n".join([*lines, f"q, k = {', '.join(back)}"] if back != ["q", "k"] else lines)


def _interleave_rope(m: Operands, s: Draft) -> str:
    rotation = with_its_swap(rotation_of(m["rope"], s), s)
    if rotation.has_half_tables:
        s.refuse("its tables are half as wide as x")
    if rotation.recorded:
        require_pairing(rotation, Pairing.EVENS_FIRST, s)
        s.take("x", rotation.recorded.x.reshaped(*rotation.shape or ()))
        s.give("y", rotation.recorded.y)
        _take_tables(rotation, s)
    else:
        require_halves_after_the_swap(rotation, s)
    if not (rotation.shape and rotation.table_shape):
        s.condition("x must be [batch, heads, tokens, 64], and cos and sin [batch, 1, tokens, 64]")
    comment = "# x is as it was before its even columns were moved to the front.\n"
    table, front = rotation.table("each", rotation.dtype), _in_front(rotation.shape)
    if _axis_of_heads(s, 1, rotation) == 1 and not front:
        x, tables = "x", f"{table}{_in_front(rotation.table_shape)}.expand(len(x), 1, -1, -1)"
    elif _axis_of_heads(s, 2, rotation) == 2:
        comment += "# It takes heads before tokens, so each token counts as a batch of one.\n"
        x, tables = (
            "x.reshape(-1, x.shape[-2], 1, 64)",
            f"{table}.expand_as(x[..., :1, :]).reshape(-1, 1, 1, 64)",
        )
    else:
        x, tables = f"x{front}", table + _in_front(rotation.table_shape)
    return (
        f"{comment}tables = [{tables}.contiguous() for each in (cos, sin)]\n"
        f"y = torch_npu.npu_interleave_rope({x}.contiguous(), *tables)" + "\ny = y.view(x.shape)" * (x != "x")
    )


def _are_kernels_of_one_width(m: Operands) -> bool:
    """A decomposed RoPE is offered as RotaryPositionEmbedding first."""
    is_rejoined = m.has("first", "rejoined") or m.has("second", "rejoined")
    return not is_rejoined and m.width("q") == m.width("k")


def _takes_its_head_size(m: Operands) -> bool:
    return m.width("result") in (64, 128) or (m.chips == (Chip.ASCEND_950,) and m.width("result") <= 1024)


# Each of these replaces smaller operators that are easier to adopt, so it is offered beside them.
around = partial(Motif, through=LAYOUTS, distinctive=True, is_alternative=True)
serving = partial(ReadyMade, backward=False, follows_views=True, follows_rows=True)

ENTRIES = (
    serving(
        "InterleaveRope",
        around(
            "de-interleave+RoPE",
            # One AsStrided may both cut x from a wider head and reorder it.
            (op(ROTARY, op("transpose asstrided").named("swap")).named("rope"),),
            lambda m: m.shape("swap")[-2:] == (2, m.width("result") // 2) and m.width("result") > 2,
        ),
        (
            Need(lambda m: m.width("result") == 64, "the head size must be 64", "the head size is not 64"),
            half_precision("rope"),
        ),
        "torch_npu.npu_interleave_rope",
        chips("A3 A2"),
        write=_interleave_rope,
        since=release("7.0.0"),
    ),
    serving(
        "ApplyRotaryPosEmb",
        around(
            "RoPE of q and k",
            (op(ROTARY, Value("k"), _COS, _SIN).named("second"),),
            _are_kernels_of_one_width,
            beside=(op(ROTARY, Value("q"), _COS, _SIN).named("first"),),
            distinctive=False,
        ),
        (
            INFERENCE_ONLY,
            Need(_takes_its_head_size, "the head size must be 64 or 128", "the head size is not 64 or 128"),
            floating("second"),
            no_bf16_on_310p("second"),
        ),
        "torch_npu.npu_apply_rotary_pos_emb",
        chips("950 A3 A2 310P"),
        write=_apply_rotary_pos_emb,
        since=release("6.0.0"),
    ),
)
