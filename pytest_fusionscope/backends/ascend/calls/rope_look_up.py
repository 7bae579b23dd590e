"""The RoPE of q and k together with the look-up of their angles, as vLLM writes it."""

from __future__ import annotations

import math

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rope_fusions import around, q_and_k, serving
from pytest_fusionscope.backends.ascend.calls.rotations import (
    ROTARY,
    Pairing,
    Rotation,
    token_tables,
)
from pytest_fusionscope.catalogue.motifs.tracing import (
    call_of,
    column,
    holds,
)
from pytest_fusionscope.catalogue.operands import (
    INFERENCE_ONLY,
    Operands,
    caveat,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import chips
from pytest_fusionscope.catalogue.snippets import Draft, called, converted
from pytest_fusionscope.catalogue.structure import Value, maybe, op, part_of

_GATHERED = (maybe(part_of, op("@gather", Value("table")).named("rows")),) * 2
_TOKENS_FIRST = "it takes tokens before heads, and one angle for all of a token's heads"


def _looked_up(m: Operands, s: Draft, rotations: tuple[Rotation, ...], tokens: int) -> str | None:
    """Binds `table` and `positions`, and returns the table's dtype."""
    if not (call := call_of(m["rows"])):
        shapes = m["table"].shape, rotations[0].table_shape
        if shapes[0] and shapes[1] and shapes[0][1:] != (2 * shapes[1][-1],):
            s.refuse("a row of the table is not cos and then sin")
        s.condition(
            "table must have a row for each position, with cos in its first half and sin in its second"
        )
        return m["table"].dtype
    table, rows = call.tensor("self", "weight"), call.result()
    indices = [each for each in call.inputs if each.view.argument in ("index", "indices")]
    is_by_row = call.name in ("index", "index_select", "embedding") and call.argument("dim") in (None, 0, -2)
    if not (is_by_row and table and rows and len(indices) == 1 and not indices[0].view.item):
        s.refuse("the look-up is not of whole rows")
    if len(table.shape) != 2 or math.prod(indices[0].shape) != tokens:
        s.refuse("the look-up is not of one row for each token")
    width = table.shape[1]
    for rotation in rotations:
        for start, half in zip((0, width // 2), token_tables(rotation, tokens, s), strict=False):
            if 2 * half.shape[-1] != width or not holds(half, rows, column(start, width // 2, width)):
                s.refuse("a row of the table is not cos and then sin")
    if table.before_copies().view.writers:
        s.refuse("the table is computed in the step")
    s.take("table", table.before_copies())
    s.take("positions", indices[0])
    return table.before_copies().view.dtype


def _halved(table: str, mode: str | None) -> str:
    """The statement that keeps one of each angle's two columns."""
    by_mode = {
        "half": f"cos_sin_cache = torch.cat({table}.chunk(4, dim=1)[::2], dim=1)",
        "interleave": f"cos_sin_cache = {table}[:, ::2].contiguous()",
    }
    return (
        by_mode[mode]
        if mode
        else 'if rotary_mode == "half":\n    {half}\nelse:\n    {interleave}'.format(**by_mode)
    )


def _mrope(m: Operands, s: Draft) -> str:
    q, k = q_and_k(m, s)
    if q.shape and q.table_shape and k.shape and (q.tokens is None or q.tokens != k.tokens):
        s.refuse(_TOKENS_FIRST)
    if not q.shape:
        s.condition("q and k must be [tokens, heads, size], and the size a multiple of 32")
    elif q.shape[-1] % (multiple := 16 if m["result"].dtype == "FLOAT" else 32):
        s.refuse(f"the head size is no multiple of {multiple}")
    if q.pairing is Pairing.EVENS_FIRST:
        s.refuse(f"the model's RoPE {q.pairing.value}")
    known = q.pairing and ("half" if q.pairing is Pairing.HALVES else "interleave")
    mode = s.number("rotary_mode", known, '"half" if the RoPE pairs halves, and "interleave" if neighbours')
    table = converted("table", _looked_up(m, s, (q, k), q.tokens or 1), q.dtype)
    s.once("# A row has each angle's cos, and then each angle's sin.")
    if q.has_half_tables:
        s.once(f"cos_sin_cache = {table}.contiguous()")
    else:
        s.condition("cos and sin must hold each angle twice, once for each element of its pair")
        s.once(_halved(table, known))
        if known and q.shape:
            s.twice["table"] = q.shape[-1] // 2 if known == "half" else 1
    if q.has_half_tables and known is None:
        s.condition("the RoPE must leave each pair where it was")
    call = called(
        "torch_npu.npu_mrope",
        "positions.flatten()",
        "*rows",
        "cos_sin_cache",
        "q.shape[-1]",
        rotary_mode=mode,
    )
    return (
        "rows = [each.reshape(positions.numel(), -1) for each in (q, k)]\n"
        f"q_rows, k_rows = {call}\n"
        "q, k = q_rows.view(q.shape), k_rows.view(k.shape)"
    )


ROPE_WITH_LOOK_UP = serving(
    "RopeWithSinCosCache",
    around(
        "table+RoPE of q and k",
        (op(ROTARY, Value("k"), *_GATHERED).named("second"),),
        lambda m: m.width("first") == m.width("second"),
        beside=(op(ROTARY, Value("q"), *_GATHERED).named("first"),),
    ),
    (
        INFERENCE_ONLY,
        floating("result"),
        caveat("nothing else may read the rows that are looked up", lambda m: not m["rows"].recorded),
    ),
    "torch_npu.npu_mrope",
    chips("A3 A2"),
    write=_mrope,
    since=release("7.0.0"),
)
