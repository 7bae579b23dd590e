"""Guess dataflow from dtypes and element counts. A capture records no addresses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource

# In a long remainder, a match further back than this is chance, and looking for it is not linear.
MAX_LOOKBACK = 256
_MATCHES_WEIGHED = 8
# Later inputs of these are offsets, axes or permutations.
_ONE_DATA_INPUT = frozenset({OpFamily.LAYOUT, OpFamily.SLICE, OpFamily.REDUCTION})


class _Output(NamedTuple):
    position: int
    slot: int
    shape: tuple[int, ...] | None


def infer_links(kernels: Sequence[Kernel], *, cyclic: bool) -> list[tuple[Link, ...]]:
    """Each kernel's incoming links. A cyclic block is walked twice, so that its head sees its tail."""
    count = len(kernels)
    window = min(count, MAX_LOOKBACK)
    made: dict[tuple[str, int], list[_Output]] = defaultdict(list)
    unconsumed: dict[tuple[str, int], list[_Output]] = defaultdict(list)
    first = -count if cyclic else 0
    inputs = []
    for position in range(first, count):
        kernel = kernels[position]
        links = []
        taken: list[_Output] = []
        for slot, key, tensor in _data_inputs(kernel):
            if key not in made:
                continue
            if fresh := _reachable(unconsumed[key], position - window, taken):
                output = _likeliest(fresh, tensor, position)
                unconsumed[key].pop(_last_index(unconsumed[key], output))
                firm = not _is_loop_over_tensors(kernels[output.position], kernel)
            elif used := _reachable(made[key], position - window, taken):
                output, firm = used[0], len(used) == 1
            else:
                continue
            taken.append(output)
            links.append(Link(output.position, position, Evidence.SHAPE, firm, output.slot, slot))
        if position > first and _only_order_is_known(kernels[position - 1], kernel):
            links.append(Link(position - 1, position, Evidence.ORDER, False))
        for slot, tensor in enumerate(kernel.outputs or ()):
            if tensor.shape and tensor.elements:
                output = _Output(position, slot, tensor.shape)
                made[tensor.dtype, tensor.elements].append(output)
                unconsumed[tensor.dtype, tensor.elements].append(output)
        if position >= 0:
            inputs.append(tuple(links))
    return inputs


def _only_order_is_known(previous: Kernel, kernel: Kernel) -> bool:
    # A MemSet or a random-number kernel records no inputs because it has none.
    return (kernel.inputs is None or previous.outputs is None) and OpFamily.OTHER not in (
        previous.family,
        kernel.family,
    )


def _reachable(outputs: list[_Output], earliest: int, taken: list[_Output]) -> list[_Output]:
    """The latest outputs, nearest first."""
    return [o for o in outputs[: -_MATCHES_WEIGHED - 1 : -1] if o.position >= earliest and o not in taken]


def _last_index(outputs: list[_Output], output: _Output) -> int:
    return next(index for index in range(len(outputs) - 1, -1, -1) if outputs[index] is output)


def _data_inputs(kernel: Kernel) -> Iterator[tuple[int, tuple[str, int], Tensor]]:
    if kernel.family == OpFamily.FILL:  # takes only its input's shape
        return
    for slot, tensor in enumerate(kernel.inputs or ()):
        if tensor.shape and tensor.elements:
            yield slot, (tensor.dtype, tensor.elements), tensor
        if kernel.family in _ONE_DATA_INPUT:
            return


def _likeliest(nearest_first: list[_Output], tensor: Tensor, position: int) -> _Output:
    """The kernel just before, else the nearest of the same shape (it tells k from v), else the nearest."""
    if len(nearest_first) == 1 or nearest_first[0].position == position - 1:
        return nearest_first[0]
    wanted = _squeezed(tensor.shape)
    return next((output for output in nearest_first if _squeezed(output.shape) == wanted), nearest_first[0])


def _squeezed(shape: tuple[int, ...] | None) -> list[int]:
    return [size for size in shape or () if size != 1]


def _is_loop_over_tensors(producer: Kernel, consumer: Kernel) -> bool:
    """The same scalar operation twice is an optimiser walking its parameters: nobody writes x * a * b so."""
    return (
        producer.op == consumer.op
        and producer.inputs == consumer.inputs
        and any(tensor.elements == 1 for tensor in consumer.inputs or ())
    )


def _link(graph: Graph, clues: Clues) -> Linking:
    return Linking(replace(graph, inputs=infer_links(graph.kernels, cyclic=graph.cyclic)))


SHAPES = LinkSource("shapes", rank=0, link=_link)
