"""A loop over tensors as torch._foreach calls, one for each operator of its body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensors, torch_name
from pytest_fusionscope.catalogue.operators import ENTRIES, general_name, stem
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called


class Function(NamedTuple):
    """A torch._foreach function that runs as one kernel."""

    name: str
    # The operands after the first, by their names in the schema of the single call, and its one keyword.
    operands: tuple[str, ...] = ()
    keyword: str | None = None


_UNARY = ("sqrt", "neg", "abs", "reciprocal", "exp", "sign", "zero")
_FUNCTIONS = {
    each.name: each
    for each in (
        *map(Function, _UNARY),
        *(Function(name, ("other",), "alpha") for name in ("add", "sub")),
        *(Function(name, ("other",)) for name in ("mul", "div", "maximum", "minimum")),
        *(Function(name, ("tensor1", "tensor2"), "value") for name in ("addcmul", "addcdiv")),
        Function("pow", ("exponent",)),
        Function("lerp", ("end", "weight")),
        Function("copy", ("src",)),
        Function("norm", ("ord",)),
    )
}
# Operators whose work the function of another does, by a kernel's stem or a recorded operator's name.
_ALSO = {
    "axpy": "add",
    "lpnorm": "norm",
    "linalg_vector_norm": "norm",
    "zeroslike": "zero",
    "tensormove": "copy",
    "cast": "copy",
}
_SPELT = {name: general_name(name) for each in ENTRIES for name in map(stem, each.kernel_types)}
FOREACH = _FUNCTIONS | {name: _FUNCTIONS[own] for name, own in (_SPELT | _ALSO).items() if own in _FUNCTIONS}


def from_kernels(body: Sequence[tuple[str, Tensors | None]], s: Draft) -> str:
    """`body` has each kernel's stem and inputs. A capture does not show which tensor is which."""
    lines = []
    for number, (op, inputs) in enumerate(body, start=1):
        function, suffix = FOREACH[op], f"_{number}" if len(body) > 1 else ""
        sized = sum(tensor.shape not in ((), (1,)) for tensor in inputs or ())
        if function.name == "norm":
            order = s.number(f"order{suffix}", None, "the p of the norms, most often 2")
            lines.append(f"results{suffix} = torch._foreach_norm(tensors{suffix}, {order})")
            continue
        if function.name == "copy":
            lines.append(f"torch._foreach_copy_(tensors{suffix}, sources{suffix})")
            continue
        lists = iter(["others", "thirds"][: max(sized - 1, 0)] if inputs else ["others", "thirds"])
        operands = [next(lists, "number") + suffix for _ in function.operands]
        if op == "square":
            operands = ["2"]
        elif f"number{suffix}" in operands:
            s.condition(
                f"number{suffix} is the loop's scalar, as a Python number: take .item() of a tensor once"
            )
        keywords = {}
        if function.keyword == "value" or (function.keyword and f"others{suffix}" in operands):
            meaning = f"the `{function.keyword}` of the loop's {function.name}, by default 1"
            keywords[function.keyword] = s.number(f"{function.keyword}{suffix}", None, meaning)
        lines.append(called(f"torch._foreach_{function.name}_", f"tensors{suffix}", *operands, **keywords))
    if any(FOREACH[op].name not in ("norm", "copy", "zero") for op, _ in body):
        s.condition(
            "a line that ends in _ changes its first list in place. If the loop keeps those tensors as they "
            "are, drop the _ and use the list that is returned"
        )
    if len(body) > 1:
        s.condition("each line stands for one operator of the loop: give it the lists that this one reads")
    return "\n".join(lines)


def from_recording(turns: Sequence[Sequence[Recorded]], s: Draft) -> str:
    """`turns` has the recorded operators of each turn."""
    lists = _Lists(s)
    lines = [_line(column, lists, s) for column in zip(*turns, strict=True)]
    owners: dict[int, int] = {}
    written = {view.storage for turn in turns for each in turn for view in each.operator.outputs if view}
    for number, turn in enumerate(turns):
        for view in (view for each in turn for view in (*each.operator.inputs, *each.operator.outputs)):
            is_written = view and view.storage in written and not view.partial
            if view and is_written and owners.setdefault(view.storage, number) != number:
                s.refuse("one turn reads what another wrote")
    if len(lines) > 1:
        lines.insert(0, "# Each line is the loop's next operator, and each list has a tensor for each turn.")
    return "\n".join(lines)


class _Lists:
    """A name for each list of tensors, so that one line can read what an earlier one wrote."""

    def __init__(self, s: Draft) -> None:
        self._s, self._names = s, dict[object, str]()

    def _name(self, tensors: Sequence[RecordedTensor], stem: str) -> tuple[str, bool]:
        key = tuple((each.view.storage, each.view.offset, each.shape) for each in tensors)
        if key in self._names:
            return self._names[key], False
        number = 1 + sum(name.startswith(stem) for name in self._names.values())
        self._names[key] = stem if number == 1 else f"{stem}_{number}"
        return self._names[key], True

    def read(self, tensors: Sequence[RecordedTensor]) -> str:
        name, is_new = self._name(tensors, _role(tensors[0]))
        return self._s.take(name, tuple(tensors)) if is_new else name

    def written(self, tensors: Sequence[RecordedTensor]) -> str:
        name, _ = self._name(tensors, "results")
        self._s.give(name, tuple(tensors))
        return name


def _role(tensor: RecordedTensor) -> str:
    """A name that tells the lists of an optimiser apart."""
    if tensor.view.source == "parameter":
        return "parameters"
    return "gradients" if tensor.maker and tensor.maker.operator.backward else "tensors"


def _line(calls: Sequence[Recorded], lists: _Lists, s: Draft) -> str:
    first = calls[0]
    results = [result for each in calls if (result := each.result())]
    if len({each.operator.name for each in calls}) > 1 or len(results) < len(calls):
        s.refuse("its turns differ")
    if first.tensor("out"):
        s.refuse("no call for a list writes into an `out`")
    if first.is_copy:
        sources = lists.read([each.inputs[0] for each in calls])
        targets = lists.written(results)
        empty = f"torch.empty_like(each, dtype=torch.{torch_name(results[0].view.dtype)})"
        return f"{targets} = [{empty} for each in {sources}]\ntorch._foreach_copy_({targets}, {sources})"
    function = FOREACH.get(first.name)
    if (
        function is None
        or first.argument("rounding_mode")
        or first.argument("dim")
        or first.operator.constants
    ):
        s.refuse("torch has no call for a list of these")
    operands = [_operand(calls, name, lists, s) for name in ("self", *function.operands)]
    keywords = {}
    if function.keyword and any(each.argument(function.keyword, default=1) != 1 for each in calls):
        keywords[function.keyword] = _operand(calls, function.keyword, lists, s)
        if function.keyword == "alpha" and not first.tensor("other"):  # a list plus a number takes no alpha
            operands[1] += f" * {keywords.pop('alpha')}"
    target = lists.written(results)
    if first.operator.name.split(".")[1].endswith("_"):
        return called(f"torch._foreach_{function.name}_", *operands, **keywords)
    return f"{target} = {called(f'torch._foreach_{function.name}', *operands, **keywords)}"


def _operand(calls: Sequence[Recorded], name: str, lists: _Lists, s: Draft) -> str:
    values = {each.argument(name, default=2 if name == "ord" else None) for each in calls}
    tensors = [tensor for each in calls if (tensor := each.tensor(name))]
    if len(values) == 1 and None not in values and name != "self":
        return s.number("number" if name == "other" else name, values.pop(), "")
    if len(tensors) < len(calls):
        s.refuse("its turns take different numbers")
    if name != "self" and tensors[0].shape == () and all(each.is_same(tensors[0]) for each in tensors):
        s.condition("the call is fused only for a Python number, and .item() waits for the device")
        return f"{s.take('number', tensors[0])}.item()"
    return lists.read(tensors)
