"""What a stock operator computes, by its name. Sizes cannot show that a Gelu was lost, but names can."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Launch
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.name_parts import COLLECTIVES, mentions, operators_in, parts_of
from pytest_fusionscope.catalogue.operators import entry_of, general_name, is_backward, listed_family, stem
from pytest_fusionscope.dataflow.boundary import has_operands, is_copy

_SEVERAL_NODES = re.compile(r"(?:[A-Z][A-Za-z0-9]{0,40}_\d{1,9}){2,9}")
_PLAIN = "add sub mul div pow neg"
_COMPOUND = f"{_PLAIN} lerp addcmul addcdiv axpy addn"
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
        "sgd": _COMPOUND,
        "adam": f"{_COMPOUND} sqrt rsqrt reciprocal maximum",
    }.items()
}
# Arithmetic that may stand for other arithmetic, as a product with the reciprocal does for a quotient.
_REWRITES = {
    operator: frozenset(stands_for.split())
    for operators, stands_for in {
        "add sub addn": "add neg addn",
        "mul div pow reciprocal": "mul div pow neg reciprocal",
        "sqrt rsqrt": "sqrt rsqrt pow div reciprocal",
        "lerp addcmul addcdiv axpy": _COMPOUND,
    }.items()
    for operator in operators.split()
}
# An operator on a list of tensors, or an optimiser's whole update.
_ON_LISTS = re.compile(r"foreach(\w+?)(?:scalar|tensor)?(?:list)?|(?:fused|apply)(adam|sgd)\w*")
_DROPOUT = re.compile(r"bernoulli|dropout", re.IGNORECASE)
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
COMMUNICATING = (OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION)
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
    if on_lists := _ON_LISTS.fullmatch(stem(kernel.op)):
        return ("lpnorm" if on_lists[1] == "norm" else on_lists[1] or on_lists[2],)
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
    lost = (*_lost_collectives(before, after), *_lost_arithmetic(before, after, operands_gone))
    return tuple(dict.fromkeys(kernel.op for kernel in lost))


def _lost_collectives(before: Sequence[Kernel], after: Sequence[Kernel]) -> list[Kernel]:
    """Those in whose place another kind runs. If none does, the work says so."""

    def kinds(kernel: Kernel) -> set[str]:
        return {kind for kind in (*COLLECTIVES, "broadcast") if mentions(kernel.op, kind)} - {"alltoallv"}

    heirs = [kernel for kernel in after if kernel.family in COMMUNICATING]
    if not heirs or not all(map(kinds, heirs)) or any(map(is_own, after)):
        return []
    running, halves = set().union(*map(kinds, heirs)), {"reducescatter", "allgather"}
    if "allreduce" in running or halves <= running:
        running |= {"allreduce", *halves}
    return [kernel for kernel in before if kernel.family in COMMUNICATING and kinds(kernel) - running]


def _lost_arithmetic(
    before: Sequence[Kernel], after: Sequence[Kernel], operands_gone: bool
) -> Iterator[Kernel]:
    working = [kernel for kernel in after if computes(kernel) and kernel.family not in _MOVING]
    # More launches of plain arithmetic may be any function, written out.
    is_written_out = len(working) > sum(map(computes, before)) and any(map(_is_arithmetic, working))
    if is_written_out or not all(map(_name_says_all, working)):
        return
    old, new = (Counter(part for kernel in side for part in _parts(kernel)) for side in (before, working))
    allowed = {"cast"}.union(
        *(_INGREDIENTS.get(function, ()) for function in new - old),
        *(_OPTIONS.get(listed_family(part) or OpFamily.OTHER, ()) for part in new),
        *(_REWRITES.get(_parts(kernel)[0], ()) for kernel in working if _is_arithmetic(kernel)),
    )
    # A GELU that is written with a sigmoid scales its argument. With no factor, that is a SiLU.
    if "gelu" in new - old and "silu" not in new - old and not any(map(_may_scale, before)):
        allowed.discard("sigmoid")
    attention = next((kernel for kernel in working if kernel.family is OpFamily.ATTENTION), None)
    for kernel in filter(_computes_a_function, before):
        if attention and _is_an_argument_of(attention, kernel):
            continue
        # One launch may stand for several side by side, but then it takes all their operands.
        is_one_of_several = not operands_gone and sum(other.op == kernel.op for other in before) > 1
        parts = set(_parts(kernel)) - allowed
        if any(new[part] < old[part] and not (new[part] and is_one_of_several) for part in parts):
            yield kernel


def _may_scale(kernel: Kernel) -> bool:
    tensors = sum(tensor.elements != 1 for tensor in kernel.inputs or ())
    return not {"mul", "div"}.isdisjoint(_parts(kernel)) and tensors < 2


def _is_an_argument_of(attention: Kernel, kernel: Kernel) -> bool:
    """Stock attention takes a scale, a mask and dropout, but no soft cap."""
    if _DROPOUT.search(kernel.op):
        takes_a_mask = any(tensor.dtype == "UINT8" for tensor in attention.inputs or ())
        return takes_a_mask or not attention.inputs or bool(_DROPOUT.search(attention.name))
    return kernel.family not in (OpFamily.NORM, OpFamily.ROPE) and _parts(kernel) != ("tanh",)


def _computes_a_function(kernel: Kernel) -> bool:
    """Arithmetic on indices and masks is left to the check of the operands."""
    result = kernel.outputs[0].dtype if kernel.outputs else ""
    is_named = kernel.family in _NAMED or is_backward(kernel.op) or _DROPOUT.search(kernel.op)
    is_named = is_named or _ON_LISTS.fullmatch(stem(kernel.op))
    return bool(is_named) and computes(kernel) and result not in ("BOOL", "INT32", "INT64")


def _is_arithmetic(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.ELEMENTWISE or stem(kernel.op).startswith("foreach")


def _name_says_all(kernel: Kernel) -> bool:
    """What also communicates has options of its own."""
    if kernel.family in (OpFamily.COMMUNICATION, OpFamily.ATTENTION):
        return not is_own(kernel) and not is_backward(kernel.op)
    if _is_arithmetic(kernel) or _ON_LISTS.fullmatch(stem(kernel.op)):
        return _parts(kernel)[0] in {*_REWRITES, *_INGREDIENTS, "lpnorm"}
    return kernel.family is not OpFamily.FUSED_COMMUNICATION and bool(parts_of(stem(kernel.op)))
