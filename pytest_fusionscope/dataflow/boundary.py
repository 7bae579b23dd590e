"""What crosses the boundary of a set of kernels: the tensors that they take, and those that they give.

A recording says which tensor each operand is. A capture alone does not, so there a result counts as passed
on to the first kernel that is linked to it, and a further read of its size may be a new input or not.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor, holds_values_of, loses_values
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import is_tiled
from pytest_fusionscope.catalogue.name_parts import mentions
from pytest_fusionscope.catalogue.operators import general_name, stem
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.likeness import are_siblings, are_twins
from pytest_fusionscope.dataflow.shape_links import infer_links

_INDEX_DTYPES = ("INT32", "INT64", "UINT64")
# No tensor has more axes, so a shorter list of integers holds axes, offsets or sizes.
MOST_AXES = 8
# These list a whole tensor and touch a part.
_PARTIAL = (OpFamily.SLICE, OpFamily.GATHER, OpFamily.SCATTER)
# Their further outputs are statistics, which only a backward pass reads.
_WITH_STATISTICS = (OpFamily.NORM, OpFamily.ATTENTION)
_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")
# Functions that reduce a tensor, and then read it again.
_STATISTICS = ("norm", "softmax", "var", "std", "quant")
# Where a chain with this operator is one of these functions, the operator's input is read a second time.
_READ_AGAIN = {
    "sigmoid": ("silu", "gelu"),
    "tanh": ("gelu", "mish"),
    "erf": ("gelu", "mish"),
    "pow": ("norm", "gelu", "var", "std"),
    "abs": _STATISTICS,
    "exp": ("softmax",),
    "neg": ("rope",),
}
# A kernel's position, and one of its input or output slots.
_Slot = tuple[int, int]


class Size(NamedTuple):
    dtype: str
    elements: int
    # Stored in tiles, so that `elements` includes padding.
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.dtype.lower()} x {self.elements:,}"


# How many tensors of each size. An average over steps need not be whole.
Amounts = dict[Size, float]


def _amounts() -> Amounts:
    return defaultdict(float)


@dataclass
class Boundary:
    """A tensor that is converted on its way in or out counts in the narrowest of its dtypes."""

    inputs: Amounts = field(default_factory=_amounts)
    # Reads that may be of a tensor which is counted already, or of a small part of a large one.
    possible_inputs: Amounts = field(default_factory=_amounts)
    indices: Amounts = field(default_factory=_amounts)
    results: Amounts = field(default_factory=_amounts)
    # Written, and perhaps needed outside: a residual sum, or a norm's statistics in training.
    possible_results: Amounts = field(default_factory=_amounts)
    # Every other tensor that is written, or is guessed to be read a second time.
    inner: Amounts = field(default_factory=_amounts)

    def add(self, other: Boundary, times: float = 1.0) -> None:
        for name in (each.name for each in fields(self)):
            for size, count in getattr(other, name).items():
                getattr(self, name)[size] += times * count


def reorders(kernel: Kernel) -> bool:
    """It moves values along an axis, which no layout makes up for."""
    return stem(kernel.op) in ("roll", "reverse")


def is_copy(kernel: Kernel) -> bool:
    """It gives its input's values again, in another layout, format or floating dtype."""
    if "cast" not in kernel.words:
        return kernel.family is OpFamily.LAYOUT and not reorders(kernel)
    return not (
        kernel.inputs and kernel.outputs and loses_values(kernel.inputs[0].dtype, kernel.outputs[0].dtype)
    )


def has_operands(kernel: Kernel) -> bool:
    """A collective records none, and a MemSet only clears its call's workspace."""
    is_helper = stem(kernel.op) == "memset" or (kernel.launch.is_inserted and not kernel.inputs)
    return kernel.family is not OpFamily.COMMUNICATION and not is_helper


def chain_of(kernels: Sequence[Kernel]) -> Graph:
    """Kernels that are taken out of their step, linked by their shapes alone.

    Copies are left out, since a guess that one of them reads a result would hide its real reader.
    """
    working = [kernel for kernel in kernels if has_operands(kernel)]
    working = [kernel for kernel in working if kernel.family is not OpFamily.LAYOUT] or working
    return Graph(working, infer_links(working, cyclic=False), [False] * len(working), [None] * len(working))


def boundary(graph: Graph, members: Members, *, computes: str = "", trains: bool = False) -> Boundary:
    """`computes` holds the names of what stands for these kernels elsewhere, such as "SwiGlu"."""
    return _Reading(graph, [m for m in members if has_operands(graph.kernels[m])], computes, trains).found


def joins_two(kernel: Kernel) -> bool:
    """Add(a, b), then Add(that, c), is a chain. Nobody applies any other operator twice in a row."""
    sizes = [_size(tensor) for _, tensor in _operands(kernel)]
    return stem(kernel.op) in _ARITHMETIC and len(sizes) == 2 and sizes[0] == sizes[1]


def _size(tensor: Tensor) -> Size:
    return Size(tensor.dtype, tensor.elements or 0, is_tiled(tensor))


def _narrower(one: Size, other: Size) -> Size:
    return one._replace(dtype=other.dtype) if holds_values_of(one.dtype, other.dtype) else one


def _operands(kernel: Kernel) -> Iterator[tuple[int, Tensor]]:
    """Less scalars, which may become attributes, and axes and offsets."""
    for slot, tensor in enumerate(() if kernel.family is OpFamily.FILL else kernel.inputs or ()):
        if (tensor.elements or 0) > (MOST_AXES if _is_index(kernel, slot, tensor) else 1):
            yield slot, tensor


def _is_index(kernel: Kernel, slot: int, tensor: Tensor) -> bool:
    # A product's second operand may be four-bit weights, eight to an integer.
    is_later = slot > (1 if kernel.is_cube else 0)
    return tensor.dtype in _INDEX_DTYPES and is_later and kernel.family is not OpFamily.ELEMENTWISE


def _is_product(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.MATMUL or kernel.uses_cube


def _functions_that_read_again(kernel: Kernel) -> tuple[str, ...]:
    operator = general_name(stem(kernel.op))
    return _STATISTICS if operator.startswith("reduce") else _READ_AGAIN.get(operator, ())


def _sharers(kernel: Kernel, slot: int) -> str | None:
    """A name for the reads that are of one tensor, if their sizes agree."""
    if kernel.family in _PARTIAL and not slot:
        return "parts"
    if kernel.family is OpFamily.ROPE and slot:
        return f"table {slot} of q and k"
    return "projections" if _is_product(kernel) and not slot else None


def _period(kernels: Sequence[Kernel]) -> int:
    """The length of the chain that the kernels repeat, each time on other tensors."""
    calls, count = [(kernel.op, kernel.inputs) for kernel in kernels], len(kernels)
    periods = (n for n in range(2, count // 2 + 1) if not count % n and calls[n:] == calls[:-n])
    return max(count, 1) if all(map(joins_two, kernels)) else next(periods, count)


class _Reading:
    def __init__(self, graph: Graph, members: Sequence[int], computes: str, trains: bool) -> None:
        self._graph, self._kernels, self._members, self._trains = graph, graph.kernels, members, trains
        self._is_recorded = all(member in graph.facts for member in members)
        self._working = [m for m in members if not is_copy(graph.kernels[m])] or members
        self._copies = set(members).difference(self._working)
        self._writers = dict(self._recorded_links() if self._is_recorded else self._guessed_links())
        self._readers: dict[_Slot, list[int]] = defaultdict(list)
        for (reader, _), written in self._writers.items():
            self._readers[written].append(reader)
        self.found = Boundary()
        if self._is_recorded:
            self._take_recorded()
        else:
            self._take_guessed()
            self._discount_second_reads(computes)
        for member in self._working:
            self._give(member)

    def _recorded_links(self) -> Iterator[tuple[_Slot, _Slot]]:
        for link in self._graph.links_within(set(self._members)):
            if link.input_slot is not None and (link.evidence is Evidence.RECORDED or link.within_call):
                yield (link.consumer, link.input_slot), (link.producer, link.output_slot or 0)

    def _guessed_links(self) -> Iterator[tuple[_Slot, _Slot]]:
        period = _period([self._kernels[member] for member in self._members])
        repeat = {member: index // period for index, member in enumerate(self._members)}
        read: set[_Slot] = set()
        for member in self._members:
            kernel = self._kernels[member]
            for link in self._graph.inputs[member]:
                written = link.producer, link.output_slot or 0
                if link.input_slot is None or repeat.get(link.producer) != repeat[member] or written in read:
                    continue
                if joins_two(kernel) or not are_twins(self._kernels[link.producer], kernel):
                    read.add(written)
                    yield (member, link.input_slot), written

    def _open_reads(self) -> Iterator[tuple[_Slot, _Slot, Size]]:
        """Each operand that no working member wrote, the read that brought it in, and its size."""
        for member in self._working:
            for slot, tensor in _operands(self._kernels[member]):
                read, size = (member, slot), _size(tensor)
                while read in self._writers and (copy := self._writers[read][0]) in self._copies:
                    read = copy, 0
                    size = _narrower(size, _size((self._kernels[copy].inputs or (tensor,))[0]))
                if read in self._writers:
                    continue
                if _is_index(self._kernels[member], slot, tensor):
                    self.found.indices[size] += 1
                else:
                    yield (member, slot), read, size

    def _take_recorded(self) -> None:
        seen = set()
        for (member, slot), (first, first_slot), size in self._open_reads():
            view = self._graph.facts[first].views.get(first_slot)
            if view and view.shape and 0 in view.strides:  # expanded, as grouped heads are
                stored = math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)
                size = size._replace(elements=min(size.elements, stored))
            tensor = view and (view.storage, view.offset, size.elements)
            if tensor is not None and tensor in seen:
                continue
            if tensor is None or _sharers(self._kernels[member], slot) == "parts":
                self.found.possible_inputs[size] += 1
            else:
                self.found.inputs[size] += 1
            seen.add(tensor)

    def _take_guessed(self) -> None:
        opened: dict[int, list[tuple[int, Size]]] = defaultdict(list)
        for (member, slot), _, size in self._open_reads():
            opened[member].append((slot, size))
        # For each use that a tensor is put to, how many the earlier members hold that may be read again.
        held: Counter[tuple[int, bool]] = Counter()
        shared, is_blind = set(), False
        # A mean or a maximum may be read any number of times.
        statistics: set[Tensor] = set()
        for member in self._working:
            kernel, here = self._kernels[member], Counter[tuple[int, bool]]()
            largest = max((tensor.elements or 0 for _, tensor in _operands(kernel)), default=0)
            for slot, size in opened[member]:
                # A norm's bias has the size of its weight, but nobody adds what they multiply by.
                use = size.elements, size.elements < largest and stem(kernel.op) in ("add", "biasadd")
                here[use] += 1
                sharers = _sharers(kernel, slot)
                is_square = stem(kernel.op) == "mul" and joins_two(kernel) and slot > 0
                may_be_known = is_square or (kernel.inputs or ())[slot] in statistics
                if sharers and (sharers, size.elements) in shared:
                    self.found.inner[size] += 1
                elif here[use] <= held[use] or may_be_known or is_blind or sharers == "parts":
                    self.found.possible_inputs[size] += 1
                else:
                    self.found.inputs[size] += 1
            held |= here
            for slot, tensor in _operands(kernel):
                shared.add((_sharers(kernel, slot), tensor.elements))
                branches = _is_product(kernel) or kernel.family in (OpFamily.NORM, OpFamily.SLICE)
                if not slot and (branches or _functions_that_read_again(kernel)):
                    held |= Counter({(tensor.elements or 0, False): 1})
            is_blind |= not kernel.outputs
            statistics.update(kernel.outputs or () if kernel.family is OpFamily.REDUCTION else ())

    def _discount_second_reads(self, computes: str) -> None:
        """Those that the function's own mathematics makes, and those of a dtype that only Casts bring in."""
        found, kernels = self.found, [self._kernels[member] for member in self._members]
        expected: Counter[int] = Counter()
        for kernel in kernels:
            first = next(_operands(kernel), None)
            if first and mentions(computes, *_functions_that_read_again(kernel)):
                # rotate_half negates one half of the tensor that is read again.
                expected[(first[1].elements or 0) * (2 if stem(kernel.op) == "neg" else 1)] += 1
        converted = {_size(k.outputs[0]) for k in kernels if "cast" in k.words and k.outputs}
        from_outside = {size.dtype for size in found.inputs}
        internal = {size for size in converted if size.dtype not in from_outside}
        for size in sorted(found.possible_inputs, key=lambda size: size not in internal):
            count = found.possible_inputs.pop(size)
            again = count if size in internal else min(count, max(expected[size.elements], 0))
            expected[size.elements] -= int(again)
            for amounts, share in ((found.inner, again), (found.possible_inputs, count - again)):
                if share:
                    amounts[size] += share

    def _give(self, member: int) -> None:
        kernel = self._kernels[member]
        outputs = [(slot, t) for slot, t in enumerate(kernel.outputs or ()) if t.shape or not slot]
        for slot, tensor in outputs:
            size, stages = _size(tensor), [(member, slot)]
            for stage in stages:
                for copy in (reader for reader in self._readers[stage] if reader in self._copies):
                    stages.append((copy, 0))
                    size = _narrower(size, _size((self._kernels[copy].outputs or (tensor,))[0]))
            readers = [r for stage in stages for r in self._readers[stage] if r not in self._copies]
            if tensor.elements is not None and tensor.bytes != 0:
                self._role(member, tensor, stages, readers)[size] += 1

    def _role(self, member: int, tensor: Tensor, stages: Sequence[_Slot], readers: Sequence[int]) -> Amounts:
        """`stages` are a result and its copies, and `readers` the working members that take one of them."""
        found, kernel, is_last = self.found, self._kernels[member], member == self._working[-1]
        if self._is_recorded and any(map(self._is_read_outside, stages)):
            return found.results
        if readers:
            is_residual = stem(kernel.op) == "add" and joins_two(kernel) and not self._is_recorded
            feeds_a_norm = any(self._kernels[reader].family is OpFamily.NORM for reader in readers)
            return found.possible_results if is_residual and feeds_a_norm else found.inner
        outputs = kernel.outputs or ()
        is_lesser = (tensor.elements or 0) < max(each.elements or 0 for each in outputs)
        if is_lesser and _is_statistic(kernel, tensor):
            return found.possible_results if self._trains else found.inner
        if (is_lesser and tensor.dtype in _INDEX_DTYPES) or (
            tensor.elements == 1 and (is_lesser or not is_last)
        ):
            return found.inner
        # A sort gives values and indices, and a split gives every part, wanted or not.
        gives_more = len(outputs) > 1 and (
            stem(kernel.op).startswith("split") or any(each.dtype in _INDEX_DTYPES for each in outputs)
        )
        if not is_last and (gives_more or self._may_feed_its_sibling(member)):
            return found.possible_results
        return found.results

    def _is_read_outside(self, written: _Slot) -> bool:
        """By the same pass. What only a backward pass reads may be worked out again there."""
        member, slot = written
        facts = self._graph.facts
        return any(
            link.evidence is Evidence.RECORDED
            and (link.output_slot or 0) == slot
            and link.consumer not in self._members
            and link.consumer in facts
            and facts[link.consumer].backward == facts[member].backward
            for link in self._graph.outputs[member]
        )

    def _may_feed_its_sibling(self, member: int) -> bool:
        """q may have the size of its own input. Then the next product reads that input, or else q."""
        kernel = self._kernels[member]
        following = self._kernels[self._working[self._working.index(member) + 1]]
        keeps_its_size = [t.elements for t in (kernel.inputs or ())[:1]] == [
            t.elements for t in kernel.outputs or ()
        ]
        return _is_product(kernel) and are_siblings(kernel, following) and keeps_its_size


def _is_statistic(kernel: Kernel, tensor: Tensor) -> bool:
    has_statistics = kernel.family in _WITH_STATISTICS and not mentions(
        kernel.op, "quant", "grad", "backprop"
    )
    return has_statistics and (tensor.dtype == "FLOAT" or (tensor.shape or ())[-1:] == (1,))
