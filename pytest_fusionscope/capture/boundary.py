"""What crosses the boundary of a set of kernels, read from their own operands.

A capture has no tensor ids. So a read takes an unread result of its dtype and size if there is one, and is
otherwise open: an input from outside, or a second read of something.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.cube_work import cube_macs, uses_cube
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import is_tiled, touched_bytes
from pytest_fusionscope.catalogue.name_parts import mentions
from pytest_fusionscope.catalogue.operators import general_name, stem

_INDEX_DTYPES = ("INT32", "INT64", "UINT64")
# These list a whole tensor and touch a part, so several of them may share one.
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
class Work:
    """What a set of kernels takes, gives and computes."""

    # Every open read that may be an input, and those of them that must be.
    inputs: Amounts = field(default_factory=_amounts)
    certain_inputs: Amounts = field(default_factory=_amounts)
    results: Amounts = field(default_factory=_amounts)
    # Written, and perhaps needed outside: a residual sum, or a norm's statistics in training.
    possible_results: Amounts = field(default_factory=_amounts)
    # Every other tensor that it writes, or reads a second time.
    inner: Amounts = field(default_factory=_amounts)
    macs: float = 0.0
    # Counts of kernels: on the Cube, perhaps on it, with MACs that are unknown or unconfirmed,
    # taking indices, and without shapes.
    cubes: float = 0.0
    possible_cubes: float = 0.0
    unread_cubes: float = 0.0
    unconfirmed_cubes: float = 0.0
    indexed: float = 0.0
    shapeless: float = 0.0
    # Kernels that communicate, and those of them that gather or scatter, which changes a tensor's size.
    collectives: float = 0.0
    resizing_collectives: float = 0.0
    # Kernels of someone's own, which may do anything.
    custom: float = 0.0
    # What it reads and writes, intermediates included. NaN is unknown.
    bytes: float = 0.0

    def add(self, other: Work, times: float = 1.0) -> Work:
        for name in (each.name for each in fields(self)):
            own, added = getattr(self, name), getattr(other, name)
            if isinstance(own, dict):
                for size, count in added.items():
                    own[size] += times * count
            else:
                setattr(self, name, own + times * added)
        return self


def work_of(kernels: Sequence[Kernel], *, computes: str = "", trains: bool = False) -> Work:
    """`computes` holds the names of what stands for these kernels in the other arm, such as "SwiGlu"."""
    work = Work()
    on_device = [k for k in kernels if k.family is not OpFamily.COMMUNICATION and stem(k.op) != "memset"]
    for kernel in kernels:
        communicates = kernel.family in (OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION)
        work.collectives += communicates
        work.resizing_collectives += communicates and not mentions(kernel.op, "allreduce")
        work.custom += not communicates and _is_custom(kernel)
    for kernel in on_device:
        _count(work, kernel)
    if not work.shapeless:
        # A copy takes time, but changes nothing that crosses the boundary.
        computing = [kernel for kernel in on_device if not _is_copy(kernel)] or on_device
        _Reader(work, trains).read(computing, computes)
    return work


def _count(work: Work, kernel: Kernel) -> None:
    on_cube, touched = uses_cube(kernel), touched_bytes(kernel)
    work.bytes += sum(touched[0]) + sum(touched[1]) if touched else float("nan")
    tensors = (*(kernel.inputs or ()), *(kernel.outputs or ()))
    work.shapeless += not (kernel.inputs and kernel.outputs) or any(t.shape is None for t in tensors)
    read = cube_macs(kernel) if on_cube is not False else None
    work.cubes += bool(on_cube)
    work.possible_cubes += on_cube is None
    work.unread_cubes += bool(on_cube) and read is None
    if read:
        work.macs += read.total
        work.unconfirmed_cubes += not (read.confirmed and on_cube)


def _is_custom(kernel: Kernel) -> bool:
    return kernel.uses_cube or kernel.family in (OpFamily.UNKNOWN, OpFamily.FUSED) or "_" in kernel.op


def _is_product(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.MATMUL or kernel.uses_cube


def _sharers(kernel: Kernel, slot: int) -> str | None:
    """The reads that may be of the same tensor as this one."""
    if kernel.family in _PARTIAL:
        return "parts"
    if kernel.family is OpFamily.ROPE and slot:
        return f"table {slot} of q and k"
    return "projections" if _is_product(kernel) and not slot else None


def _size(tensor: Tensor) -> Size:
    return Size(tensor.dtype, tensor.elements or 0, is_tiled(tensor))


def _is_copy(kernel: Kernel) -> bool:
    if kernel.family is not OpFamily.LAYOUT or not (kernel.inputs and kernel.outputs):
        return False
    return _size(kernel.inputs[0])[:2] == _size(kernel.outputs[0])[:2]


def _data_inputs(kernel: Kernel) -> Iterator[Size]:
    """Less scalars, which may become attributes, and axes, offsets and indices."""
    for slot, tensor in enumerate(() if kernel.family is OpFamily.FILL else kernel.inputs or ()):
        is_index = tensor.dtype in _INDEX_DTYPES and slot > (1 if kernel.is_cube else 0)
        if (tensor.elements or 0) > 1 and not (is_index and kernel.family is not OpFamily.ELEMENTWISE):
            yield _size(tensor)


def joins_two(kernel: Kernel) -> bool:
    """Add(a, b), then Add(that, c), is a chain. Nobody applies any other operator twice in a row."""
    sizes = list(_data_inputs(kernel))
    return stem(kernel.op) in _ARITHMETIC and len(sizes) == 2 and sizes[0] == sizes[1]


def _gives_more_than_is_wanted(kernel: Kernel) -> bool:
    """A sort gives values and indices, and a split gives every part."""
    outputs = kernel.outputs or ()
    return len(outputs) > 1 and (
        stem(kernel.op).startswith("split") or any(t.dtype in _INDEX_DTYPES for t in outputs)
    )


def _call(kernel: Kernel) -> object:
    """Two launches that agree in this do one thing to two tensors, so neither reads the other."""
    return kernel.op, kernel.inputs


class _Reader:
    def __init__(self, work: Work, trains: bool) -> None:
        self._work, self._trains = work, trains
        self._last: Kernel | None = None
        self._unread: dict[tuple[str, int], list[tuple[Size, Kernel]]] = defaultdict(list)
        self._written: set[tuple[str, int]] = set()
        # For each size, the open reads of it that are known to be second reads.
        self._second_reads: Counter[Size] = Counter()
        self._shared: set[tuple[str | None, Size]] = set()

    def read(self, kernels: Sequence[Kernel], computes: str) -> None:
        period = _period(kernels)
        for index, kernel in enumerate(kernels):
            if index % period == 0:  # the same chain again works on another tensor
                self._finish()
            self._take(kernel)
            self._expect_second_read(kernel, computes)
            self._give(kernel)
            self._last = kernel
        self._finish()
        self._drop_internal_precision(kernels)

    def _take(self, kernel: Kernel) -> None:
        work, opened = self._work, Counter[Size]()
        work.indexed += kernel.family in (OpFamily.GATHER, OpFamily.SCATTER) or any(
            t.dtype in _INDEX_DTYPES and (t.elements or 0) > 8 for t in kernel.inputs or ()
        )
        for slot, size in enumerate(_data_inputs(kernel)):
            if slot == 0 and self._is_sibling_projection(size, kernel):
                work.inner[size] += 1
                continue
            if self._consume(size, kernel):
                self._shared.add((_sharers(kernel, slot), size))
                continue
            if self._is_second_read(size, slot, kernel):
                work.inner[size] += 1
                continue
            work.inputs[size] += 1
            if size[:2] not in self._written and kernel.family not in _PARTIAL:
                opened[size] += 1
        for size, count in opened.items():
            # x * x lists one tensor twice.
            least = 1 if stem(kernel.op) == "mul" else count
            work.certain_inputs[size] = max(work.certain_inputs[size], least)

    def _is_sibling_projection(self, size: Size, kernel: Kernel) -> bool:
        """q may have the size of its own input. Then the next product reads that input, or else q."""
        unread = self._unread[size[:2]]
        if not (_is_product(kernel) and unread and _is_product(unread[-1][1])):
            return False
        if next(_data_inputs(unread[-1][1]), None) != size:
            return False
        self._work.possible_results[unread.pop()[0]] += 1
        return True

    def _consume(self, size: Size, kernel: Kernel) -> bool:
        unread = self._unread[size[:2]]
        for index in range(len(unread) - 1, -1, -1):
            written, writer = unread[index]
            if _call(writer) != _call(kernel) or joins_two(kernel):
                del unread[index]
                is_residual = (
                    stem(writer.op) == "add" and joins_two(writer) and kernel.family is OpFamily.NORM
                )
                (self._work.possible_results if is_residual else self._work.inner)[written] += 1
                return True
        return False

    def _is_second_read(self, size: Size, slot: int, kernel: Kernel) -> bool:
        sharers = _sharers(kernel, slot)
        # A scatter's further operands are its updates, which it reads whole.
        if sharers and not (slot and kernel.family in _PARTIAL):
            if (sharers, size) in self._shared:
                return True
            self._shared.add((sharers, size))
        if self._second_reads[size] > 0:
            self._second_reads[size] -= 1
            return True
        return False

    def _expect_second_read(self, kernel: Kernel, computes: str) -> None:
        first = next(_data_inputs(kernel), None)
        operator = general_name(stem(kernel.op))
        functions = _STATISTICS if operator.startswith("reduce") else _READ_AGAIN.get(operator, ())
        if first and functions and mentions(computes, *functions):
            # rotate_half negates one half of the tensor that is read again.
            self._second_reads[
                first._replace(elements=2 * first.elements) if operator == "neg" else first
            ] += 1

    def _give(self, kernel: Kernel) -> None:
        work, outputs = (
            self._work,
            [t for t in kernel.outputs or () if t.shape or len(kernel.outputs or ()) == 1],
        )
        largest = max((tensor.elements or 0 for tensor in outputs), default=0)
        has_statistics = kernel.family in _WITH_STATISTICS and not mentions(
            kernel.op, "quant", "grad", "backprop"
        )
        for tensor, size in zip(outputs, map(_size, outputs), strict=True):
            self._written.add(size[:2])
            is_lesser = size.elements < largest
            if has_statistics and is_lesser and (size.dtype == "FLOAT" or (tensor.shape or ())[-1:] == (1,)):
                (work.possible_results if self._trains else work.inner)[size] += 1
            elif size.dtype in _INDEX_DTYPES and is_lesser:
                work.inner[size] += 1
            else:
                self._unread[size[:2]].append((size, kernel))

    def _finish(self) -> None:
        work, unread = self._work, [each for written in self._unread.values() for each in written]
        only_scalars = all(size.elements == 1 for size, _ in unread)
        for size, writer in unread:
            # Scalars are never followed, so one counts only if it comes last and there is nothing else.
            if size.elements == 1 and not (only_scalars and writer is self._last):
                work.inner[size] += 1
            elif writer is not self._last and _gives_more_than_is_wanted(writer):
                work.possible_results[size] += 1
            else:
                work.results[size] += 1
        self._unread.clear()

    def _drop_internal_precision(self, kernels: Sequence[Kernel]) -> None:
        """A dtype that only the kernels' own Casts bring in cannot have come from outside."""
        work = self._work
        cast_to = {k.outputs[0].dtype for k in kernels if "cast" in k.words and k.outputs}
        internal = cast_to - {size.dtype for size in work.certain_inputs}
        for size in [size for size in work.inputs if size.dtype in internal and size[:2] in self._written]:
            work.inner[size] += work.inputs.pop(size)


def _period(kernels: Sequence[Kernel]) -> int:
    """The length of the chain that the kernels repeat."""
    calls, count = list(map(_call, kernels)), len(kernels)
    periods = (n for n in range(2, count // 2 + 1) if not count % n and calls[n:] == calls[:-n])
    return count if all(map(joins_two, kernels)) else next(periods, count)
