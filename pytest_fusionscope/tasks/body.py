"""The replay's operators as lines of code: where it keeps an allocation, this keeps a variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Operator, View
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.dataflow.recording.allocations import Allocations, Version
from pytest_fusionscope.dataflow.recording.schemas import dtype_of
from pytest_fusionscope.tasks.arguments import SHORT_DTYPES, Argument, by_address, is_literal, viewed
from pytest_fusionscope.tasks.code import Binds, Code, Listing, UnwritableError, listed, number, size
from pytest_fusionscope.tasks.spelling import Call
from pytest_fusionscope.tasks.views import reshaping

# What to call a result, by its operator's short name.
_NOUNS = {
    "total": "add sum addcmul addcdiv",
    "difference": "sub rsub",
    "product": "mul mm bmm",
    "projected": "addmm baddbmm convolution",
    "quotient": "div",
    "power": "pow",
    "mean": "mean",
    "root": "sqrt",
    "inverse_root": "rsqrt",
    "negated": "neg",
    "joined": "cat stack",
    "normed": "native_layer_norm native_group_norm native_batch_norm fused_rms_norm npu_rms_norm",
    "activated": "silu gelu relu tanh sigmoid",
    "probabilities": "softmax safe_softmax",
    "log_probabilities": "log_softmax",
    "mask": "eq ne lt le gt ge bitwise_and bitwise_or bitwise_not logical_not",
    "selected": "where masked_fill index gather index_select embedding",
    "padded": "constant_pad_nd",
    "copied": "clone",
    "positions": "arange",
    "filled": "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full",
}
_NOUN_OF = {name: noun for noun, names in _NOUNS.items() for name in names.split()}
_TAKE_A_NUMBER = frozenset({"add", "sub", "mul", "div", "masked_fill", "fill"})


class Body:
    def __init__(
        self,
        memory: Allocations,
        site: Sequence[int],
        arguments: Sequence[Argument],
        listing: Listing,
        *,
        device: str,
        in_place: Collection[int] = (),
        wanted: Collection[Version] = (),
        detached: Callable[[View], bool] = lambda view: False,
    ) -> None:
        """Only the allocations in `in_place` are written as the model writes them, when they are arguments.

        `wanted` are results that will be asked for, though no operator may read them.
        """
        self._memory, self._site, self._listing, self._device = memory, site, listing, device
        self._in_place, self._wanted, self._is_detached = in_place, wanted, detached
        self._held: dict[Version, list[tuple[View, Code]]] = {}
        self._borrowed = {each.version[0] for each in arguments if not each.is_new}
        self._new = {each.version: each.tensor.view for each in arguments if each.is_new}
        for each in arguments:
            if not each.is_new:
                self._held.setdefault(each.version, []).append(
                    (each.tensor.view, listing.argument(each.name))
                )

    def value(self, tensor: RecordedTensor) -> Code:
        code = self._read(tensor.view, tensor.moment)
        if tensor.held_dtype not in (None, tensor.view.dtype):
            code = code.then(f".to({dtype_of(View(str(tensor.held_dtype), ()))})")
        return code if tensor.held_shape is None else code.then(reshaping(tensor.shape, tensor.held_shape))

    def _made(self, function: str, view: View, *arguments: str) -> Code:
        shape = f"[{listed(map(size, view.shape or ()))}]"
        return Code(
            f"torch.{function}({listed((shape, *arguments))}, dtype={dtype_of(view)}, device={self._device})"
        )

    def _read(self, view: View, moment: int, *, to_write: bool = False) -> Code:
        dtype_of(view)
        version = self._memory.version(view.storage, moment)
        if version in self._new and version not in self._held:
            base = self._new[version]
            self._held[version] = [(base, self._listing.hold("out", self._made("empty", base)))]
        held = self._held.get(version, [])
        if view.elements == 0 or (view.source == "overwritten" and not to_write and not held):
            return self._made("empty", view)
        if is_literal(view) and not held:
            constant = self._made("full", view, _literal(view).text)
            if not to_write:
                return constant
            held = self._held[version] = [(view, self._listing.hold("total", constant))]
        for base, code in held:
            if found := viewed(code, base, view, to_write=to_write):
                return found
        for base, code in () if to_write else held:
            if found := by_address(code, base, view):
                return found
        raise UnwritableError(
            f"we cannot write its view of {list(view.shape or ())} with strides {view.strides}"
        )

    def run(self, index: int) -> None:
        operator = self._memory.operators[index]
        written = {view.storage for view in operator.outputs if view} & {v.storage for v in operator.inputs}
        if written and self._ran_out_of_place(index):
            return
        for storage in written & self._borrowed - set(self._in_place):
            self._borrowed.remove(storage)
            version = self._memory.version(storage, index)
            self._held[version] = [
                (base, self._listing.hold("updated", code.then(".clone()")))
                for base, code in self._held.get(version, ())
            ]
        call = self._call(index, written)
        new = {
            slot: view for slot, view in enumerate(operator.outputs) if view and view.storage not in written
        }
        for storage in written:
            self._held[storage, index] = self._held.pop(self._memory.version(storage, index), [])
        if not new:
            self._listing.assign((), call.code())
            return
        variables = {slot: self._listing.variable(_noun(operator, view)) for slot, view in new.items()}
        for slot, view in new.items():
            self._held.setdefault((view.storage, index), []).append((view, variables[slot]))
        read = [slot for slot, view in new.items() if self._is_read(index, slot, view)]
        is_written_later = any(self._memory.writers[view.storage][-1] > index for view in new.values())
        alone = call.first_result(read) or call.copied(is_written_later=is_written_later)
        if alone or call.results == 1:
            self._listing.assign([variables.get(0)], alone or call.code())
        elif len(read) == 1:
            self._listing.assign([variables[read[0]]], call.code().then(f"[{read[0]}]"))
        else:
            count = call.results or len(operator.outputs)
            self._listing.assign([variables.get(slot) for slot in range(count)], call.code())

    def _is_read(self, index: int, slot: int, view: View) -> bool:
        readers = self._memory.readers.get((index, slot), ())
        return (view.storage, index) in self._wanted or any(reader in self._site for reader in readers)

    def _call(self, index: int, written: Collection[int]) -> Call:
        operator = self._memory.operators[index]

        def tensor(view: View) -> Code:
            if _is_a_number_to(operator, view):
                return _literal(view)
            code = self._read(view, index, to_write=view.storage in written)
            return code.then(".detach()") if self._is_detached(view) else code

        return Call(operator, tensor, self._device)

    def _ran_out_of_place(self, index: int) -> bool:
        """`x += y` on a result of the step is `x + y` to everything that reads it afterwards."""
        operator = self._memory.operators[index]
        made, dtypes = operator.outputs[0], {view.dtype for view in operator.inputs} - {"bool"}
        if made is None or made.storage in self._in_place or made.storage not in self._borrowed:
            return False
        held = self._held.get(self._memory.version(made.storage, index), [])
        if len(held) != 1 or held[0][0].elements != made.elements or dtypes - {made.dtype}:
            return False
        if not (code := self._call(index, ()).out_of_place()):
            return False
        self._borrowed.remove(made.storage)
        self._held[made.storage, index] = [(made, self._listing.hold(_noun(operator, made), code))]
        return True


def _literal(view: View) -> Code:
    value = float(view.value) if view.value in NOT_FINITE else view.value
    if isinstance(value, bool):
        return Code(str(value))
    if not isinstance(value, int | float):
        raise UnwritableError("a recorded constant is no number")
    return Code(number(value), Binds.UNARY if value < 0 else Binds.ATOM)


def _is_a_number_to(operator: Operator, view: View) -> bool:
    """Whether a Python number does just what this constant tensor does."""
    first, result = operator.inputs[0], operator.outputs[0]
    return (
        is_literal(view)
        and operator.short_name in _TAKE_A_NUMBER
        and view.argument in ("other", "value")
        and view is not first
        and view.shape == ()
        and result is not None
        and first.dtype == result.dtype == view.dtype
    )


def _noun(operator: Operator, made: View) -> str:
    if operator.short_name == "to_copy":
        return f"in_{SHORT_DTYPES.get(made.dtype) or str(dtype_of(made)).removeprefix('torch.')}"
    if operator.short_name in ("cos", "sin", "exp", "log"):
        return operator.short_name
    if operator.short_name == "mul" and len(operator.inputs) == 1:
        return "scaled"
    if operator.short_name in _NOUN_OF:
        return _NOUN_OF[operator.short_name]
    return "grad" if operator.backward else "index" if made.dtype == "int64" else "values"
