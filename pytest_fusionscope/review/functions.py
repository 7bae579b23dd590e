"""What a stock operator computes, by its name. Sizes cannot show that a Gelu was lost, but names can."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Launch
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.name_parts import operators_in, parts_of
from pytest_fusionscope.catalogue.operators import entry_of, general_name, is_backward, listed_family, stem
from pytest_fusionscope.dataflow.boundary import has_operands, is_copy

_SEVERAL_NODES = re.compile(r"(?:[A-Z][A-Za-z0-9]{0,40}_\d{1,9}){2,9}")
_PLAIN = "add sub mul div pow neg"
_NORM = (
    f"{_PLAIN} reducemean reducesum reducevar reducestd lpnorm squaresum squareddifference rsqrt sqrt "
    "reciprocal"
)
_QUANTISER = f"{_PLAIN} abs reducemax reciprocal round rint clamp clampmin clampmax maximum minimum cast"
# The operators in which each function is written out.
_INGREDIENTS = {
    function: frozenset(words.split())
    for function, words in {
        "rmsnorm": _NORM,
        "layernorm": _NORM,
        "groupnorm": _NORM,
        "batchnorm": _NORM,
        "gelu": f"{_PLAIN} tanh erf sigmoid",
        "silu": f"{_PLAIN} sigmoid exp reciprocal",
        "sigmoid": f"{_PLAIN} exp reciprocal",
        "relu": "maximum clamp clampmin",
        "clamp": "maximum minimum clampmin clampmax",
        "softmax": f"{_PLAIN} exp reducemax reducesum reciprocal",
        "rope": _PLAIN,
        "quantize": _QUANTISER,
        "dequantize": _PLAIN,
    }.items()
}
# What an operator does through an argument: a bias, or a scale.
_OPTIONS = {
    OpFamily.MATMUL: {"add", "dequantize"},
    OpFamily.CONV: {"add", "batchnorm"},
    OpFamily.QUANTISE: {"mul", "div"},
}
# Kernels of these families compute one function, which their name says.
_NAMED = frozenset(
    {
        OpFamily.ELEMENTWISE,
        OpFamily.ACTIVATION,
        OpFamily.NORM,
        OpFamily.ROPE,
        OpFamily.SOFTMAX,
        OpFamily.REDUCTION,
        OpFamily.QUANTISE,
        OpFamily.POOL,
    }
)
_MOVING = frozenset({OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL})


def computes(kernel: Kernel) -> bool:
    """More than a copy, or a call's helper."""
    return kernel.family is OpFamily.COMMUNICATION or (has_operands(kernel) and not is_copy(kernel))


def says_causal(name: str) -> bool:
    return "causal" in name.lower()


def is_own(kernel: Kernel) -> bool:
    """Someone wrote it for this model, so its name proves nothing."""
    is_named_freely = (
        kernel.family in (OpFamily.UNKNOWN, OpFamily.FUSED) or "_" in kernel.op or kernel.uses_cube
    )
    return is_named_freely and kernel.family is not OpFamily.COMMUNICATION and not listed_family(kernel.op)


def is_renamed(was: Kernel, now: Kernel) -> bool:
    """Two kernels of one's own with the same operands, whose names do not say different things."""
    old, new = (set(operators_in(kernel.op)) for kernel in (was, now))
    is_alike = (was.inputs, was.outputs) == (now.inputs, now.outputs) and (old == new or not (old and new))
    return is_alike and is_own(was) and is_own(now)


def fused_in(name: str, op: str, launch: Launch) -> tuple[str, ...]:
    """A graph compiler lists in a kernel's name the nodes that it fused, as in `MatMul_3Gelu_4`."""
    nodes = operators_in(name) if _SEVERAL_NODES.fullmatch(name) else ()
    return launch.parts or (nodes if stem(op) in nodes else ())


def _parts(kernel: Kernel) -> tuple[str, ...]:
    """The basic operators that its type or its name lists."""
    names = map(stem, fused_in(kernel.name, kernel.op, kernel.launch) or (kernel.op,))
    entries = ((name, entry_of(name)) for name in names)
    # A name that ends in "Quant" does not say which quantiser it holds.
    return tuple(
        "quantize" if part.startswith("dynamic") else part
        for name, entry in entries
        for part in parts_of(stem(entry.extends or entry.counts_as or name))
        or (stem(entry.kind) if entry.kind in ("add", "sub") else general_name(name),)
    )


def unexplained(before: Sequence[Kernel], after: Sequence[Kernel]) -> int:
    """How many of the operators that the after side's names list the before side lacks."""
    old, new = (
        Counter(
            part for k in side if computes(k) for part in (operators_in(k.op) if is_own(k) else _parts(k))
        )
        for side in (before, after)
    )
    return len(new.keys() - old.keys())


def came_apart(before: Sequence[Kernel], after: Sequence[Kernel]) -> tuple[str, ...]:
    """The operators whose work more launches of plainer stock operators now do."""

    def most_parts(side: Sequence[Kernel]) -> float:
        return max(math.inf if is_own(kernel) else len(_parts(kernel)) for kernel in side)

    # Another stock operator with Casts or copies around it is a swap, unless they were parts of the first.
    launches = [sum(map(computes, side)) for side in (before, after)]
    has_more = launches[1] > launches[0] or (
        len(after) > len(before) and most_parts(after) < most_parts(before)
    )
    # A new kernel of one's own has an author, who may have a defect to mend.
    if not has_more or any(map(is_own, after)) or most_parts(after) > most_parts(before):
        return ()
    return tuple(dict.fromkeys(kernel.op for kernel in before if computes(kernel)))


def lost_functions(
    before: Sequence[Kernel], after: Sequence[Kernel], *, operands_gone: bool
) -> tuple[str, ...]:
    """The before side's operators that the after side's stock operators do not account for."""
    working = [kernel for kernel in after if computes(kernel) and kernel.family not in _MOVING]
    if not all(map(_name_says_all, working)):
        return ()
    old, new = (Counter(part for kernel in side for part in _parts(kernel)) for side in (before, working))
    allowed = set().union(*(_INGREDIENTS.get(function, ()) for function in new - old))
    allowed = allowed.union(*(_OPTIONS.get(listed_family(part) or OpFamily.OTHER, ()) for part in new))
    has_attention = any(kernel.family is OpFamily.ATTENTION for kernel in working)
    lost = []
    for kernel in filter(_computes_a_function, before):
        if has_attention and kernel.family not in (OpFamily.NORM, OpFamily.ROPE):
            continue  # its scale, its mask, its soft cap and its dropout are arguments
        # One launch may stand for several side by side, but then it takes all their operands.
        is_one_of_several = not operands_gone and sum(other.op == kernel.op for other in before) > 1
        parts = set(_parts(kernel)) - allowed - {"cast"}
        if any(new[part] < old[part] and not (new[part] and is_one_of_several) for part in parts):
            lost.append(kernel.op)
    return tuple(dict.fromkeys(lost))


def _computes_a_function(kernel: Kernel) -> bool:
    """Arithmetic on indices and masks is left to the check of the operands."""
    result = kernel.outputs[0].dtype if kernel.outputs else ""
    return kernel.family in _NAMED and computes(kernel) and result not in ("BOOL", "INT32", "INT64")


def _name_says_all(kernel: Kernel) -> bool:
    """Plain arithmetic may be any function, written out. What also communicates has options of its own."""
    if kernel.family in (OpFamily.COMMUNICATION, OpFamily.ATTENTION):
        return not is_own(kernel) and not is_backward(kernel.op)
    is_open = kernel.family in (OpFamily.ELEMENTWISE, OpFamily.FUSED_COMMUNICATION)
    return not is_open and bool(parts_of(stem(kernel.op)))
