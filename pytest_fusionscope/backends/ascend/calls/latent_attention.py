"""The steps before multi-head latent attention (MLA), which end in a write to each of its two caches."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.cache_writes import (
    CacheWrite,
    bind_cache,
    slots_of,
    writes_of,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rope_fusions import around, serving
from pytest_fusionscope.backends.ascend.calls.rotations import (
    Pairing,
    Rotation,
    require_halves_after_the_swap,
    require_pairing,
    rotation_of,
    token_tables,
    with_its_swap,
)
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, require_one_axis
from pytest_fusionscope.catalogue.motifs.tracing import (
    column,
    holds,
    input_of,
    is_equal,
    is_read_later,
    require_nothing_lost,
    rows_around,
)
from pytest_fusionscope.catalogue.operands import INFERENCE_ONLY, Need, Operands, half_precision
from pytest_fusionscope.catalogue.ready_made import chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Expr, Op, Value, among, either, maybe, op, part_of

# The kernels take only DeepSeek's widths.
LATENT, ROTATED = 512, 64
KV = LATENT + ROTATED
CACHES = "# Each cache is [blocks, block size, 1, width], and is written in place.\n"


def rope_of(packed: Expr, name: str) -> Op:
    """One AsStrided may both cut the columns that turn and move the even ones first."""
    swaps = (op("transpose", part_of(packed)), op("asstrided", packed))
    source = either(*(each.named(f"{name}_swap") for each in swaps), maybe(part_of, packed))
    return op("@rope", source).named(name)


def branches(packed: Expr) -> tuple[Op, Op]:
    return (
        among("@scatter", op("rmsnorm", part_of(packed)).named("norm")).named("latent_write"),
        among("@scatter", rope_of(packed, "k_rope")).named("rope_write"),
    )


def evens_first(m: Operands, s: Draft, name: str) -> Rotation:
    """A RoPE that must pair as both of these operators do."""
    rotation = with_its_swap(rotation_of(m[name], s), s)
    is_swapped = (m[f"{name}_swap"].shape or ())[-2:] == (2, ROTATED // 2)
    if not rotation.recorded and rotation.pairing is not Pairing.EVENS_FIRST:
        if is_swapped:
            require_halves_after_the_swap(rotation, s)
            return rotation
        if rotation.shape and not rotation.has_half_tables:
            s.refuse(f"it {Pairing.EVENS_FIRST.value}, and no kernel reorders the model's columns")
    require_pairing(rotation, Pairing.EVENS_FIRST, s)
    return rotation


class Latents(NamedTuple):
    """The two branches, as both operators take them."""

    writes: list[CacheWrite]
    rotation: Rotation
    # These need a recording: the rows that the branches cut in two, and cos and sin for each token.
    kv: RecordedTensor | None
    tables: list[RecordedTensor]

    @property
    def results(self) -> list[RecordedTensor]:
        return [each.recorded.result for each in self.writes if each.recorded]

    @property
    def tables_comment(self) -> str:
        return f"cos and sin are [tokens, {ROTATED // (1 + self.rotation.has_half_tables)}]"


def latents_of(m: Operands, s: Draft, block_size: int = 1) -> Latents:
    """Binds the caches, cos and sin."""
    writes = [write for name in ("latent_write", "rope_write") for write in writes_of(m[name], s)]
    if len(writes) != 2 or any(each.is_nz for each in writes):
        s.refuse("each branch must write one cache, row by row")
    dtype = m["norm"].dtype
    for name, write, width in zip(("latent_cache", "rope_cache"), writes, (LATENT, ROTATED), strict=True):
        if write.width not in (None, width):
            s.refuse(f"the caches are not {LATENT} and {ROTATED} wide")
        if write.dtype and dtype and write.dtype != torch_name(dtype):
            s.refuse("a cache has another dtype than the projection")
        bind_cache(name, write, s, 1, block_size)
    require_one_axis(m["norm"], s)
    rotation, x, normed = evens_first(m, s, "k_rope"), input_of(m["norm"]), m["norm"].seen
    latent, turned = (each.recorded for each in writes)
    if not (rotation.recorded and x and normed and latent and turned):
        s.condition(
            f"the first {LATENT} columns of the projection must be normed, and its last {ROTATED} turn"
        )
        return Latents(writes, rotation, None, [])
    kv = rows_around(x, LATENT, KV)
    if not (
        holds(x, kv, column(0, LATENT, KV)) and holds(rotation.recorded.x, kv, column(LATENT, ROTATED, KV))
    ):
        s.refuse("the columns that turn do not follow those that are normed")
    if not (is_equal(latent.rows, normed) and is_equal(turned.rows, rotation.recorded.y)):
        s.refuse("the tokens are reordered on their way to the cache")
    tables = token_tables(rotation, kv.shape[0], s)
    s.take("cos", tables[0])
    s.take("sin", tables[1])
    return Latents(writes, rotation, kv, tables)


def _kv_norm_rope_cache(m: Operands, s: Draft) -> str:
    found, norm = latents_of(m, s), m["norm"]
    returns = True
    if found.kv and found.rotation.recorded and norm.seen:
        results = {"k_rope": found.rotation.recorded.y, "latent": norm.seen}
        require_nothing_lost(m, s, *results.values(), *found.results)
        s.take("kv", found.kv)
        returns = any(is_read_later(m, each) for each in results.values())
        for name, result in results.items() if returns else ():
            s.give(name, result)
    lines, slots = slots_of(found.writes, s)
    call = called(
        "torch_npu.npu_kv_rmsnorm_rope_cache",
        "kv[:, None, None]",
        norm_weight(norm, s, norm.dtype, "latent_cache"),
        f"*tables, {slots}, rope_cache, latent_cache",
        epsilon=epsilon(norm, s),
        cache_mode='"PA"',
        is_output_kv="True" if returns else None,
    )
    return (
        f"# kv is [tokens, {KV}], and {found.tables_comment}.\n{CACHES}{lines}"
        f"tables = [{found.rotation.table('each', norm.dtype)}[:, None, None] for each in (cos, sin)]\n"
        + "_, _, k_rope, latent = " * returns
        + call
    )


WIDTHS = Need(
    lambda m: (m.width("norm"), m.width("k_rope")) == (LATENT, ROTATED),
    f"the latent must be {LATENT} wide, and the part that turns {ROTATED}",
    f"the latent is not {LATENT} wide, or the part that turns is not {ROTATED}",
)
_KV_BRANCHES = branches(Value("packed"))
KV_NORM_ROPE_CACHE = serving(
    "KvRmsNormRopeCache",
    around("norm+RoPE+cache", _KV_BRANCHES[:1], beside=_KV_BRANCHES[1:]),
    (INFERENCE_ONLY, WIDTHS, half_precision("norm")),
    "torch_npu.npu_kv_rmsnorm_rope_cache",
    chips("A3 A2"),
    write=_kv_norm_rope_cache,
    since=release("7.0.0"),
)
