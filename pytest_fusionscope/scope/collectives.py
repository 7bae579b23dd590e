"""MatMuls that stand at a collective. A collective records no shapes, so its neighbours must show it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.dataflow.graph import Graph

# How far past a collective the reader of its result is looked for.
_REACH = 6
_MOST_RANKS = 64


def collective_words(graph: Graph, awaited: Mapping[int, str]) -> Iterator[tuple[int, str]]:
    """`awaited` gives, for a position, the type of the collective that compute waits for just before it."""
    for position, op in awaited.items():
        kind, before = op.lower().replace("_", ""), graph.ring.fold(position - 1)
        previous, kernel = graph.kernels[before], graph.kernels[position]
        if not (position or graph.cyclic) or not previous.outputs:
            continue
        made = previous.outputs[0]
        following = (graph.kernels[graph.ring.fold(at)] for at in range(position, position + _REACH))
        read = [tensor for each in following for tensor in each.inputs or ()]
        if previous.words & {"matmul", "quantbatchmatmul"}:
            if "allreduce" in kind and any(link.firm for link in graph.outputs[before]):
                yield before, "before_allreduce"
            if "reducescatter" in kind and any(_is_shard(tensor, made) for tensor in read):
                yield before, "before_reducescatter"
        # A gathered weight leaves the MatMul's input with a producer of its own.
        has_producer = any(link.firm and link.input_slot == 0 for link in graph.inputs[position])
        is_fed = "matmul" in kernel.words and kernel.inputs and _is_shard(made, kernel.inputs[0])
        if "allgather" in kind and is_fed and not has_producer:
            yield position, "after_allgather"


def _is_shard(part: Tensor, whole: Tensor) -> bool:
    """One rank's rows of it."""
    if not (part.shape and whole.shape and part.elements and whole.elements) or len(part.shape) < 2:
        return False
    ranks, left = divmod(whole.elements, part.elements)
    return (
        not left
        and 1 < ranks <= _MOST_RANKS
        and (part.dtype, part.shape[-1]) == (whole.dtype, whole.shape[-1])
    )
