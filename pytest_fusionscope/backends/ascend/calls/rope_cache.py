"""RoPE with what surrounds it when a model is served: the norms of q and k, and the KV cache."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls import rope_fusions
from pytest_fusionscope.backends.ascend.calls.cache_writes import (
    SCATTER_BOTH,
    STRIP,
    CacheWrite,
    bind_cache,
    require_whole_strips,
    slots_of,
    writes_of,
)
from pytest_fusionscope.backends.ascend.calls.latent_attention import KV_NORM_ROPE_CACHE
from pytest_fusionscope.backends.ascend.calls.latent_prologue import MLA_PROLOGUE
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rope_fusions import around, serving
from pytest_fusionscope.backends.ascend.calls.rope_look_up import ROPE_WITH_LOOK_UP
from pytest_fusionscope.backends.ascend.calls.rotations import (
    Pairing,
    require_pairing,
    rotation_of,
    token_tables,
)
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, require_one_axis
from pytest_fusionscope.catalogue.motifs.tracing import (
    call_of,
    column,
    holds,
    input_of,
    is_equal,
    is_read_later,
    require_nothing_lost,
    rows_around,
)
from pytest_fusionscope.catalogue.operands import INFERENCE_ONLY, Bound, Need, Operands, half_precision
from pytest_fusionscope.catalogue.ready_made import chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called, converted
from pytest_fusionscope.catalogue.structure import Value, among, op, part_of

_HEAD = 128
_PACKED = Value("packed")
_Q, _K = (op("rmsnorm", part_of(_PACKED)).named(name) for name in ("q_norm", "k_norm"))
_V = part_of(_PACKED)
_BOTH = among("@rope", _Q, _K).named("rope")
_K_ALONE = op("@rope", _K).named("rope")
_V_WRITE = among("@scatter", _V).named("v_write")
# Each rotated tensor before and after, for q and then for k. Empty without a recording.
_Rotated = list[tuple[RecordedTensor, RecordedTensor]]


def _from_the_table(rope: Bound, s: Draft, dtype: str | None) -> tuple[str, _Rotated]:
    """For npu_mrope, which looks its angles up itself."""
    mode, table, positions = rope.argument("rotary_mode", default="half"), rope.read(3), rope.read(0)
    if mode not in (None, "half"):
        s.refuse(f"it {Pairing.HALVES.value}, and the model's RoPE {Pairing.NEIGHBOURS.value}")
    if mode is None:
        s.condition(f"the call {Pairing.HALVES.value}, so the model's RoPE must do the same")
    if (table.shape or (_HEAD,))[-1] != _HEAD or len(positions.shape or ()) > 1:
        s.refuse("it rotates whole heads, by one position for each token")
    rotated = []
    if call := call_of(rope):
        s.take("positions", call.tensor("positions"))
        s.take("cos_sin_cache", call.tensor("cos_sin_cache"))
        pairs = ((call.tensor(name), call.result(slot)) for slot, name in enumerate(("query", "key")))
        rotated = [(x, y) for x, y in pairs if x and y]
    rows = converted("cos_sin_cache[positions]", table.dtype, dtype)
    line = f"tables = [half.tile(2) for half in {rows}.chunk(2, dim=-1)]\n"
    return f"# cos and sin, which all layers can share.\n{line}", rotated


def _as_given(m: Operands, s: Draft, dtype: str | None, tokens: int | None) -> tuple[str, _Rotated]:
    q = rotation_of(m["q_rope"] if m.has("q_rope") else m["rope"], s)
    k = rotation_of(m["rope"], s, place=not m.has("q_rope"))
    for rotation in (q, k):
        require_pairing(rotation, Pairing.HALVES, s)
        if rotation.shape and rotation.shape[-1] != _HEAD:
            s.refuse(f"it rotates whole heads of {_HEAD}")
    line = f"tables = [{k.table('each', dtype)}.contiguous() for each in (cos, sin)]\n"
    line = f"# cos and sin are [tokens, {_HEAD // (1 + k.has_half_tables)}].\n{line}"
    if not (q.recorded and k.recorded and tokens):
        s.condition("q and k must be rotated by the same cos and sin")
        return line, []
    tables = token_tables(k, tokens, s)
    if not all(map(is_equal, token_tables(q, tokens, s), tables)):
        s.refuse("q and k are rotated by different tables")
    s.take("cos", tables[0])
    s.take("sin", tables[1])
    return line, [(each.x, each.y) for each in (q.recorded, k.recorded)]


def _norms(m: Operands) -> list[Bound]:
    """That of q, and that of k. A kernel that rotates both takes q first."""
    in_order = [read for read in m["rope"].reads if read.name in ("q_norm", "k_norm")]
    names = [read.name or "" for read in in_order] if len(in_order) == 2 else ["q_norm", "k_norm"]
    return [m[name] for name in names]


def _heads(norm: Bound, tokens: int | None) -> int | None:
    return math.prod(norm.shape) // (tokens * _HEAD) if norm.shape and tokens else None


def _bind_qkv(m: Operands, s: Draft, rotated: _Rotated, keys: CacheWrite, values: CacheWrite) -> bool:
    """Checks with the recording that each tensor is the one before it. Returns whether k is read again."""
    norms = _norms(m)
    inputs = [x for norm in norms if (x := input_of(norm))]
    if not (len(rotated) == len(inputs) == 2 and keys.recorded and values.recorded and keys.tokens):
        s.condition("qkv must be [tokens, all heads * 128], with the heads of q, then those of k, then v's")
        return True
    (_, q), (_, k) = rotated
    is_chained = all(
        norm.seen and is_equal(x, norm.seen) for norm, (x, _) in zip(norms, rotated, strict=True)
    )
    if not (is_chained and is_equal(keys.recorded.rows, k)):
        s.refuse("the heads are reordered between the norm, the RoPE and the cache")
    parts = [*inputs, values.recorded.rows]
    widths = [math.prod(part.shape) // keys.tokens for part in parts]
    qkv = rows_around(parts[0], widths[0], sum(widths))
    for at, part in enumerate(parts):
        if not holds(part, qkv, column(sum(widths[:at]), widths[at], sum(widths))):
            s.refuse("a row of the projection is not q, then k, then v")
    # One kernel may write both caches into one tensor, as its second result too.
    require_nothing_lost(m, s, q, k, keys.recorded.result, values.recorded.result, m["k_write"].output(1))
    s.take("qkv", qkv)
    s.give("q", q)
    if is_needed := is_read_later(m, k):
        s.give("k", k)
    return is_needed


def _bind_caches(s: Draft, writes: list[CacheWrite], heads: int) -> None:
    require_whole_strips(writes, s)
    for name, write in zip(("k_cache", "v_cache"), writes, strict=True):
        bind_cache(name, write, s, heads, STRIP)
        if write.recorded and write.width and not write.is_nz:
            result, size = write.recorded.result, write.block_size or STRIP
            shape = (math.prod(result.shape) // (size * write.width), write.width // STRIP, size, STRIP)
            s.give(name, result.viewed(shape, (size * write.width, STRIP, write.width, 1)))
    if not writes[0].is_nz:
        s.condition(
            "it writes only NZ caches, so attention and whatever else touches them must change to that layout"
        )
        s.once(
            "# From [blocks, block size, heads, 128] to the NZ layout.\n"
            f"k_cache = k_cache.flatten(2).unflatten(2, (-1, {STRIP})).transpose(1, 2).contiguous()\n"
            f"v_cache = v_cache.flatten(2).unflatten(2, (-1, {STRIP})).transpose(1, 2).contiguous()"
        )


def _qkv(m: Operands, s: Draft) -> str:
    writes = [write for name in ("k_write", "v_write") if m.has(name) for write in writes_of(m[name], s)]
    if len(writes) != 2:
        s.refuse("it writes the values too, and no write of them was found")
    (keys, values), (q_norm, k_norm) = writes, _norms(m)
    dtype = k_norm.dtype
    if any(each.dtype and dtype and each.dtype != torch_name(dtype) for each in writes):
        s.refuse("a cache has another dtype than the projection")
    q_heads, kv_heads = _heads(q_norm, keys.tokens), _heads(k_norm, keys.tokens)
    widths = {keys.width, values.width, kv_heads and kv_heads * _HEAD} - {None}
    if len(widths) > 1 or keys.is_nz != values.is_nz:
        s.refuse("the two caches do not both hold k's heads")
    _bind_caches(s, writes, kv_heads or 1)
    if "ropewithsincoscache" in m["rope"].words and not m.has("q_rope"):
        tables, rotated = _from_the_table(m["rope"], s, dtype)
    else:
        tables, rotated = _as_given(m, s, dtype, keys.tokens)
    returns_k = _bind_qkv(m, s, rotated, keys, values)
    for norm in (q_norm, k_norm):
        require_one_axis(norm, s)
    if len({eps := epsilon(q_norm, s), epsilon(k_norm, s)}) > 1:
        s.refuse("it takes one epsilon, and the two norms differ in theirs")
    if eps.isidentifier():
        s.condition("the two norms must have one epsilon")
    lines, slots = slots_of(writes, s)
    q_count = s.number("q_heads", q_heads, "the number of q's heads on this rank")
    kv_count = s.number("kv_heads", kv_heads, "the number of k's heads on this rank")
    call = called(
        "torch_npu.npu_qkv_rms_norm_rope_cache",
        "qkv",
        norm_weight(q_norm, s, dtype, "tables[0]", name="q_weight"),
        norm_weight(k_norm, s, dtype, "tables[0]", name="k_weight"),
        f"*tables, {slots}, q, k_cache, v_cache, [len(qkv), 1, sum(heads), {_HEAD}], heads",
        epsilon=eps,
        cache_mode='"PA_NZ"',
        is_output_qkv="True" if returns_k else None,
    )
    return (
        f"{lines}{tables}heads = [{q_count}, {kv_count}, {kv_count}]\n"
        f"q = qkv.new_empty(len(qkv), heads[0] * {_HEAD})\n"
        "# It writes q and both caches in place.\n" + "_, k, _ = " * returns_k + call
    )


_QKV = serving(
    "QkvRmsNormRopeCache",
    around(
        "norms+RoPE+cache",
        (among("@scatter", _BOTH, _V).named("k_write"), among("@scatter", _BOTH).named("k_write")),
        perhaps_beside=(_V_WRITE,),
        returns=("rope", "k_write", "v_write"),
    ),
    (
        INFERENCE_ONLY,
        Need(
            lambda m: m.width("q_norm") == m.width("k_norm") == _HEAD,
            f"each norm must be over one head of {_HEAD}",
            f"the norms are not over heads of {_HEAD}",
        ),
        half_precision("k_norm"),
    ),
    "torch_npu.npu_qkv_rms_norm_rope_cache",
    chips("950 A3 A2"),
    write=_qkv,
    since=release("26.0.0"),
)
_QKV_APART = replace(
    _QKV.motif,
    forms=(among("@scatter", _K_ALONE, _V).named("k_write"), among("@scatter", _K_ALONE).named("k_write")),
    beside=(op("@rope", _Q).named("q_rope"),),
)

ENTRIES = (
    MLA_PROLOGUE,
    KV_NORM_ROPE_CACHE,
    _QKV,
    replace(_QKV, motif=_QKV_APART),
    ROPE_WITH_LOOK_UP,
    *rope_fusions.ENTRIES,
    SCATTER_BOTH,
)
