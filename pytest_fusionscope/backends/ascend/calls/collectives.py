"""What the collective beside a MatMul carries. A capture does not show it, and a recording does."""

from __future__ import annotations

import math

from pytest_fusionscope.catalogue.motifs.linear import projection_of
from pytest_fusionscope.catalogue.motifs.tracing import call_of, column, holds, is_equal
from pytest_fusionscope.catalogue.operands import Bound
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft

_RANKS = (2, 4, 8, 16, 32)


def _is_collective(call: Recorded, kind: str = "") -> bool:
    return "c10d" in call.operator.name.partition(".")[0] and kind in call.name.replace("_", "")


def _unconfirmed(matmul: Bound, s: Draft) -> None:
    """A recording of one process may hold no collective at all."""
    call = call_of(matmul)
    if call and any(_is_collective(Recorded.at(call.operators, at)) for at in range(len(call.operators))):
        s.refuse("the collective carries another tensor")
    s.condition("a capture does not show what a collective carries: confirm that it is this MatMul's tensor")


def reduced(matmul: Bound, s: Draft, kind: str) -> RecordedTensor | None:
    """The result of the collective that takes the product. Nothing else may read that product."""
    s.condition("the collective must be a sum")
    call, product = call_of(matmul), matmul.output(0)
    readers = call.readers() if call else []
    if not (product and any(_is_collective(each, kind) for each in readers)):
        _unconfirmed(matmul, s)
        return None
    if len(readers) > 1:
        s.refuse("the model reads this rank's own product too, which the call does not return")
    start = 0
    for piece in (each for each in readers[0].inputs if each.view.storage == product.view.storage):
        size = math.prod(piece.shape)
        if not holds(piece, product, column(start, size, size)):
            s.refuse("the collective takes the product's rows in another order")
        start += size
    if start != math.prod(product.shape):
        s.refuse("the collective takes only a part of the product")
    s.also_replaces(readers[0])
    return readers[0].result()


def check_ranks(s: Draft, whole: RecordedTensor | None, shard: RecordedTensor | None) -> None:
    if not (whole and shard):
        s.condition("the group must have 2, 4, 8, 16 or 32 ranks, and be split along the first axis")
    elif math.prod(whole.shape) not in (ranks * math.prod(shard.shape) for ranks in _RANKS):
        s.refuse("the group does not have 2, 4, 8, 16 or 32 ranks")


def bind_gather(matmul: Bound, s: Draft, *, returns_it: bool) -> None:
    """Binds `shard`, and `gathered` where the call returns it."""
    found = projection_of(matmul.recorded)
    gather = found and found.x.maker
    if not (found and gather and _is_collective(gather, "allgather")):
        _unconfirmed(matmul, s)
        check_ranks(s, None, None)
        if not returns_it:
            s.condition("nothing else may read the gathered rows in the forward pass")
        return
    shard, whole = gather.inputs[-1], gather.result()
    if not (whole and is_equal(found.x, whole) and shard.shape[-1:] == found.x.shape[-1:]):
        s.refuse("the MatMul does not read the gathered rows as they are")
    check_ranks(s, whole, shard)
    s.also_replaces(gather)
    s.take("shard", shard.reshaped(-1, shard.shape[-1]))
    if returns_it:
        s.give("gathered", whole)
    elif sum(not each.operator.backward for each in gather.readers()) > 1:
        s.refuse("another operator reads the gathered rows, and its gradient would be lost")
