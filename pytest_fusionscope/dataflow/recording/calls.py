"""One recorded launch on the device: its main kernel, its helpers, and which operand is which tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.work import is_tiled
from pytest_fusionscope.dataflow.graph import Link
from pytest_fusionscope.dataflow.likeness import Likeness, are_twins, data_inputs, likeness
from pytest_fusionscope.dataflow.recording.alignment import Pair
from pytest_fusionscope.dataflow.recording.launches import Launch, Recording
from pytest_fusionscope.dataflow.recording.tokens import dtype_of, is_helper, kind_of, reads


class Port(NamedTuple):
    """An input or output of a kernel. The slot is None where the capture has no shapes."""

    position: int
    slot: int | None


@dataclass(eq=False)
class Call:
    pair: Pair
    launch: Launch
    members: list[int]
    links: list[Link] = field(default_factory=list)
    # Where each of the operator's inputs is read, and where each of its outputs is finished.
    reads: list[tuple[Port, View]] = field(default_factory=list)
    gives: dict[int, Port] = field(default_factory=dict)
    # From the main kernel's input and output slots to the places of the operator's.
    taken: dict[int | None, int] = field(default_factory=dict)
    given: dict[int | None, int] = field(default_factory=dict)


def calls_of(kernels: Sequence[Kernel], pairs: Sequence[Pair], recording: Recording) -> list[Call]:
    calls: list[Call] = []
    spare: list[int] = []
    mains = {pair.position for pair in pairs}
    for pair in pairs:
        launch = recording.launches[pair.launch]
        operator, call = recording.operators[launch.operator], Call(pair, launch, [pair.position])
        start = max(calls[-1].members) + 1 if calls else 0
        same_operator = bool(calls) and calls[-1].launch.operator == launch.operator
        spare = (spare if same_operator else []) + _helpers(kernels, range(pair.position - 1, start - 1, -1))
        views = [operator.inputs[slot] for slot in launch.inputs]
        if launch.continues and same_operator:
            call.links.append(_helping(Port(calls[-1].pair.position, 0), Port(pair.position, 0), kernels))
        if not _take_inputs(kernels, call, views, spare, recording):
            continue
        after = _helpers(kernels, range(pair.position + 1, len(kernels)), mains)
        _give_outputs(kernels, call, [(slot, operator.outputs[slot]) for slot in launch.outputs], after)
        calls.append(call)
    return calls


def _helpers(kernels: Sequence[Kernel], positions: range, mains: set[int] | None = None) -> list[int]:
    """Those beside a main kernel that may be its own, in launch order."""
    found = []
    api = kernels[positions.start - positions.step].launch.call
    for position in positions:
        own = kernels[position].launch.call
        # A strided input is often gathered by a call of its own, just before.
        is_ours = own in (api, "") or (positions.step < 0 and kind_of(own) in ("copy", "dropoutgenmask"))
        if not (is_ours and is_helper(kernels[position])) or position in (mains or ()):
            break
        found.append(position)
    return sorted(found)


def _helping(writer: Port, reader: Port, kernels: Sequence[Kernel]) -> Link:
    slots = (writer.slot, reader.slot) if kernels[reader.position].inputs else (None, None)
    one_call = kernels[writer.position].launch.call == kernels[reader.position].launch.call
    return Link(writer.position, reader.position, Evidence.RECORDED, True, *slots, helps=one_call)


@dataclass(eq=False)
class _Operand:
    """An input of the main kernel, followed back through the helpers that prepare it."""

    port: Port
    tensors: list[Tensor]
    view: View | None = None

    def needs_help(self, main: Kernel, recording: Recording) -> bool:
        view, tensor = self.view, self.tensors[-1]
        if not view or tensor.dtype != dtype_of(view):
            return True
        is_gathered = len({each.dtype for each in self.tensors}) < len(self.tensors)
        # A MatMul reads a transposed matrix as it lies.
        is_taken = main.family is OpFamily.MATMUL and len(view.strides) == 2 and not view.partial
        return not (is_gathered or is_taken or recording.is_contiguous_on_the_device(view))

    @property
    def newest_writer(self) -> int:
        return self.view.writers[0][0] if self.view and self.view.writers else -1


def _take_inputs(
    kernels: Sequence[Kernel], call: Call, views: list[View], spare: list[int], recording: Recording
) -> bool:
    """False if the operands show that it is another call."""
    main = call.pair.position
    if kernels[main].inputs is None:
        _take_blind(kernels, call, views, spare)
        return True
    operands = [_Operand(Port(main, slot), [tensor]) for slot, tensor in _slots(kernels[main])]
    operands = operands[call.launch.continues :]
    slots = [operand.port.slot for operand in operands]
    places = {id(view): place for place, view in zip(call.launch.inputs, views, strict=True)}
    if call.launch.token.kind == "viewcopy" and len(views) == len(operands):
        for operand, view in zip(operands, views, strict=True):
            operand.view = view
    else:
        views = _assign(operands, views)
    for helper in spare[::-1]:
        if (source := _slots(kernels[helper])[:1]) and kernels[helper].outputs:
            if not (helped := _helped(kernels, main, helper, operands, spare, recording)):
                continue
            call.links.append(_helping(Port(helper, 0), helped.port, kernels))
            helped.port = Port(helper, source[0][0])
            helped.tensors.append(source[0][1])
        call.members.append(helper)
        spare.remove(helper)
    _assign([each for each in operands if not each.view], views)
    call.reads += [(each.port, each.view) for each in operands if each.view]
    call.taken = {
        slot: places[id(operand.view)] for slot, operand in zip(slots, operands, strict=True) if operand.view
    }
    factors = operands[:2] if call.launch.token.kind == "matmul" else ()
    return all(each.view or is_tiled(each.tensors[0]) for each in factors)


def _helped(
    kernels: Sequence[Kernel],
    main: int,
    helper: int,
    operands: Sequence[_Operand],
    spare: Sequence[int],
    recording: Recording,
) -> _Operand | None:
    """Helpers prepare the operands in order. Where only some have one, it is most often the newest."""
    made = (kernels[helper].outputs or ())[0]
    fitting = [each for each in operands if _could_prepare(kernels, helper, each)][::-1]
    needy = [each for each in fitting if each.needs_help(kernels[main], recording)] or fitting
    if kernels[helper].family in (OpFamily.SLICE, OpFamily.LAYOUT):
        takes_a_part = (_slots(kernels[helper])[0][1].elements or 0) > (made.elements or 0)
        needy = [each for each in needy if not each.view or each.view.partial == takes_a_part] or needy
    if sum(are_twins(kernels[each], kernels[helper]) for each in spare) < len(needy):
        needy.sort(key=lambda each: -each.newest_writer)
    return max(needy, key=lambda each: _agreement(each.tensors[-1], made), default=None)


def _agreement(wanted: Tensor, made: Tensor) -> tuple[bool, bool]:
    """The same shape is best, and next one that a view can give."""
    return wanted.shape == made.shape, likeness(wanted.shape or (), made.shape or ()) >= Likeness.VIEW


def _could_prepare(kernels: Sequence[Kernel], helper: int, operand: _Operand) -> bool:
    kernel, reader = kernels[helper], kernels[operand.port.position]
    made, wanted = (kernel.outputs or ())[0], operand.tensors[-1]
    if _size(made) != _size(wanted):
        return False
    if "transpose" not in kernel.words or "transpose" not in reader.words:
        return True
    # Transposes side by side mostly prepare an operand each. One call never transposes a tensor twice.
    is_permuted = likeness(made.shape or (), wanted.shape or ()) is Likeness.PERMUTED
    return not is_permuted and kernel.name != reader.name


def _size(tensor: Tensor) -> tuple[str, int | None]:
    return tensor.dtype, tensor.elements


def _slots(kernel: Kernel) -> list[tuple[int, Tensor]]:
    slots = list(data_inputs(kernel))
    if "viewcopy" in kernel.words:  # sizes and strides stand between its target and its source
        return slots[:1] + ([each for each in slots[1:] if each[1].dtype != "INT64"] or slots[1:2])[:1]
    return slots


def _assign(operands: Sequence[_Operand], views: list[View]) -> list[View]:
    """Give each operand a view, the best fits first and otherwise in order. Returns the views left over."""
    left = list(views)
    for wanted in (3, 2, 1):
        for operand in (each for each in operands if not each.view):
            index = next((at for at, view in enumerate(left) if _fit(operand.tensors, view) >= wanted), None)
            operand.view = None if index is None else left.pop(index)
    return left


def _fit(tensors: Sequence[Tensor], view: View) -> int:
    sized = [each for each in tensors if each.elements in (view.elements, view.distinct_elements)]
    if not sized or view.shape is None:
        return 0
    if all(each.dtype != dtype_of(view) for each in tensors):
        return 1
    return 3 if any(likeness(each.shape or (), view.shape) is Likeness.EQUAL for each in sized) else 2


def _take_blind(kernels: Sequence[Kernel], call: Call, views: list[View], spare: list[int]) -> None:
    """Without shapes, the call's first kernel stands for all that it reads."""
    main = call.pair.position
    call.members += spare
    call.links += [
        _helping(Port(helper, None), Port(main, None), kernels)
        for helper in spare
        if kernels[helper].family is not OpFamily.OTHER
    ]
    spare.clear()
    call.reads += [(Port(main, None), view) for view in views]
    if len(views) == 1:
        call.taken = {None: call.launch.inputs[0]}


def _give_outputs(
    kernels: Sequence[Kernel], call: Call, views: Sequence[tuple[int, View | None]], after: list[int]
) -> None:
    main = call.pair.position
    if not (outputs := kernels[main].outputs):
        call.gives = {slot: Port(main, None) for slot, _ in views}
        if len(views) == 1:
            call.given = {None: views[0][0]}
        return
    ends = [[(Port(main, slot), tensor)] for slot, tensor in enumerate(outputs)]
    for helper in after:
        unfinished = (
            end for end in ends if not any(_is_finished(end[-1][1], v, kernels[helper]) for _, v in views)
        )
        end = next((end for end in unfinished if reads(kernels[helper], end[-1][1])), None)
        if not (end and (made := kernels[helper].outputs)):
            break
        slot = max((at for at, _ in _slots(kernels[helper])), default=0)
        call.links.append(_helping(end[-1][0], Port(helper, slot), kernels))
        call.members.append(helper)
        end.append((Port(helper, 0), made[0]))
    for slot, view in views:
        fits = [(_fit([tensor for _, tensor in end], view) if view else 0, end) for end in ends]
        fit, end = max(fits, key=lambda each: each[0], default=(0, []))
        if fit or (end and len(outputs) == 1):
            call.gives[slot] = end[-1][0]
            call.given[end[0][0].slot] = slot
            ends.remove(end)


def _is_finished(tensor: Tensor, view: View | None, following: Kernel) -> bool:
    """Whether it is the operator's result already, so that a conversion of it belongs to another call."""
    if not view or view.shape is None or (tensor.dtype, tensor.elements) != (dtype_of(view), view.elements):
        return False
    if "viewcopy" in following.words and view.partial:
        return False
    return not is_tiled(tensor) and likeness(tensor.shape or (), view.shape) >= Likeness.VIEW
