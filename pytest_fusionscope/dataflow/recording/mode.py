"""The dispatch mode that notes each operator of a step."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_fusionscope.base.recorded_operators import Operator, Plain, View
from pytest_fusionscope.dataflow.recording.file import RECORDING_SCHEMA, Place, RecordingFile
from pytest_fusionscope.dataflow.recording.gradients import Gradients
from pytest_fusionscope.dataflow.recording.places import Places
from pytest_fusionscope.dataflow.recording.pointers import watching_pointers
from pytest_fusionscope.dataflow.recording.storages import Storages
from pytest_fusionscope.dataflow.recording.values import Values, plain_number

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
# These write into arguments that their schemas call read-only. The source is op-plugin: each hands the
# argument to its kernel as a result, or its page says that it is updated in place.
_UNDECLARED_WRITES = {
    "npu::npu_apply_rotary_pos_emb": ("query", "key"),
    "npu::npu_batch_gather_matmul": ("self",),
    "npu::npu_dequant_rope_quant_kvcache": ("k_cache", "v_cache"),
    "npu::npu_grouped_matmul_add": ("self",),
    "npu::npu_kv_rmsnorm_rope_cache": ("k_cache", "ckv_cache"),
    "npu::npu_mla_prolog": ("kv_cache", "kr_cache"),
    "npu::npu_mla_prolog_v2": ("kv_cache", "kr_cache"),
    "npu::npu_rope_quant_kvcache": ("k_cache", "v_cache"),
    "atb::_npu_group_topk": ("self",),
}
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
    tensor_lists: frozenset[str] = frozenset()


class _Taken(NamedTuple):
    argument: str
    item: int | None
    tensor: torch.Tensor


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
    written.update(_UNDECLARED_WRITES.get(func._schema.name, ()))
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
        frozenset(
            each.name for each in arguments if "List[" in str(each.type) and "Tensor" in str(each.type)
        ),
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


class _Depth(threading.local):
    operators = 0


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, outermost: FrameType | None) -> None:
        super().__init__()
        self._storages = Storages()
        self._values = Values(self._storages)
        self._gradients = Gradients()
        self._places = Places(outermost, self._note_buffer)
        self._operators: list[Operator] = []
        # Autograd runs a backward pass on a thread for each device.
        self._lock = threading.RLock()
        self._inside = _Depth()
        # The place of each autograd node, by its number. Each thread counts its own, so those that
        # checkpointing makes during a backward pass are kept apart, with that pass's id.
        self._nodes: dict[int, Place] = {}
        self._recomputed_nodes: dict[int, tuple[int, Place]] = {}
        self._next_node = {threading.get_ident(): torch.autograd._get_sequence_nr()}

    @contextmanager
    def running(self) -> Iterator[None]:
        # Under a mode, torch.compile gives a function up for good, unless it is told to stand aside.
        stance = getattr(torch.compiler, "set_stance", nullcontext)  # torch 2.6 has it
        with (
            stance("force_eager"),
            self._places.following_modules(),
            watching_pointers(self._note_pointer),
            self,
        ):
            yield

    def result(self) -> RecordingFile:
        # A buffer that the step replaced is state, which the next step reads anew.
        kept = {self._storages.view_of(each).storage: each for each in self._places.buffers()}
        for view in (view for operator in self._operators for view in operator.inputs):
            if view.source == "buffer" and view.storage not in kept:
                view.source = "input"
            elif view.source == "buffer" and self._storages.is_exposed(view):
                view.source = "unseen"
        self._values.settle(kept)
        self._gradients.settle(self._operators)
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
        schema = _schema_of(func)
        given = dict(zip(schema.arguments or map(str, range(len(args))), args, strict=False)) | kwargs
        with self._lock:  # the range of what it writes in place must be taken first
            for tensor in _tensors([given.get(name) for name in schema.written - schema.outputs]):
                if not self._storages.is_written(view := self._storages.view_of(tensor)):
                    self._values.bounds(tensor, view)
        # A mode runs with lazy conjugates switched off, though some kernels use them inside.
        with _exclude(torch._C.DispatchKey.Conjugate, False), _exclude(torch._C.DispatchKey.Negative, False):
            self._inside.operators += 1
            try:
                result = func(*args, **kwargs)
            finally:
                self._inside.operators -= 1
        with self._lock:
            self._note(func, schema, given, result)
        return result

    def _note_pointer(self, owner: Any) -> None:
        if self._inside.operators:  # an operator's own kernel, whose writes its schema gives
            return
        if isinstance(owner, torch.Tensor):
            if not torch._C._has_storage(owner):
                return
            owner = owner.untyped_storage()
        with self._lock:
            self._storages.expose(owner)

    def _note_buffer(self, buffer: torch.Tensor) -> None:
        view = self._storages.view_of(buffer)
        self._storages.mark(view, "buffer")
        self._values.note_buffer(buffer, view)

    def _note(self, func: Any, schema: _Schema, given: dict[str, Any], result: Any) -> None:
        storages, nodes = self._storages, self._new_nodes()
        place = self._place_of(nodes)
        if schema.short_name == "lift_fresh":  # a fake result has a storage of its own, but is no copy
            self._values.note_literal(given["self"], storages.view_of(result))
            return
        taken = list(_taken(given))
        inputs = [storages.view_of(each.tensor) for each in taken]
        outputs = self._outputs(schema, taken, inputs, result)
        if schema.short_name == "_local_scalar_dense":
            self._values.note_item(inputs[0], result)
        if schema.short_name in _ALLOCATIONS:
            for view in filter(None, outputs):
                storages.mark(view, "unseen")
            return
        if not any(outputs):  # a view, or a question about a tensor
            self._gradients.note_view((each.tensor for each in taken), nodes)
            return
        for (argument, item, tensor), view in zip(taken, inputs, strict=True):
            view.argument, view.item, view.needs_gradient = argument, item, tensor.requires_grad
            if argument in schema.outputs:
                storages.overwritten(view)
            else:
                storages.read(view)
            view.hooked = self._gradients.is_hooked(tensor, is_written=bool(view.writers))
            self._values.note_read(tensor, view)
        place, backward = self._attributed(place)
        number = self._places.number(place)
        operator = Operator(schema.name, number, tuple(inputs), tuple(outputs), {}, backward, schema.random)
        _keep_arguments(operator, schema, given, self._values)
        self._gradients.note(operator, place)
        self._operators.append(operator)
        is_pure = schema.name.startswith("aten.") and not schema.random
        views = {id(each.tensor): view for each, view in zip(taken, inputs, strict=True)}
        self._values.note_results(func if is_pure else None, given, views, outputs)
        for slot, output in enumerate(outputs):
            if output:
                storages.write(output, (len(self._operators) - 1, slot))

    def _outputs(
        self, schema: _Schema, taken: list[_Taken], inputs: list[View], result: Any
    ) -> list[View | None]:
        """Its results, then what it wrote in place and did not return. A mere view of an input is None."""
        view_of = self._storages.view_of
        written = [view_of(each.tensor) for each in taken if each.argument in schema.written]
        only_read = {view.storage for view in inputs} - {view.storage for view in written}
        results = [view_of(each) if isinstance(each, torch.Tensor) else None for each in _flat(result)]
        returned = {view.storage for view in results if view}
        outputs = [view if view and view.storage not in only_read else None for view in results]
        return [*outputs, *(view for view in written if view.storage not in returned)]

    def _new_nodes(self) -> range:
        """Autograd has made this operator's node already, and numbers its nodes in order."""
        thread, end = threading.get_ident(), torch.autograd._get_sequence_nr()
        new, self._next_node[thread] = range(self._next_node.get(thread, end - 1), end), end
        return new

    def _place_of(self, new: range) -> Place | None:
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


def _taken(given: dict[str, Any]) -> Iterator[_Taken]:
    for argument, value in given.items():
        if isinstance(value, torch.Tensor):
            yield _Taken(argument, None, value)
        elif isinstance(value, list | tuple):
            for item, element in enumerate(_flat(value)):
                if isinstance(element, torch.Tensor):
                    yield _Taken(argument, item, element)


def _keep_arguments(operator: Operator, schema: _Schema, given: dict[str, Any], values: Values) -> None:
    for name, value in given.items():
        if value is None or isinstance(value, torch.Tensor | torch.device | torch.Generator):
            continue
        is_list = isinstance(value, list | tuple)
        if is_list and (name in schema.tensor_lists or _tensors(value)):
            operator.lengths[name] = len(_flat(value))
        elif isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            operator.constants[name] = str(value).removeprefix("torch.")
        elif any(map(values.is_taken_out, _flat(value))):
            operator.lost += (name,)
        elif isinstance(value, Plain):
            operator.arguments[name] = _plain(value)
        elif is_list and all(isinstance(element, Plain) for element in value):
            operator.arguments[name] = list(map(_plain, value))
        else:
            operator.lost += (name,)


def _plain(value: Plain) -> Plain:
    return value if isinstance(value, str) else plain_number(value)
