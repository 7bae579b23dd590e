"""Which recorded results a kernel that the recording lacks may have written.

The recorder sees a pointer that Python takes, but not one that a C++ extension takes, and schema 1 noted
neither. The capture still shows the kernel, so we ask what each such kernel could have been given.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_custom
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.dataflow.recording.tokens import dtype_of, is_helper

_Size = tuple[str, int | None]


class AlignedBlock(NamedTuple):
    kernels: Sequence[Kernel]
    cyclic: bool
    # The recorded operator of each kernel that has one, by position.
    operators: Mapping[int, int]

    def unaligned(self, positions: Iterable[int]) -> Iterator[Kernel]:
        kernels = (self.kernels[position] for position in positions if position not in self.operators)
        return (kernel for kernel in kernels if not is_helper(kernel))


class UnseenWrites(NamedTuple):
    """Each holds places in the recording's operators."""

    # Something may write into its result before that is read, so its readers may read anything.
    rewritten: frozenset[int] = frozenset()
    # Something may write into its result or its buffer at some time, so it cannot be kept for the next step.
    unsafe_to_keep: frozenset[int] = frozenset()


class _Writers:
    """Some kernels that the recording lacks."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self.sizes: set[_Size] = set()
        # A user's kernel may be given a part of a tensor, and the profiler often lists none of its operands.
        self.may_take_anything = False
        for kernel in kernels:
            tensors = (*(kernel.inputs or ()), *(kernel.outputs or ()))
            self.sizes.update((tensor.dtype, tensor.elements) for tensor in tensors)
            self.may_take_anything |= not tensors or is_custom(kernel.op, kernel.family)

    def take_the_like_of(self, views: Iterable[View | None]) -> bool:
        return any((dtype_of(view), view.elements) in self.sizes for view in views if view)


def unseen_writes(recording: Recording, blocks: Sequence[AlignedBlock]) -> UnseenWrites:
    unaligned = [kernel for block in blocks for kernel in block.unaligned(range(len(block.kernels)))]
    if not unaligned:
        return UnseenWrites()
    anywhere, doubted_lines = _Writers(unaligned), set()
    fills = {launch.operator for launch in recording.launches if launch.token.kind in ("zeros", "fill")}
    for block in blocks:
        for position, index in block.operators.items():
            operator = recording.operators[index]
            if index in fills and _reads_nothing(operator):
                between = _until_its_readers(recording, block, position)
                writers = anywhere if between is None else _Writers(block.unaligned(between))
                if writers.may_take_anything or writers.take_the_like_of(operator.outputs):
                    doubted_lines.add(recording.lines[index])
    rewritten = frozenset(index for index, line in enumerate(recording.lines) if line in doubted_lines)
    custom = _Writers(kernel for kernel in unaligned if is_custom(kernel.op, kernel.family))
    taken = {
        index
        for index, operator in enumerate(recording.operators)
        if custom.take_the_like_of((*operator.outputs, *(v for v in operator.inputs if v.source == "buffer")))
    }
    return UnseenWrites(rewritten, rewritten | taken)


def _reads_nothing(operator: Operator) -> bool:
    return all(view.source == "overwritten" for view in operator.inputs)


def _until_its_readers(recording: Recording, block: AlignedBlock, start: int) -> list[int] | None:
    """The positions from a kernel to the last that reads its result. None unless the block has them all."""
    readers = recording.readers.get((block.operators[start], 0), ())
    waiting, passed = {recording.lines[reader] for reader in readers}, []
    length = len(block.kernels)
    for step in range(start + 1, start + length if block.cyclic else length):
        if not waiting:
            break
        passed.append(position := step % length)
        if position in block.operators:
            waiting.discard(recording.lines[block.operators[position]])
    return passed if readers and not waiting else None
