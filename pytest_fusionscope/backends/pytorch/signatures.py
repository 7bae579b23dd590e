"""An ATen call as a row of a capture: its operator, and its tensors as cells."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.backends.pytorch.aten import operator_of
from pytest_fusionscope.backends.pytorch.events import Described
from pytest_fusionscope.backends.pytorch.operands import Call, Operand, call_of
from pytest_fusionscope.backends.pytorch.results import results_of

# The vocabulary's MatMul has its two factors first.
_ADDEND_FIRST = frozenset({"addmm", "addmm_activation"})


class Signature(NamedTuple):
    """A side that is not known is empty."""

    op: str
    inputs: Sequence[Operand] = ()
    outputs: Sequence[Operand] = ()
    # What attention does by a flag, which no operand shows: " (causal)", " (dropout)" or both.
    flags: str = ""

    def cells(self) -> tuple[str, str, str, str]:
        """The shapes and the dtypes of the inputs, and then of the outputs."""
        return (*_cells(self.inputs), *_cells(self.outputs))


def signature_of(event: Described, list_dtype: str = "") -> Signature:
    is_aten = event.name.startswith("aten::")
    op, call = operator_of(event.name) if is_aten else event.name, call_of(event, list_dtype)
    if call is None:
        return Signature(op)
    inputs = call.tensors
    if not is_aten:
        return Signature(op, inputs)
    outputs = results_of(call) or ()
    if event.name.endswith("_") and isinstance(call.at(0), Operand):  # in place
        outputs = inputs[:1]
    if call.name in _ADDEND_FIRST:
        inputs = [*inputs[1:3], *inputs[:1]]
    elif call.name == "copy":  # it does not read its target
        inputs = inputs[1:2]
    return Signature(
        _exactly(op, call, inputs, outputs),
        inputs,
        outputs,
        _attention_flags(call) if "Attention" in op else "",
    )


def _attention_flags(call: Call) -> str:
    """In every form of attention, the causal flag is the first after the dropout's probability."""
    numbers = [each for each in call.arguments if isinstance(each, bool | float)]
    dropout, *later = [*itertools.dropwhile(lambda each: isinstance(each, bool), numbers)] or [0.0]
    is_causal = next((each for each in later if isinstance(each, bool)), False)
    return (" (causal)" if is_causal else "") + (" (dropout)" if dropout else "")


def _exactly(op: str, call: Call, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str:
    """Some calls are another operator for certain arguments."""
    if op in ("Copy", "Cast") and inputs and outputs:
        return "Copy" if inputs[0].dtype == outputs[0].dtype else "Cast"
    if call.name in ("add", "sub") and call.at(2) not in (None, 1):
        return op.replace(call.name.capitalize(), "Axpy")
    if call.name == "div" and len(call.arguments) == 3 and not isinstance(call.at(2), Operand):
        return op.replace("Div", "TruncateDiv")  # it has a rounding mode
    if call.name in ("maximum", "minimum"):
        return operator_of(call.name)
    if call.name == "convolution" and call.at(6) is True:
        return "ConvTranspose"
    return op


def list_dtype(joining: Signature, later: Sequence[Signature], earlier: Sequence[Signature]) -> str:
    """The dtype of a list of tensors, which is that of its result's reader or of a part's maker, or ""."""
    made = {math.prod(result.shape) for result in joining.outputs}
    parts = {math.prod(part.shape) for part in joining.inputs}
    read = [tensor for other in later for tensor in other.inputs if math.prod(tensor.shape) in made]
    written = [tensor for other in earlier for tensor in other.outputs if math.prod(tensor.shape) in parts]
    return next((tensor.dtype for tensor in (*written, *read) if tensor.dtype), "")


def _cells(tensors: Sequence[Operand]) -> tuple[str, str]:
    shapes = ";".join(",".join(map(str, tensor.shape)) for tensor in tensors)
    return shapes, ";".join(tensor.dtype for tensor in tensors)
