"""Walk the kernels in launch order, and give each input the likeliest earlier result."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.pieces import MAX_LOOKBACK
from pytest_fusionscope.dataflow.call_links import call_links
from pytest_fusionscope.dataflow.graph import Link
from pytest_fusionscope.dataflow.likeness import (
    Likeness,
    Shape,
    are_siblings,
    are_twins,
    are_two_gradients,
    backward_from,
    data_inputs,
    is_loop_over_tensors,
    likeness,
    runs_again,
    undoes,
    width,
)

# Kernels this close together are weighed against each other.
_NEIGHBOURHOOD = 48
_MATCHES_WEIGHED = 8
# A gradient's reader may follow a weight's gradient and its accumulation.
_BACKWARD_REACH = 4
# Any two single numbers have equal shapes, so only a near one is believed.
_NUMBER_REACH = 4
# Looking up an enum's member costs as much as a call, and this module runs for every input of every kernel.
_MATMUL, _SLICE, _LAYOUT, _SHAPE = OpFamily.MATMUL, OpFamily.SLICE, OpFamily.LAYOUT, Evidence.SHAPE
_PERMUTED, _REGROUPED, _VIEW, _EQUAL = sorted(Likeness)


@dataclass(slots=True, eq=False)
class _Result:
    position: int
    slot: int
    shape: Shape
    # The first kernel that was taken to read it, and in which slot.
    reader: int | None = None
    reader_slot: int = 0


class Walk:
    def __init__(self, kernels: Sequence[Kernel], cyclic: bool) -> None:
        self.kernels = kernels
        self.backward_from = backward_from(kernels, cyclic=cyclic)
        self.window = min(len(kernels), MAX_LOOKBACK)
        self.made: dict[tuple[str, int | None], list[_Result]] = defaultdict(list)
        self.links: dict[int, list[Link]] = {}
        self.second_gradients: set[int] = set()
        # For each operator, its kernels whose first input could have been another tensor than we took.
        self.unsure: dict[str, list[int]] = defaultdict(list)
        self.called: dict[int, list[Link]] = defaultdict(list)
        for link in call_links(kernels):
            self.called[link.consumer].append(link)
        self.private = {(k.producer, k.output_slot) for links in self.called.values() for k in links}

    def step(self, position: int) -> None:
        kernel, own = self.kernels[position], position % len(self.kernels)
        links = self.links[position] = []
        inputs, earliest = data_inputs(kernel), position - self.window
        if own in self.called:
            links += (link.shifted(position - own) for link in self.called[own])
            settled = {link.input_slot for link in links}
            inputs = tuple(each for each in inputs if each[0] not in settled)
        taken: list[_Result] = []
        is_backward, is_matmul = own >= self.backward_from, kernel.family is _MATMUL
        partner = self._other_gradient(position) if is_backward else None
        is_sure = not inputs
        for slot, tensor in inputs:
            made = self.made.get((tensor.dtype, tensor.elements))
            if not made or made[-1].position < earliest:
                continue
            near = made[: -_MATCHES_WEIGHED - 1 : -1]
            while near[-1].position < earliest:
                near.pop()
            if taken or partner is not None:
                near = [r for r in near if r not in taken and r.position != partner]
            if is_matmul:
                near, fresh = self._for_a_matmul(kernel, slot, tensor.shape or (), near)
            else:
                fresh = [result for result in near if result.reader is None]
            if not near:
                continue
            if fresh:
                room = 1
                for later, other in inputs:
                    room += later > slot and other.elements == tensor.elements and other.dtype == tensor.dtype
                result, firm = self._first_read(position, tensor.shape or (), fresh, near, room)
                if is_backward:
                    result, firm = self._in_backward(position, tensor.shape or (), result, firm, fresh, room)
                firm = firm and not self._starts_on_another_tensor(position, result)
                is_sure = is_sure or (firm and len(fresh) <= room)
                result.reader, result.reader_slot = position, slot
            else:
                result, firm = self._read_again(position, tensor.shape or (), near)
            taken.append(result)
            links.append(Link(result.position, position, _SHAPE, firm, result.slot, slot))
        if not is_sure:
            self.unsure[kernel.op].append(position)
        for slot, tensor in enumerate(kernel.outputs or ()):
            if tensor.shape and tensor.elements and (own, slot) not in self.private:
                self.made[tensor.dtype, tensor.elements].append(_Result(position, slot, tensor.shape))

    def _starts_on_another_tensor(self, position: int, result: _Result) -> bool:
        """Whether the kernels that made `result` now run once more, as they do for q and then for k.

        A loop that feeds on its own result looks the same, but its first round has only one tensor to read.
        """
        for start in reversed(self.unsure.get(self.kernels[position].op, ())):
            if position - start > _NEIGHBOURHOOD:
                break
            if start < result.position and runs_again(self.kernels, start, position):
                return True
        return False

    def _other_gradient(self, position: int) -> int | None:
        """Autograd launches a product's two gradients together, and neither reads the other."""
        kernels, before = self.kernels, position - 1
        if before not in self.links or kernels[before].family is not kernels[position].family:
            return None
        if before in self.second_gradients or not are_two_gradients(kernels[before], kernels[position]):
            return None
        self.second_gradients.add(position)
        return before

    def _in_backward(
        self, position: int, shape: Shape, chosen: _Result, firm: bool, fresh: list[_Result], room: int
    ) -> tuple[_Result, bool]:
        """Any input may be a saved tensor, and a weight's gradient goes unread, so only the near is firm."""
        if fresh[0].position == position - 1 and self.kernels[position - 1].is_cube:
            return fresh[0], likeness(fresh[0].shape, shape) > _PERMUTED
        if not firm or position - chosen.position > _BACKWARD_REACH:
            return chosen, False
        # Of two gradients of one size, either may be the weight's.
        one, other = self.kernels[chosen.position], self.kernels[chosen.position + 1]
        if one.is_cube and other.is_cube and one.outputs == other.outputs:
            return chosen, False
        # A weight's gradient may hold as many elements as an activation, in other axes.
        likest = likeness(chosen.shape, shape)
        if one.is_cube and likest < _VIEW:
            return chosen, False
        sources = {
            result.position
            for result in fresh
            if position - result.position <= _BACKWARD_REACH and likeness(result.shape, shape) >= likest
        }
        return chosen, len(sources) <= room

    def _for_a_matmul(
        self, kernel: Kernel, slot: int, shape: Shape, near: list[_Result]
    ) -> tuple[list[_Result], list[_Result]]:
        """What it may read, and which of those are unread. Projections share an input, and form no chain."""

        kernels = self.kernels
        near = [
            r
            for r in near
            if likeness(r.shape, shape) is not _REGROUPED and not are_siblings(kernels[r.position], kernel)
        ]
        read_first = (r for r in near if r.reader is not None and not r.reader_slot)
        shared = (
            None
            if slot
            else next((r for r in read_first if are_siblings(kernels[r.reader or 0], kernel)), None)
        )
        fresh = [
            r for r in near if r.reader is None and (shared is None or r.position > (shared.reader or 0))
        ]
        return near, fresh

    def _first_read(
        self, position: int, shape: Shape, fresh: list[_Result], near: list[_Result], room: int
    ) -> tuple[_Result, bool]:
        """`fresh` holds the unread results, nearest first. The kernel has `room` for so many of them."""
        kernels, kernel = self.kernels, self.kernels[position]
        chosen, rivals = fresh[0], []
        if len(fresh) > 1:
            if in_turn := self._next_in_turn(position, fresh, near):
                likest = likeness(in_turn.shape, shape)
                others = (r for r in fresh if not are_twins(kernels[r.position], kernels[in_turn.position]))
                return in_turn, all(
                    likeness(r.shape, shape) < likest or are_twins(kernels[r.position], kernel)
                    for r in others
                )
            if chosen.position < position - 1 or likeness(chosen.shape, shape) < _VIEW:
                chosen = max(fresh, key=lambda result: likeness(result.shape, shape))
            likest = likeness(chosen.shape, shape)
            rivals = [
                r for r in fresh if r.position != chosen.position and likeness(r.shape, shape) >= likest
            ]
            batch = [r for r in rivals if are_twins(kernels[r.position], kernels[chosen.position])]
            if len(batch) >= room and chosen.position - batch[0].position < _MATCHES_WEIGHED:
                # As q, k and v are: made in turn, and then read in turn. Which is which matters
                # little if a twin of this kernel reads each.
                batch = [r for r in batch if chosen.position - r.position < _MATCHES_WEIGHED]
                return batch[-1], self._twins_ahead(position) >= len(batch)
            is_one_of_two = len(batch) == len(rivals) == room == 1 and chosen.position < position - 1
            if (
                is_one_of_two
                and position - batch[0].position < _NEIGHBOURHOOD
                and self._twins_ahead(position)
            ):
                # Made further apart, as the RoPE of q and of k are, they are still likeliest read in turn.
                return batch[0], False
        # Code reads what it has just made, but a slice reaches into any tensor that is alive.
        is_next = chosen.position == position - 1 and kernel.family is not _SLICE
        if (kernel.family is _SLICE and self._is_being_sliced(position, chosen, near)) or (
            math.prod(shape) == 1 and position - chosen.position > _NUMBER_REACH
        ):
            return chosen, False
        return chosen, (
            (is_next or len(rivals) < room)
            and (likeness(chosen.shape, shape) > _PERMUTED or kernel.is_cube)
            and not is_loop_over_tensors(kernels[chosen.position], kernel)
        )

    def _is_being_sliced(self, position: int, chosen: _Result, near: list[_Result]) -> bool:
        """Whether a like slice has just read another tensor, of which this may be the next part."""
        kernels = self.kernels
        return any(
            result.reader is not None
            and position - result.reader < _NEIGHBOURHOOD
            and are_siblings(kernels[result.reader], kernels[position])
            and not are_twins(kernels[result.position], kernels[chosen.position])
            for result in near
        )

    def _next_in_turn(self, position: int, fresh: list[_Result], near: list[_Result]) -> _Result | None:
        """If a twin of this kernel read one of a batch of twins' results, the next of that batch."""
        kernels = self.kernels
        if kernels[position].family is _SLICE:
            return None
        for read in near:
            if read.reader is not None and are_twins(kernels[read.reader], kernels[position]):
                batch = [
                    result
                    for result in fresh
                    if read.position < result.position < read.reader
                    and are_twins(kernels[result.position], kernels[read.position])
                ]
                return batch[-1] if batch else None
        return None

    def _twins_ahead(self, position: int) -> int:
        kernel = self.kernels[position]
        ahead = range(position + 1, min(len(self.kernels), position + _NEIGHBOURHOOD))
        return sum(are_twins(self.kernels[later], kernel) for later in ahead)

    def _read_again(self, position: int, shape: Shape, near: list[_Result]) -> tuple[_Result, bool]:
        """Every result that fits has a reader already, which this kernel may show to be the wrong one."""
        kernels, kernel = self.kernels, self.kernels[position]
        for result in near:
            reader = result.reader
            if reader is None or not 0 < position - reader < _NEIGHBOURHOOD:
                continue
            if self._has_better_claim(kernel, shape, result, len(near) > 1):
                links = self.links[reader]
                links[:] = [
                    k._replace(firm=False) if k.input_slot == result.reader_slot else k for k in links
                ]
                return result, False
        if kernel.family is _MATMUL and near[0].shape[-1:] != shape[-1:]:
            return near[0], False  # heads that were merged for one projection are no input of the next
        # Projections share their input, and the slices of one tensor come together.
        if kernel.family in (_MATMUL, _SLICE):
            read = next((result for result in near if result.reader is not None), near[0])
            if read.reader is not None and are_siblings(kernels[read.reader], kernel):
                return read, any(k.firm and k.input_slot == read.reader_slot for k in self.links[read.reader])
        alike = (result for result in near if likeness(result.shape, shape) > _PERMUTED)
        return next(alike, near[0]), len(near) == 1

    def _has_better_claim(self, kernel: Kernel, shape: Shape, result: _Result, has_others: bool) -> bool:
        """Whether this kernel explains the result as well as its first reader, who would read another."""
        alike = _EQUAL if result.shape == shape else likeness(result.shape, shape)
        if alike < _VIEW:
            return False
        producer, reader = self.kernels[result.position], self.kernels[result.reader or 0]
        # A MatMul's second operand is most often a weight, which no kernel makes.
        if result.reader_slot and reader.family is _MATMUL and not kernel.is_cube:
            return True
        # Code seldom converts a tensor straight back, or converts it twice.
        if reader.op == producer.op and undoes(reader, producer):
            return True
        is_conversion = kernel.family is _LAYOUT or "cast" in kernel.words
        if is_conversion and are_twins(reader, kernel):
            return True
        read: Tensor = (reader.inputs or ())[result.reader_slot]
        return (
            has_others
            and alike is _EQUAL
            and kernel.family is not _SLICE
            and (reader.family is _SLICE or width(read.shape or ()) != width(result.shape))
        )
