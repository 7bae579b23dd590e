"""The common language of recorded operators and kernels: what is computed, in which dtype, at what size."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.base.tensors import Tensor, capture_name
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import ENTRIES, family_of, is_backward, stem
from pytest_fusionscope.dataflow.likeness import data_inputs

_KINDS = {
    name: each.kind or stem(each.name)
    for each in ENTRIES
    for name in (*map(stem, each.kernel_types), *each.calls.split())
}
_BY_FAMILY = {
    OpFamily.MATMUL: "matmul",
    OpFamily.ATTENTION: "attention",
    OpFamily.CONV: "conv",
    OpFamily.POOL: "pool",
}
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
COPIES = frozenset({"copy", "cast", "viewcopy"})
# What the device launches round a call, to bring its tensors into shape.
_HELPER_WORDS = frozenset({"@layout", "@slice", "cast", "broadcastto", "viewcopy", "memset"})
_MOST_HELPERS_AFTER = 3


class Token(NamedTuple):
    kind: str
    # Of the result. None where the capture has no shapes.
    dtype: str | None = None
    elements: int | None = None
    # For arithmetic, how many operands are no scalars.
    tensors: int = 0


def by_input(kind: str, elements: int | None) -> Token:
    """For a kernel whose result the capture does not show: by the size of its first input."""
    return Token(kind, "", elements)


def of_any_dtype(kind: str, elements: int | None) -> Token:
    """For a join: a trace does not give the dtype of a list of tensors, so ours may be a wrong guess."""
    return Token(kind, "any", elements)


def dtype_of(view: View) -> str:
    """As a capture spells it."""
    return capture_name(view.dtype)


@lru_cache(maxsize=2**14)
def kind_of(name: str) -> str:
    """`native_layer_norm_backward`, `LayerNormBackward` and `LayerNormGradV3` are one kind."""
    bare = re.sub(r"^(\w+::|_*(native|cudnn|miopen|mkldnn)_|_*npu_)", "", name)
    plain = re.sub("backward|backprop", "grad", stem(bare).replace("_", ""))
    plain = re.sub(r"(?<=.)(tensor|scalar)+$", "", plain)
    # Versions and forms of one operator: npu_mla_prolog_v3_functional, MlaPrologV3WeightNz, GeGluV3Backward.
    plain = re.sub(r"(?<=.)(?:v\d+)?(grad)?(?:v\d+)?(?:functional|weightnz)?$", r"\1", plain, count=1)
    if kind := _BY_FAMILY.get(family_of(plain)):
        if kind == "conv" and "grad" in plain:
            return "convgradweight" if "filter" in plain else "convgrad"
        return kind + "grad" * ("grad" in plain)
    return _KINDS.get(plain, plain)


def is_helper(kernel: Kernel) -> bool:
    return (
        kernel.launch.is_inserted
        or not kernel.words.isdisjoint(_HELPER_WORDS)
        or "genbitmask" in stem(kernel.op)
    )


def kernel_tokens(kernels: Sequence[Kernel], known: Container[Token]) -> Iterator[tuple[int, Token]]:
    """The position and token of each kernel that is no helper. Of several readings, a known one wins."""
    for api, group in groupby(range(len(kernels)), key=lambda position: kernels[position].launch.call):
        run, called = list(group), kind_of(api) if api else ""
        has_main = any(not is_helper(kernels[position]) for position in run)
        has_namesake = any(kind_of(kernels[position].op) == called for position in run)
        for position in run:
            kernel = kernels[position]
            if kernel.launch.is_compiled:
                continue
            if not is_helper(kernel):
                own = kind_of(kernel.op)
                kinds = [own] if own == called or not api else [] if has_namesake else [own, called]
                if has_namesake and called.endswith("grad") and own in ("convgradweight", "sum"):
                    kinds = [own]
            elif called in ("", "copy", "cast") and not kernel.launch.is_inserted:
                # In a trace, an operator that only moves data may be a call of its own, as slice_backward is.
                kinds = [kind_of(kernel.op)] * (not api and is_backward(kernel.op)) + _copy_kinds(kernel)
            else:
                kinds = [] if has_main or not api else [called]
            readings = [token for kind in kinds for token in _readings(kernels, position, kind)]
            token = next((each for each in readings if each in known), None)
            if token or (readings and not is_helper(kernel)):
                yield position, token or readings[0]


def _copy_kinds(kernel: Kernel) -> list[str]:
    if not kernel.words.isdisjoint({"transdata", "memset"}) or kernel.family is OpFamily.OTHER:
        return []
    return [next((word for word in ("cast", "viewcopy") if word in kernel.words), "copy")]


def _readings(kernels: Sequence[Kernel], position: int, kind: str) -> Iterator[Token]:
    kernel = kernels[position]
    if not kernel.outputs:
        yield Token(kind)
        yield from (by_input(kind, tensor.elements) for tensor in (kernel.inputs or ())[:1])
        return
    operands = [tensor for _, tensor in data_inputs(kernel)]
    if kind == "viewcopy":  # its result is the whole allocation that it writes into
        sources = [tensor for tensor in operands if tensor.dtype != "INT64"] or operands
        yield from (Token(kind, kernel.outputs[0].dtype, tensor.elements) for tensor in sources[-1:])
        return
    tensors = sum(each.shape != (1,) for each in operands) if kind in ARITHMETIC else 0
    for result in sorted(kernel.outputs, key=lambda tensor: -(tensor.elements or 0)):
        yield Token(kind, result.dtype, result.elements, tensors)
        if kernel.family is OpFamily.ASSEMBLE:
            yield of_any_dtype(kind, result.elements)
        # A padded or converted result has its true size only after its helpers.
        for helper in () if kind in COPIES else kernels[position + 1 : position + 1 + _MOST_HELPERS_AFTER]:
            same_call = helper.launch.is_inserted or helper.launch.call == kernel.launch.call != ""
            if not (same_call and is_helper(helper) and helper.outputs and reads(helper, result)):
                break
            result = helper.outputs[0]
            yield Token(kind, result.dtype, result.elements, tensors)


def reads(kernel: Kernel, tensor: Tensor) -> bool:
    return any((each.dtype, each.elements) == (tensor.dtype, tensor.elements) for each in kernel.inputs or ())
