"""A recorded operator as a person would write it. Names come from torch's own schema, never from the file."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.dataflow.recording.schemas import arguments_of, dtype_of, function_of
from pytest_fusionscope.tasks.code import Binds, Code, listed, number, quoted, size

_INFIX = {
    "add": ("+", Binds.SUM),
    "sub": ("-", Binds.SUM),
    "mul": ("*", Binds.PRODUCT),
    "div": ("/", Binds.PRODUCT),
    "mm": ("@", Binds.PRODUCT),
    "bmm": ("@", Binds.PRODUCT),
    "bitwise_and": ("&", Binds.AND),
    "bitwise_or": ("|", Binds.OR),
    "eq": ("==", Binds.COMPARISON),
    "ne": ("!=", Binds.COMPARISON),
    "lt": ("<", Binds.COMPARISON),
    "le": ("<=", Binds.COMPARISON),
    "gt": (">", Binds.COMPARISON),
    "ge": (">=", Binds.COMPARISON),
}
_PREFIX = {"neg": "-", "bitwise_not": "~"}
_FUNCTIONAL = frozenset({"silu", "gelu", "mish", "hardswish", "hardsigmoid", "softplus", "leaky_relu"})
# Their first operand is no more their subject than the others are.
_NO_METHODS = frozenset({"addmm", "baddbmm", "maximum", "minimum"})
_SIZES = frozenset({"size", "normalized_shape", "input_sizes", "output_size", "end", "N", "C", "HxW"})
_AXES = frozenset({"dim", "dims", "dim0", "dim1"})
_OVER_AN_AXIS = frozenset({"mean", "sum", "amax", "amin", "_softmax", "_log_softmax", "cumsum"})
_ATTENTION = ("attn_mask", "dropout_p", "is_causal", "scale")
# The public function that launches an operator, where only its first result is read. The values are the
# function, the arguments that go by position, and those that go by name.
_PUBLIC = {
    "_softmax": ("torch.softmax", ("self",), ("dim",)),
    "_log_softmax": ("torch.log_softmax", ("self",), ("dim",)),
    "constant_pad_nd": ("F.pad", ("self", "pad"), ("value",)),
    "embedding": ("F.embedding", ("indices", "weight"), ()),
    "native_layer_norm": ("F.layer_norm", ("input", "normalized_shape", "weight", "bias"), ("eps",)),
    "_fused_rms_norm": ("F.rms_norm", ("input", "normalized_shape", "weight"), ("eps",)),
    "native_group_norm": ("F.group_norm", ("input", "group", "weight", "bias"), ("eps",)),
    "native_batch_norm": (
        "F.batch_norm",
        ("input", "running_mean", "running_var", "weight", "bias"),
        ("training", "momentum", "eps"),
    ),
    "nll_loss_forward": ("F.nll_loss", ("self", "target", "weight"), ("reduction", "ignore_index")),
}
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


class Call:
    """One operator with its tensors as code."""

    def __init__(self, operator: Operator, tensor: Callable[[View], Code], device: str) -> None:
        self._operator, self._device, self._function = operator, device, function_of(operator)
        self.namespace, _, self.name = self._function._schema.name.partition("::")
        self._arguments = list(arguments_of(operator, tensor))
        self._given = {
            each.name: value
            for each, value in self._arguments
            if value is not None and not _says_nothing(each, value)
        }

    @property
    def results(self) -> int | None:
        """How many tensors it returns. None for a list."""
        returns = self._function._schema.returns
        return None if any("List" in str(each.type) for each in returns) else len(returns)

    def out_of_place(self) -> Code | None:
        """Of an operator in place: the expression for what it leaves there."""
        name = self.name.removesuffix("_")
        is_pointwise = torch.Tag.pointwise in self._function.tags or name in ("masked_fill", "tril", "triu")
        if self.namespace != "aten" or name == self.name or not is_pointwise:
            return None
        return self._infix(name) or self._method(name)

    def first_result(self, read: Collection[int]) -> Code | None:
        """Through a public function that gives only that. None if it has none, or others are read."""
        if self.namespace != "aten" or set(read) - {0} or self._given.get("half_to_float"):
            return None
        if self.name.startswith("_scaled_dot_product_") and "backward" not in self.name:
            return self._attention()
        if self.name not in _PUBLIC or (self.name == "embedding" and len(self._given) > 2):
            return None
        function, by_position, by_name = _PUBLIC[self.name]
        values = dict(self._given)
        if "reduction" in values:
            values["reduction"] = _REDUCTIONS.get(values["reduction"])
        arguments = [self._text(name, values.get(name)) for name in by_position]
        while arguments[-1] == "None" and self.name != "native_batch_norm":
            arguments.pop()
        arguments += [f"{name}={self._text(name, values[name])}" for name in by_name if name in values]
        return Code(f"{function}({listed(arguments)})")

    def _attention(self) -> Code:
        """Each device has an operator of its own for it, which the others lack."""
        values = self._given | {"attn_mask": self._given.get("attn_mask", self._given.get("attn_bias"))}
        arguments = [self._text(name, values.get(name)) for name in ("query", "key", "value")]
        arguments += [f"{name}={self._text(name, values[name])}" for name in _ATTENTION if values.get(name)]
        if len({(view.shape or ())[-3:-2] for view in self._operator.inputs[:2]}) > 1:
            arguments.append("enable_gqa=True")
        return Code(f"F.scaled_dot_product_attention({listed(arguments)})")

    def copied(self, *, is_written_later: bool) -> Code | None:
        """A Cast or a clone. One that is written later must not be its source."""
        source, made = self._given.get("self"), self._operator.outputs[0]
        if self.name not in ("_to_copy", "clone") or not isinstance(source, Code) or made is None:
            return None
        old = self._operator.inputs[0]
        if old.dtype != made.dtype:
            return source.then(f".to({dtype_of(made)}{', copy=True' if is_written_later else ''})")
        if not made.is_contiguous or old.is_contiguous:
            return source.then(".clone()")
        return source.then(
            ".clone(memory_format=torch.contiguous_format)" if is_written_later else ".contiguous()"
        )

    def code(self) -> Code:
        name = self.name
        if self.namespace != "aten" or "out" in self._given:
            return self.through_torch_ops()
        if found := self._infix(name) or self._indexing() or self._method(name):
            return found
        if name == "linalg_vector_norm":
            return Code(f"torch.linalg.vector_norm({self._argument_list()})")
        if name in _FUNCTIONAL:
            return Code(f"F.{name}({self._argument_list()})")
        native = getattr(torch._C._VariableFunctions, name, None)
        if native and native is vars(torch).get(name) and not name.startswith("_"):
            return Code(f"torch.{name}({self._argument_list()})")
        return self.through_torch_ops()

    def through_torch_ops(self, *, exact: bool = False) -> Code:
        overload = self._function._schema.overload_name
        suffix = f".{overload}" if overload and (exact or "out" in self._given) else ""
        return Code(f"torch.ops.{self.namespace}.{self.name}{suffix}({self._argument_list()})")

    def _infix(self, name: str) -> Code | None:
        operands = [self._code("other", value) for value in self._given.values()]
        if name in _PREFIX and len(operands) == 1:
            return Code(_PREFIX[name] + operands[0].within(Binds.ATOM), Binds.UNARY)
        if name == "rsub":
            name, operands = "sub", operands[::-1]
        if name not in _INFIX or len(operands) != 2 or not self._operator.inputs:
            return None
        symbol, binds = _INFIX[name]
        left = operands[0].within(binds + (binds is Binds.COMPARISON))
        return Code(f"{left} {symbol} {operands[1].within(binds + 1)}", binds)

    def _indexing(self) -> Code | None:
        target = self._given.get("self")
        if self.name == "copy_" and len(self._given) == 2 and target and target.text.endswith("]"):
            return Code(f"{target.text} = {self._text('src', self._given['src'])}", Binds.ANY)
        if self.name not in ("index", "index_put_") or self._given.get("accumulate"):
            return None
        indices = (each.within(Binds.ANY) if each else ":" for each in self._given["indices"])
        place = self._given["self"].then(f"[{listed(indices)}]")
        if self.name == "index":
            return Code(place.text)
        return Code(f"{place.text} = {self._text('values', self._given['values'])}", Binds.ANY)

    def _method(self, name: str) -> Code | None:
        subject, native = self._given.get("self"), vars(torch._C.TensorBase).get(name)
        if not (native and isinstance(subject, Code) and self._arguments[0][0].name == "self"):
            return None
        if name in _NO_METHODS or name.startswith("_") or getattr(torch.Tensor, name) is not native:
            return None
        return subject.then(f".{name}({self._argument_list(start=1)})")

    def _argument_list(self, start: int = 0) -> str:
        texts, by_name = [], False
        for each, _ in self._arguments[start:]:
            value = self._given.get(each.name)
            is_optional = each.has_default_value() or each.kwarg_only
            if each.name == "device" and not self._operator.inputs:
                texts.append(f"device={self._device}")
            elif value is None and is_optional:
                by_name = True
            else:
                by_name = by_name or (is_optional and each.name != "dim" and "Tensor" not in str(each.type))
                text = self._text(each.name, value)
                texts.append(f"{each.name}={text}" if by_name or each.kwarg_only else text)
        return listed(texts)

    def _text(self, name: str, value: Any) -> str:
        return self._code(name, value).within(Binds.ANY)

    def _code(self, name: str, value: Any) -> Code:
        if isinstance(value, Code):
            return value
        if name == "dim" and self._operator.inputs and self.name in _OVER_AN_AXIS:
            last = len(self._operator.inputs[0].shape or ()) - 1
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            value = -1 if value == last > 0 else value
        if isinstance(value, list):
            return Code(f"[{listed(self._text(name, each) for each in value)}]")
        if isinstance(value, str):
            return Code(quoted(value))
        if isinstance(value, bool) or not isinstance(value, int | float) or name in _AXES:
            return Code(str(value))
        text = size(value) if name in _SIZES and isinstance(value, int) else number(value)
        return Code(text, Binds.UNARY if value < 0 else Binds.ATOM)


def _says_nothing(argument: Any, value: Any) -> bool:
    if isinstance(value, Code):
        return False
    if value is torch.strided or value is torch.preserve_format or argument.name == "pin_memory":
        return True
    return bool(argument.has_default_value() and value == argument.default_value)
