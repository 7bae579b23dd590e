"""The dispatch mode that notes each operator of a step, and none of its values."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_fusionscope.dataflow.recording.file import (
    RECORDING_SCHEMA,
    Argument,
    Operator,
    Place,
    RecordingFile,
)
from pytest_fusionscope.dataflow.recording.places import Places
from pytest_fusionscope.dataflow.recording.storages import Storages

# They launch nothing, and leave their result to be filled.
_ALLOCATIONS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
# They use their first input's shape or memory, and not its values.
_IGNORE_FIRST_INPUT = frozenset(
    [
        "copy_",
        "fill_",
        "zero_",
        "bernoulli_",
        "uniform_",
        "normal_",
        "exponential_",
        "random_",
        "zeros_like",
        "ones_like",
        "full_like",
        "rand_like",
        "randn_like",
        "randint_like",
        "new_zeros",
        "new_ones",
        "new_full",
    ]
)
_COMPOSITE = "CompositeImplicitAutograd"
_exclude = torch._C._SetExcludeDispatchKeyGuard


class _Schema(NamedTuple):
    name: str
    short_name: str = ""
    arguments: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    # Written, and not read.
    outputs: frozenset[str] = frozenset()
    random: bool = False


@cache
def _schema_of(func: Any) -> _Schema:
    if not hasattr(func, "_schema"):  # a higher-order operator, such as flex_attention
        return _Schema(f"higher_order.{func.name()}")
    short_name, arguments = func._schema.name.partition("::")[2], func._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    if torch.Tag.inplace_view in func.tags:
        written = set()
    # Collectives work in place, though their schemas do not say so.
    if func.namespace == "c10d" and arguments:
        written.add(arguments[0].name)
    outputs = {each.name for each in arguments if each.is_out}
    if short_name in _IGNORE_FIRST_INPUT:
        outputs.add(arguments[0].name)
    return _Schema(
        str(func),
        short_name,
        tuple(each.name for each in arguments),
        frozenset(written),
        frozenset(outputs),
        torch.Tag.nondeterministic_seeded in func.tags,
    )


@cache
def _is_composite(func: Any, device: str) -> bool:
    """Whether torch would run it as other operators. Under inference_mode these reach a mode whole."""
    if not hasattr(func, "_schema") or not torch._C._dispatch_has_kernel(func.name()):
        return False
    # Fake and meta tensors stand for a device that has no kernel of its own for it.
    own = ["CompositeExplicitAutograd", *([torch._C._dispatch_key_for_device(device)] * (device != "meta"))]
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(func.name(), _COMPOSITE) and not any(has(func.name(), key) for key in own)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, outermost: FrameType | None) -> None:
        super().__init__()
        self._storages = Storages()
        self._places = Places(
            outermost, lambda each: self._storages.mark(self._storages.view_of(each), "buffer")
        )
        self._operators: list[Operator] = []
        # Autograd runs a backward pass on a thread for each device.
        self._lock = threading.RLock()
        # The place of each autograd node, by its number. Each thread counts its own, so those that
        # checkpointing makes during a backward pass are kept apart, with that pass's id.
        self._nodes: dict[int, Place] = {}
        self._recomputed_nodes: dict[int, tuple[int, Place]] = {}
        self._next_node = {threading.get_ident(): torch.autograd._get_sequence_nr()}

    @contextmanager
    def running(self) -> Iterator[None]:
        # Under a mode, torch.compile gives a function up for good, unless it is told to stand aside.
        stance = getattr(torch.compiler, "set_stance", nullcontext)  # torch 2.6 has it
        with stance("force_eager"), self._places.following_modules(), self:
            yield

    def result(self) -> RecordingFile:
        # A buffer that the step replaced is state, which the next step reads anew.
        kept = {self._storages.view_of(each).storage for each in self._places.buffers()}
        for view in (view for operator in self._operators for view in operator.inputs):
            if view.source == "buffer" and view.storage not in kept:
                view.source = "input"
        return RecordingFile(RECORDING_SCHEMA, self._places.listed, self._operators)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:  # fake tensors ask this several times for each operator
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            device = next((each.device.type for each in _tensors(args)), "cpu")
            if _is_composite(func, device):
                with torch.overrides.enable_reentrant_dispatch(), self:  # autocast applies to its parts
                    return func._op_dk(getattr(torch._C.DispatchKey, _COMPOSITE), *args, **kwargs)
        # A mode runs with lazy conjugates switched off, though some kernels use them inside.
        with _exclude(torch._C.DispatchKey.Conjugate, False), _exclude(torch._C.DispatchKey.Negative, False):
            result = func(*args, **kwargs)
        with self._lock:
            schema = _schema_of(func)
            names = schema.arguments or map(str, range(len(args)))
            self._note(schema, dict(zip(names, args, strict=False)) | kwargs, result)
        return result

    def _note(self, schema: _Schema, given: dict[str, Any], result: Any) -> None:
        storages, place = self._storages, self._place_of_new_nodes()
        taken = [(name, tensor) for name, value in given.items() for tensor in _tensors(value)]
        inputs = [storages.view_of(tensor) for _, tensor in taken]
        written = {
            view.storage for (name, _), view in zip(taken, inputs, strict=True) if name in schema.written
        }
        only_read = {view.storage for view in inputs} - written
        outputs = [
            storages.view_of(each) if isinstance(each, torch.Tensor) else None for each in _flat(result)
        ]
        returned = {view.storage for view in outputs if view}
        outputs = [view if view and view.storage not in only_read else None for view in outputs]
        outputs += [
            storages.view_of(tensor)
            for (name, tensor), view in zip(taken, inputs, strict=True)
            if name in schema.written and view.storage not in returned
        ]
        if schema.short_name in _ALLOCATIONS:
            for view in filter(None, outputs):
                storages.mark(view, "unseen")
            return
        if not any(outputs):  # a view, or a question about a tensor
            return
        place, backward = self._attributed(place)
        self._operators.append(
            Operator(
                schema.name,
                self._places.number(place),
                tuple(
                    storages.overwritten(view) if name in schema.outputs else storages.read(view)
                    for (name, _), view in zip(taken, inputs, strict=True)
                ),
                tuple(outputs),
                {name: plain for name, value in given.items() if (plain := _plain(value)) is not None},
                backward,
                schema.random,
            )
        )
        for slot, output in enumerate(outputs):
            if output:
                storages.write(output, (len(self._operators) - 1, slot))

    def _place_of_new_nodes(self) -> Place | None:
        """Autograd has made this operator's node already, and numbers its nodes in order."""
        thread, end = threading.get_ident(), torch.autograd._get_sequence_nr()
        new, self._next_node[thread] = range(self._next_node.get(thread, end - 1), end), end
        task = torch._C._current_graph_task_id()
        if task < 0:
            self._recomputed_nodes.clear()
        if not new:
            return None
        place = self._places.here()
        if task < 0:
            self._nodes.update(dict.fromkeys(new, place))
        else:
            self._recomputed_nodes.update(dict.fromkeys(new, (task, place)))
        return place

    def _attributed(self, known: Place | None) -> tuple[Place, bool]:
        """Its place, and whether it is a backward operator. A recomputed forward operator is not."""
        node = torch._C._current_autograd_node()
        if node is None or self._places.in_a_module:
            return known or self._places.here(), False
        if torch.is_grad_enabled() and (place := known or self._places.here()).frames:
            return place, False
        number, current = node._sequence_nr(), torch._C._current_graph_task_id()
        task, place = self._recomputed_nodes.get(number, (current, Place()))
        return (self._nodes.get(number, Place()) if task == current else place), True


def _flat(value: Any) -> list[Any]:
    return [each for item in value for each in _flat(item)] if isinstance(value, list | tuple) else [value]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in _flat(value) if isinstance(each, torch.Tensor)]


def _plain(value: Any) -> Argument | None:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bool | int | str):
        return value
    is_axes = isinstance(value, list | tuple) and all(isinstance(each, int) for each in value)
    return list(map(int, value)) if is_axes else None
