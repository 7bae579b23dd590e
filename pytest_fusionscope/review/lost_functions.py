"""What a change no longer computes. Sizes cannot show that a Gelu was lost, but stock names can."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.name_parts import COLLECTIVES, mentions, parts_of
from pytest_fusionscope.catalogue.operators import is_backward, listed_family, stem
from pytest_fusionscope.dataflow.boundary import reorders
from pytest_fusionscope.review.functions import (
    COMMUNICATING,
    ON_LISTS,
    computes,
    is_own,
    named_parts,
    says_causal,
)

_PLAIN = "add sub mul div pow neg"
_COMPOUND = f"{_PLAIN} lerp addcmul addcdiv axpy addn"
_RMS = "add mul div pow reducemean reducesum lpnorm squaresum rsqrt sqrt reciprocal"
_CENTRING = "sub neg reducevar reducestd squareddifference"
_NORM = f"{_RMS} {_CENTRING}"
_QUANTISER = f"{_PLAIN} abs reducemax reciprocal round rint clamp clampmin clampmax maximum minimum cast"
_CLAMPED = f"{_PLAIN} clamp clampmin clampmax maximum minimum hardtanh relu"
# The operators in which each function is written out.
_INGREDIENTS = {
    function: frozenset(words.split())
    for function, words in {
        "rmsnorm": _RMS,
        "layernorm": _NORM,
        "groupnorm": _NORM,
        "batchnorm": _NORM,
        "gelu": f"{_PLAIN} tanh erf sigmoid",
        "silu": f"{_PLAIN} sigmoid exp reciprocal",
        "sigmoid": f"{_PLAIN} exp reciprocal",
        "relu": "maximum clamp clampmin",
        "clamp": "maximum minimum clampmin clampmax",
        "softmax": f"{_PLAIN} exp reducemax reducesum reciprocal",
        "logsoftmax": f"{_PLAIN} exp log reducemax reducesum reciprocal softmax",
        "softplus": f"{_PLAIN} exp log log1p abs relu maximum clampmin select",
        "mish": f"{_PLAIN} softplus tanh exp log log1p",
        "hardsigmoid": _CLAMPED,
        "hardswish": f"{_CLAMPED} hardsigmoid",
        **dict.fromkeys(("leakyrelu", "prelu", "threshold", "hardtanh"), f"{_CLAMPED} select"),
        **dict.fromkeys(("elu", "selu", "celu"), f"{_CLAMPED} select exp expm1"),
        "tanh": f"{_PLAIN} exp sigmoid",
        "softsign": f"{_PLAIN} abs",
        "logsigmoid": f"{_CLAMPED} sigmoid softplus exp log log1p abs",
        "glu": "sigmoid mul",
        "rope": f"{_PLAIN} roll reverse",
        "quantize": _QUANTISER,
        "dequantize": _PLAIN,
        "sgd": _COMPOUND,
        "adagrad": f"{_PLAIN} addcmul addcdiv axpy sqrt",
        "adam": f"{_COMPOUND} sqrt rsqrt reciprocal maximum",
    }.items()
}
# Unless one of these is among them, they are some other function.
_ESSENTIALS = {
    function: frozenset(words.split())
    for function, words in {
        "gelu": "tanh erf sigmoid",
        "silu": "sigmoid exp",
        "layernorm": _CENTRING,
        "groupnorm": _CENTRING,
        **dict.fromkeys(("elu", "selu", "celu"), "exp expm1"),
        "softplus": "log log1p",
        "lerp": "sub",
        "logsoftmax": "log",
        "addcdiv": "div reciprocal",
    }.items()
}
# How many sums and products of two like tensors a function holds at most. Any other is a residual or a gate.
_OF_TWO = {
    "add": {
        **dict.fromkeys(("gelu", "elu", "selu", "celu", "leakyrelu", "prelu", "softplus", "logsigmoid"), 1),
        "rope": 2,
        "dequantize": 1,
        "quantize": 1,
    },
    "mul": {
        **dict.fromkeys(("silu", "glu", "mish", "hardswish"), 1),
        **dict.fromkeys(("gelu", "rope", "rmsnorm", "layernorm", "groupnorm", "quantize", "dequantize"), 3),
    },
}
# Arithmetic that may stand for other arithmetic, as a product with the reciprocal does for a quotient.
_REWRITES = {
    operator: frozenset(stands_for.split())
    for operators, stands_for in {
        "add sub addn": "add neg addn",
        "mul div pow reciprocal": "mul div pow neg reciprocal",
        "sqrt rsqrt": "sqrt rsqrt pow mul div reciprocal",
        "lerp addcmul addcdiv axpy": _COMPOUND,
    }.items()
    for operator in operators.split()
}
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
_MOVING = frozenset({OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL})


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
    old, new = (
        Counter(part for kernel in side for part in named_parts(kernel)) for side in (before, working)
    )
    found = {part for part in new if part in old or part not in _ESSENTIALS or _ESSENTIALS[part] & old.keys()}
    arithmetic = [named_parts(kernel)[0] for kernel in working if _is_arithmetic(kernel)]
    scales_a_term = any(stem(kernel.op) == "axpy" for kernel in working)
    allowed = {"cast"}.union(
        *(_INGREDIENTS.get(function, ()) for function in found.intersection(new - old)),
        *(_OPTIONS.get(listed_family(part) or OpFamily.OTHER, ()) for part in new),
        *(_REWRITES.get(part, ()) for part in found.intersection(arithmetic)),
        _REWRITES["axpy"] if scales_a_term else (),
    )
    # A GELU that is written with a sigmoid scales its argument. With no factor, that is a SiLU.
    if "gelu" in new - old and "silu" not in new - old and not any(map(_may_scale, before)):
        allowed.discard("sigmoid")
    attention = next((kernel for kernel in working if kernel.family is OpFamily.ATTENTION), None)
    masking = _masking(before) if attention else []
    if attention and _takes_no_mask(attention):
        yield from masking
    unmasked = [kernel for kernel in before if kernel not in masking]
    yield from _lost_pairing("add", unmasked, after, new - old)
    if not attention:  # which multiplies by its dropout's mask
        yield from _lost_pairing("mul", unmasked, after, new - old)
    for kernel in filter(_computes_a_function, before):
        if attention and _is_an_argument_of(attention, kernel):
            continue
        if (
            not operands_gone
            and _applies_a_vector(kernel)
            and any(k.family is OpFamily.NORM for k in working)
        ):
            continue  # the norm takes it as its weight or its bias
        # One launch may stand for several side by side, but then it takes all their operands.
        is_one_of_several = not operands_gone and sum(other.op == kernel.op for other in before) > 1
        parts = set(named_parts(kernel)) - allowed
        if any(new[part] < old[part] and not (new[part] and is_one_of_several) for part in parts):
            yield kernel


def _takes_no_mask(attention: Kernel) -> bool:
    return 0 < len(attention.inputs or ()) <= 3 and not says_causal(attention.name)


def _lost_pairing(
    op: str, before: Sequence[Kernel], after: Sequence[Kernel], gained: Counter[str]
) -> list[Kernel]:
    """A residual or a gate is often read by the site anyway, so only counting shows that it went."""
    arithmetic = [kernel for kernel in after if _is_arithmetic(kernel) and computes(kernel)]
    # Other arithmetic may hold it, as Addcmul or an optimiser does, or a Sub for a Neg and an Add.
    simple = {"add", "mul"} | ({"sub"} if all(stem(kernel.op) != "neg" for kernel in before) else set())
    is_on_lists = any(ON_LISTS.fullmatch(stem(kernel.op)) for kernel in after)
    if is_on_lists or any(named_parts(kernel)[0] not in simple for kernel in arithmetic):
        return []
    old, new = ([kernel for kernel in side if _joins_two(op, kernel)] for side in (before, arithmetic))
    held = len(new) + sum(_OF_TWO[op].get(function, 0) * count for function, count in gained.items())
    held += sum(op in named_parts(kernel) for kernel in after if kernel not in arithmetic)
    if op == "add":
        held += sum(map(_adds_a_tensor, after))
        # Products whose results were summed become one product of their joined operands.
        if any(kernel.family is OpFamily.ASSEMBLE for kernel in after):
            held += max(0, sum(k.is_cube for k in before) - sum(k.is_cube for k in after))
    return old[-1:] if len(old) > held else []


def _masking(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those that apply a mask or a bias to the scores on their way to a softmax."""
    found, scores = [], None
    for kernel in reversed(kernels):
        size = kernel.outputs[0].elements if kernel.outputs else None
        if kernel.family is OpFamily.SOFTMAX or kernel.is_cube:
            scores = None if kernel.is_cube else size
        elif scores and size == scores and sum(each.elements != 1 for each in kernel.inputs or ()) > 1:
            found.append(kernel)
    return [kernel for kernel in found if named_parts(kernel)[0] in ("add", "maskedfill", "select")]


def _joins_two(op: str, kernel: Kernel) -> bool:
    shapes = [tensor.shape for tensor in kernel.inputs or () if tensor.elements != 1]
    is_of_like_matrices = len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0] or ()) > 1
    return named_parts(kernel) == (op,) and is_of_like_matrices and _computes_a_function(kernel)


def _adds_a_tensor(kernel: Kernel) -> bool:
    """A product may take a whole tensor in place of a bias."""
    if not (kernel.is_cube and kernel.inputs and kernel.outputs):
        return kernel.is_cube
    return any(each.elements == kernel.outputs[0].elements for each in kernel.inputs[2:])


def _applies_a_vector(kernel: Kernel) -> bool:
    sizes = {tensor.elements for tensor in kernel.inputs or ()} - {1}
    return named_parts(kernel) in (("mul",), ("add",)) and len(sizes) == 2


def _may_scale(kernel: Kernel) -> bool:
    tensors = sum(tensor.elements != 1 for tensor in kernel.inputs or ())
    return not {"mul", "div"}.isdisjoint(named_parts(kernel)) and tensors < 2


def _is_an_argument_of(attention: Kernel, kernel: Kernel) -> bool:
    """Stock attention takes a scale, a mask and dropout, but no cap on its logits."""
    if _DROPOUT.search(kernel.op):
        takes_a_mask = any(tensor.dtype == "UINT8" for tensor in attention.inputs or ())
        return takes_a_mask or not attention.inputs or bool(_DROPOUT.search(attention.name))
    caps = named_parts(kernel)[0] in ("clamp", "clampmax", "minimum")
    return kernel.family not in (OpFamily.NORM, OpFamily.ROPE, OpFamily.ACTIVATION) and not caps


def _computes_a_function(kernel: Kernel) -> bool:
    """Arithmetic on indices and masks is left to the check of the operands."""
    result = kernel.outputs[0].dtype if kernel.outputs else ""
    is_named = kernel.family in _NAMED or is_backward(kernel.op) or _DROPOUT.search(kernel.op)
    is_named = is_named or reorders(kernel) or ON_LISTS.fullmatch(stem(kernel.op))
    return bool(is_named) and computes(kernel) and result not in ("BOOL", "INT32", "INT64")


def _is_arithmetic(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.ELEMENTWISE or stem(kernel.op).startswith("foreach")


def _name_says_all(kernel: Kernel) -> bool:
    """What also communicates has options of its own."""
    if kernel.family in (OpFamily.COMMUNICATION, OpFamily.ATTENTION):
        return not is_own(kernel) and not is_backward(kernel.op)
    if _is_arithmetic(kernel) or ON_LISTS.fullmatch(stem(kernel.op)):
        return named_parts(kernel)[0] in {*_REWRITES, *_INGREDIENTS, "lpnorm"}
    is_known = stem(kernel.op) in _INGREDIENTS or parts_of(stem(kernel.op))
    return kernel.family is not OpFamily.FUSED_COMMUNICATION and bool(is_known)
