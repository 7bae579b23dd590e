"""A write into a paged KV cache, as the calls that hold one need it: the cache, the slots and the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.tensors import Tensor, torch_name
from pytest_fusionscope.catalogue.motifs.tracing import call_of, is_equal
from pytest_fusionscope.catalogue.operands import INFERENCE_ONLY, Bound, Operands
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Op, Value, among

# In the NZ layout a block is cut into strips of so many halves, as [blocks, strips, block size, strip].
STRIP = 16
_INDICES = frozenset({"INT32", "INT64"})
_WRITES_BOTH = frozenset({"scatterpakvcache", "reshapeandcachend", "reshapeandcache"})
_AS_A_LIST = "# Pass a cache that is one list of slots as cache.view(-1, 1, heads, size).\n"
_NOT_PAGED = "the cache is not paged: a token's row is not at one slot"


class WrittenTensors(NamedTuple):
    cache: RecordedTensor
    # The slots, or the blocks and the offsets in them.
    indices: tuple[RecordedTensor, ...]
    rows: RecordedTensor
    result: RecordedTensor


class CacheWrite(NamedTuple):
    """What the capture does not show is None."""

    # The shape of what one slot holds.
    row: tuple[int, ...] | None = None
    tokens: int | None = None
    dtype: str | None = None
    # None too where the code views the cache as a list of slots.
    block_size: int | None = None
    is_nz: bool = False
    recorded: WrittenTensors | None = None

    @property
    def width(self) -> int | None:
        return math.prod(self.row) if self.row else None


def writes_of(step: Bound, s: Draft) -> list[CacheWrite]:
    """Of a scatter. One that takes both keys and values has two, the keys' first."""
    call, writes_both = call_of(step), not step.words.isdisjoint(_WRITES_BOTH)
    if call:
        found = _both_as_recorded(call, s) if writes_both else [_as_recorded(call, s)]
        for each in found:
            if not each.cache.view.is_contiguous:
                s.refuse("a cache is not contiguous")
            if each.result.view.storage != each.cache.view.storage:
                s.refuse("the code writes into a copy of the cache")
        described = [_write(each.cache.shape, each.rows.shape, _tokens(each), s) for each in found]
        return [
            write._replace(dtype=torch_name(each.cache.view.dtype), recorded=each)
            for write, each in zip(described, found, strict=True)
        ]
    if not writes_both:
        s.condition("the code must overwrite whole rows of a paged cache in place, and not add to them")
    data = [each for each in step.inputs or () if each.dtype not in _INDICES]
    if len(data) < 2 + 2 * writes_both:
        return [CacheWrite()] * (1 + writes_both)
    if not writes_both:
        return [_by_shapes(data[0], data[1], step, s)]
    caches = [each for each in data if len(each.shape or ()) == 4]
    rows = [each for each in data if each not in caches]
    if not len(caches) == len(rows) == 2:
        s.refuse(_NOT_PAGED)
    return [_by_shapes(cache, each, step, s) for cache, each in zip(caches, rows, strict=True)]


def _as_recorded(call: Recorded, s: Draft) -> WrittenTensors:
    indices = [each for each in call.inputs if each.view.argument in ("index", "indices")]
    cache, rows, result = call.tensor("self"), call.tensor("source", "values", "updates"), call.result()
    if call.argument("accumulate"):
        s.refuse("the code adds into the cache")
    if call.name == "npu_scatter_nd_update" and len(indices) == 1 and indices[0].shape:
        shape, view = indices[0].shape, indices[0].view
        starts = (view.offset + axis * view.strides[-1] for axis in range(min(shape[-1], 3)))
        indices = [indices[0].viewed(shape[:-1], view.strides[:-1], start) for start in starts]
    elif call.name == "index_copy":
        if cache and call.argument("dim") not in (0, -len(cache.shape)):
            s.refuse(_NOT_PAGED)
    elif not call.name.startswith("index_put") or any(i.view.item != at for at, i in enumerate(indices)):
        s.refuse(_NOT_PAGED)
    if not (cache and rows and result and len(indices) in (1, 2)):
        s.refuse(_NOT_PAGED)
    is_numbered = all(each.view.dtype.upper() in _INDICES for each in indices)
    if not is_numbered or len({each.shape for each in indices}) > 1:
        s.refuse(_NOT_PAGED)
    if math.prod(rows.shape) != math.prod((*indices[0].shape, *cache.shape[len(indices) :])):
        s.refuse(_NOT_PAGED)
    return WrittenTensors(cache, tuple(indices), rows, result)


def _both_as_recorded(call: Recorded, s: Draft) -> list[WrittenTensors]:
    slots = call.tensor("slot_mapping", "slot_indices")
    results = [result for slot in range(len(call.operator.outputs)) if (result := call.result(slot))]
    found = []
    for name in ("key", "value"):
        cache, rows = call.tensor(f"{name}_cache"), call.tensor(name)
        if not (slots and cache and rows and results) or call.tensor("compress_lens"):
            s.refuse("the recording does not show what the write to the cache changes")
        # Where the caches are parts of one tensor, a recording may list either as the result.
        result = next((each for each in results if each.view.storage == cache.view.storage), results[0])
        result = result.viewed(cache.shape, cache.view.strides, cache.view.offset)
        found.append(WrittenTensors(cache, (slots,), rows, result))
    return found


def _tokens(tensors: WrittenTensors) -> list[int]:
    return [math.prod(tensors.indices[0].shape)]


def _by_shapes(cache: Tensor, rows: Tensor, step: Bound, s: Draft) -> CacheWrite:
    counts = [each.elements or 0 for each in step.inputs or () if each.dtype in _INDICES]
    # One tensor may hold both the blocks and the offsets.
    counts += [count // 2 for count in counts if count % 2 == 0 and "scatterndupdate" in step.words]
    return _write(cache.shape or (), rows.shape or (), counts, s)._replace(dtype=torch_name(cache.dtype))


def _write(cache: tuple[int, ...], rows: tuple[int, ...], counts: Sequence[int], s: Draft) -> CacheWrite:
    """`counts` are what the number of tokens may be."""
    for tokens in filter(None, counts):
        # Three axes with a 1 in the middle are slots of one head, and not blocks of one slot.
        for axes in (2, 1) if len(cache) > 3 else (1, 2):
            row = cache[axes:]
            if row and rows[-len(row) :] == row and tokens * math.prod(row) == math.prod(rows):
                return CacheWrite(row, tokens, block_size=cache[1] if axes == 2 else None)
        if cache[3:] == (STRIP,) and rows[:1] == (tokens,) and math.prod(rows[1:]) == cache[1] * STRIP:
            return CacheWrite(rows[1:], tokens, block_size=cache[2], is_nz=True)
    s.refuse(_NOT_PAGED)


def slots_of(writes: Sequence[CacheWrite], s: Draft, *, as_int64: bool = True) -> tuple[str, str]:
    """Any statement that they need, with its line break, and the slots as code."""
    if len({each.tokens for each in writes} - {None}) > 1:
        s.refuse("the caches are written at different slots")
    found = [each.recorded.indices for each in writes if each.recorded]
    if len(found) < len(writes):
        s.condition("slots has block * block_size + offset for each token, and serves both caches")
        return "", "slots.long()" if as_int64 else "slots"
    indices, block_size = found[0], writes[0].block_size
    if any(len(each) != len(indices) or not all(map(is_equal, each, indices)) for each in found[1:]):
        s.refuse("the caches are written at different slots")
    code = "slots.long()" if as_int64 and any(each.view.dtype != "int64" for each in indices) else "slots"
    if len(indices) == 1:
        s.take("slots", indices[0].reshaped(-1))
        return "", code + ".contiguous()" * (not indices[0].view.is_contiguous)
    if any(each.block_size != block_size for each in writes):
        s.refuse("the caches have blocks of different sizes")
    blocks, offsets = s.take("blocks", indices[0].reshaped(-1)), s.take("offsets", indices[1].reshaped(-1))
    return (
        f"slots = {blocks} * {s.number('block_size', block_size, 'the slots in a block')} + {offsets}\n",
        code,
    )


def bind_cache(name: str, write: CacheWrite, s: Draft, heads: int, block_size: int = 1) -> None:
    """As [blocks, block size, heads, head size]. `block_size` is for a cache that does not show its own."""
    if write.recorded and write.width:
        cache, block_size = write.recorded.cache, write.block_size or block_size
        if math.prod(cache.shape) % (block_size * write.width):
            s.refuse(f"the size of the cache's blocks is no multiple of {block_size}")
        s.take(name, cache if write.is_nz else cache.reshaped(-1, block_size, heads, write.width // heads))
        s.give(name, write.recorded.result)


def require_whole_strips(writes: Sequence[CacheWrite], s: Draft, most: int | None = None) -> None:
    limit = f"a multiple of {STRIP}" + (f", and {most:,} at most" if most else "")
    for size in (each.block_size for each in writes):
        if size is None:
            s.condition(f"the block size must be {limit}")
        elif size % STRIP or size > (most or size):
            s.refuse(f"the block size must be {limit}")


def _heads(write: CacheWrite) -> int:
    return math.prod((write.row or ())[:-1])


def _scatter_both(m: Operands, s: Draft) -> str:
    keys, values = writes = [writes_of(step, s)[0] for step in m.steps]
    if keys.dtype and values.dtype and keys.dtype != values.dtype:
        s.refuse("the two caches differ in dtype")
    if keys.row and values.row and _heads(keys) != _heads(values):
        s.refuse("keys and values differ in their heads")
    if any(each.is_nz or len(each.row or ()) > 2 for each in writes):
        s.refuse(_NOT_PAGED)
    if keys.recorded and values.recorded and keys.recorded.cache.is_same(values.recorded.cache):
        s.refuse("both write into one cache")
    lines, slots = slots_of(writes, s, as_int64=False)
    rows = []
    for name, write in zip(("key", "value"), writes, strict=True):
        bind_cache(f"{name}_cache", write, s, _heads(write))
        tensor = write.recorded and write.recorded.rows.reshaped(write.tokens or 1, _heads(write), -1)
        rows.append(f"{s.take(name, tensor)}.contiguous()")
    if keys.row and keys.block_size is None:
        lines = _AS_A_LIST + lines
    s.condition("no slot may be negative, or be written twice in one call")
    s.needs_release(release("26.0.0"))  # for cache_mode
    call = called(
        "torch_npu.npu_scatter_pa_kv_cache", *rows, "key_cache", "value_cache", slots, cache_mode='"Norm"'
    )
    return (
        "# key and value are [tokens, heads, size], and each cache is [blocks, block size, heads, size].\n"
        f"# The slots are [tokens].\n{lines}{call}"
    )


def _at_the_slots(name: str) -> Op:
    return among("scatterupdate scatterndupdate indexput indexputimpl", Value("slots")).named(name)


def _share_their_slots(m: Operands) -> bool:
    return m.dtype("slots") in _INDICES and m.dtype("keys") not in _INDICES


SCATTER_BOTH = ReadyMade(
    "ScatterPaKvCache",
    Motif(
        "writes of keys and values",
        (_at_the_slots("values"),),
        _share_their_slots,
        beside=(_at_the_slots("keys"),),
        through=frozenset(),
        is_alternative=True,
    ),
    (INFERENCE_ONLY,),
    "torch_npu.npu_scatter_pa_kv_cache",
    chips("A3 A2"),
    backward=False,
    write=_scatter_both,
    since=release("7.2.0"),
)
