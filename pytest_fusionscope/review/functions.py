"""What a stock operator computes, by its name."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Launch
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.name_parts import operators_in, parts_of
from pytest_fusionscope.catalogue.operators import entry_of, general_name, listed_family, stem
from pytest_fusionscope.dataflow.boundary import has_operands, is_copy

_SEVERAL_NODES = re.compile(r"(?:[A-Z][A-Za-z0-9]{0,40}_\d{1,9}){2,9}")
# An operator on a list of tensors, or an optimiser's whole update.
ON_LISTS = re.compile(r"foreach(\w+?)(?:scalar|tensor)?(?:list)?|(?:fused|apply)(adam|sgd|adagrad)\w*")
COMMUNICATING = (OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION)


def computes(kernel: Kernel) -> bool:
    """More than a copy, or a call's helper."""
    return kernel.family is OpFamily.COMMUNICATION or (has_operands(kernel) and not is_copy(kernel))


def says_causal(name: str) -> bool:
    return "causal" in name.lower()


def less_sizes(kernels: Sequence[Kernel]) -> list[object]:
    """Equal for the same launches on inputs of another size."""
    return [
        (
            kernel.op,
            says_causal(kernel.name),
            *(
                [(each.dtype, each.shape == ()) for each in side or ()]
                for side in (kernel.inputs, kernel.outputs)
            ),
        )
        for kernel in kernels
    ]


def is_own(kernel: Kernel) -> bool:
    """Someone wrote it for this model, so its name proves nothing."""
    is_named_freely = (
        kernel.family in (OpFamily.UNKNOWN, OpFamily.FUSED) or "_" in kernel.op or kernel.uses_cube
    )
    return is_named_freely and kernel.family is not OpFamily.COMMUNICATION and not listed_family(kernel.op)


def is_renamed(was: Kernel, now: Kernel) -> bool:
    """One operator that takes a number in another way, or two of one's own whose names do not disagree."""
    if stem(was.op) == stem(now.op) and was.family is OpFamily.ELEMENTWISE and was.outputs == now.outputs:
        tensors = [[each for each in kernel.inputs or () if each.shape != ()] for kernel in (was, now)]
        return bool(tensors[0]) and tensors[0] == tensors[1]
    old, new = (set(operators_in(kernel.op)) for kernel in (was, now))
    is_alike = (was.inputs, was.outputs) == (now.inputs, now.outputs) and (old == new or not (old and new))
    return is_alike and is_own(was) and is_own(now)


def fused_in(name: str, op: str, launch: Launch) -> tuple[str, ...]:
    """A graph compiler lists in a kernel's name the nodes that it fused, as in `MatMul_3Gelu_4`."""
    nodes = operators_in(name) if _SEVERAL_NODES.fullmatch(name) else ()
    return launch.parts or (nodes if stem(op) in nodes else ())


def named_parts(kernel: Kernel) -> tuple[str, ...]:
    """The basic operators that its type or its name lists."""
    if on_lists := ON_LISTS.fullmatch(stem(kernel.op)):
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
            part
            for k in side
            if computes(k)
            for part in (operators_in(k.op) if is_own(k) else named_parts(k))
        )
        for side in (before, after)
    )
    return len(new.keys() - old.keys())


def came_apart(before: Sequence[Kernel], after: Sequence[Kernel]) -> tuple[str, ...]:
    """The operators whose work more launches of plainer stock operators now do."""

    def most_parts(side: Sequence[Kernel]) -> float:
        return max(math.inf if is_own(kernel) else len(named_parts(kernel)) for kernel in side)

    # Another stock operator with Casts or copies around it is a swap, unless they were parts of the first.
    launches = [sum(map(computes, side)) for side in (before, after)]
    has_more = launches[1] > launches[0] or (
        len(after) > len(before) and most_parts(after) < most_parts(before)
    )
    # A new kernel of one's own has an author, who may have a defect to mend.
    if not has_more or any(map(is_own, after)) or most_parts(after) > most_parts(before):
        return ()
    return tuple(dict.fromkeys(kernel.op for kernel in before if computes(kernel)))
