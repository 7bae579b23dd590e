"""A recording as the kernels that its operators would launch, with what is known of each result."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from pytest_fusionscope.base.origins import Frame, Origin
from pytest_fusionscope.base.recorded_operators import Operator, Result, View
from pytest_fusionscope.dataflow.recording.file import RecordingFile
from pytest_fusionscope.dataflow.recording.tokens import ARITHMETIC, Token, dtype_of, kind_of, of_any_dtype

# They make a number on the host.
_NO_KERNEL = frozenset({"scalar_tensor", "lift_fresh_copy"})
# Backward operators that launch a kernel for each gradient, in the order of launch: its kind, the inputs
# that it takes, and the output that it gives. The comments name the operator's inputs.
_SEVERAL_KERNELS = {
    # grad, input, weight
    "convolution_backward": (("convgrad", (2, 0), 0), ("convgradweight", (1, 0), 1), ("sum", (0,), 2)),
    # grad, self, other. On an NPU this is matmul's derivative, and the second factor's gradient comes first.
    "matmul_backward": (("matmul", (1, 0), 1), ("matmul", (0, 2), 0)),
    # grad, input, weight
    "npu_linear_backward": (("matmul", (0, 2), 0), ("matmul", (0, 1), 1)),
    # input, grad, weight
    "npu_convolution_backward": (("convgrad", (2, 1), 0), ("convgradweight", (0, 1), 1), ("sum", (1,), 2)),
}
_LEFT_BY_A_COMPILER = ("matmul", "conv", "attention")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Launch(NamedTuple):
    """One main kernel. `inputs` and `outputs` index the operator's, in the order that the kernel has them."""

    operator: int
    token: Token
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # It writes into what the launch before it made.
    continues: bool = False


class Recording:
    def __init__(
        self, name: str, file: RecordingFile, *, runs_as_recorded: bool = False, compiles: bool = False
    ) -> None:
        """With `runs_as_recorded`, each operator is one kernel. Otherwise they run as on an NPU.

        With `compiles`, code under torch.compile launches only the library calls that a compiler leaves.
        """
        self._runs_as_recorded = runs_as_recorded
        self.name, self.operators, self._places = name, file.operators, file.places
        self.schema, self.file = file.schema, file
        self.launches = [launch for index in range(len(file.operators)) for launch in self._launches(index)]
        if compiles:
            self.launches = [
                each
                for each in self.launches
                if not self.is_compiled(each.operator) or each.token.kind.startswith(_LEFT_BY_A_COMPILER)
            ]
        # The operator of each launch.
        self.launched_by = [launch.operator for launch in self.launches]
        self.trains = any(operator.backward for operator in file.operators)
        self._origins: dict[int, Origin] = {}

    @cached_property
    def readers(self) -> dict[Result, list[int]]:
        readers = defaultdict(list)
        for index, operator in enumerate(self.operators):
            for result in (result for view in operator.inputs for result in view.writers):
                readers[result].append(index)
        return dict(readers)

    @cached_property
    def _last_writers(self) -> dict[int, int]:
        """By storage. Code that was handed the memory may write it at any time, so it counts as the last."""
        end = len(self.operators)
        outputs = ((at, view) for at, each in enumerate(self.operators) for view in each.outputs if view)
        return {view.storage: end if view.exposed else at for at, view in outputs}

    def is_changed_later(self, index: int) -> bool:
        """Whether a later operator writes in place into what it reads or gives."""
        operator = self.operators[index]
        views = filter(None, (*operator.inputs, *operator.outputs))
        return any(self._last_writers.get(view.storage, index) > index for view in views)

    def is_read_as_it_lies(self, view: View) -> bool:
        """No helper gathers it first."""
        return view.is_contiguous or self._runs_as_recorded

    def is_contiguous_on_the_device(self, view: View) -> bool:
        """A CPU gives a new result the strides of its operands, where an NPU lays it out in order."""
        if self.is_read_as_it_lies(view):
            return True
        if len(view.writers) != 1 or view.partial:
            return False
        writer = self.operators[view.writers[0][0]]
        made = writer.outputs[view.writers[0][1]]
        is_new = all(read.storage != view.storage for read in writer.inputs)
        return is_new and made is not None and (made.shape, made.strides) == (view.shape, view.strides)

    def origin(self, operator: int) -> Origin:
        number = self.operators[operator].place
        if number not in self._origins:
            place = self._places[number]
            frames = tuple(Frame(*frame) for frame in place.frames)
            self._origins[number] = Origin(frames, place.module_class, path=place.module)
        return self._origins[number]

    @cached_property
    def lines(self) -> list[int]:
        """For each operator, a number that it shares with the same call in every other layer."""
        numbers: dict[object, int] = {}
        places = [
            numbers.setdefault((place.frames, place.module and any_layer(place.module)), len(numbers))
            for place in self._places
        ]
        keys = ((places[each.place], each.name, each.backward) for each in self.operators)
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    def is_compiled(self, operator: int) -> bool:
        return self._places[self.operators[operator].place].compiled

    def is_in_a_layer(self, operator: int) -> bool:
        return bool(_LAYER_NUMBER.search(self._places[self.operators[operator].place].module or ""))

    def _launches(self, index: int) -> Iterator[Launch]:
        operator = self.operators[index]
        name, outputs = operator.short_name, operator.outputs
        made = tuple(slot for slot, view in enumerate(outputs) if view)
        taken = tuple(range(len(operator.inputs)))

        def launch(
            kind: str, inputs: Sequence[int], slots: tuple[int, ...], sized: View | None = None
        ) -> Launch:
            # A vendor's operator may give an empty tensor for a result that was not asked for.
            results = [view for slot in slots if (view := outputs[slot])]
            result = next((view for view in results if view.elements != 0), results[0])
            tensors = sum(
                view.shape not in ((), (1,)) for view in operator.inputs if view.source != "overwritten"
            )
            token = Token(kind, dtype_of(result), (sized or result).elements, tensors * (kind in ARITHMETIC))
            if self._runs_as_recorded and name in ("cat", "stack"):
                token = of_any_dtype(kind, token.elements)
            return Launch(index, token, tuple(slot for slot in inputs if slot in taken), slots)

        if not made or name in _NO_KERNEL or operator.name.startswith(("c10d.", "_c10d")):
            return
        if self._runs_as_recorded and name == "div" and "rounding_mode" in operator.arguments:
            yield launch(kind_of("TruncateDiv"), taken, made)  # a trace does not say which way it rounds
        elif name in ("addmm", "baddbmm"):
            yield launch("matmul", (1, 2, 0), made)
        elif self._runs_as_recorded and kind_of(name) != "copy":
            yield launch(kind_of(name), taken, made)
        elif parts := _SEVERAL_KERNELS.get(name):
            yield from (launch(kind, inputs, (slot,)) for kind, inputs, slot in parts if slot in made)
        elif name == "npu_gather_backward":  # it takes the gradient and the index
            yield launch("zeros", (), made)
            yield launch("scatter", (1, 0), made)._replace(continues=True)
        elif name in ("slice_backward", "select_backward") and taken:
            yield launch("zeros", (), made)
            yield launch("viewcopy", taken, made, operator.inputs[0])._replace(continues=True)
        elif (kind := kind_of(name)) == "copy" and taken:
            result = outputs[made[0]]
            assert result
            if self._runs_as_recorded:
                yield launch(_copy_kind(operator, result), taken[-1:], made)
            elif name == "copy" and not result.is_contiguous:
                yield launch("viewcopy", taken, made)
            elif not self._only_mends_strides(operator, result):
                yield launch(_copy_kind(operator, result), taken[-1:], made)
        elif kind == "mul" and any(map(self._is_dropout_mask, operator.inputs)):
            yield launch("dropout", taken, made)
        elif not (kind == "bernoulli" or self._scales_a_mask(operator)):
            yield launch(kind, taken, made)

    def _only_mends_strides(self, operator: Operator, result: View) -> bool:
        """It makes a tensor contiguous that is so already on the device, which therefore copies nothing."""
        source = operator.inputs[-1]
        mends = operator.short_name == "clone" and result.is_contiguous and not source.is_contiguous
        return mends and self.is_contiguous_on_the_device(source)

    def _is_dropout_mask(self, view: View) -> bool:
        """On a CPU, dropout is three operators: draw a mask, scale it and multiply. An NPU has one kernel."""
        return any(self._scales_a_mask(self.operators[writer]) for writer, _ in view.writers)

    def _scales_a_mask(self, operator: Operator) -> bool:
        writers = (self.operators[writer] for view in operator.inputs for writer, _ in view.writers)
        return operator.name.startswith("aten.div_.") and any(w.short_name == "bernoulli" for w in writers)


def _copy_kind(operator: Operator, result: View) -> str:
    return "copy" if operator.inputs[-1].dtype == result.dtype else "cast"


def any_layer(path: str) -> str:
    """`model.layers.3.mlp` gives `model.layers.*.mlp`."""
    return _LAYER_NUMBER.sub("*", path)
