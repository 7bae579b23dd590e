"""What a stock operator computes, by its name. Sizes cannot show that a Gelu was lost, but names can."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.boundary import joins_two
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.name_parts import mentions, operators_in, parts_of
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, is_already_fused, listed_family, stem

# Each function, the operator that computes it, and words for those that may hold it as a part.
_FUNCTIONS = {
    "an RMS norm": ("rmsnorm", ()),
    "a layer norm": ("layernorm", ()),
    "a group norm": ("groupnorm", ()),
    "a GELU": ("gelu", ()),
    "a SiLU": ("silu", ()),
    "a ReLU": ("relu", ()),
    "a sigmoid": ("sigmoid", ("silu", "gelu")),
    "a tanh": ("tanh", ("gelu",)),
    "a softmax": ("softmax", ("attention",)),
    "a rotation": ("rope", ()),
    "a clamp": ("clamp", ("quant",)),
}
# Plain arithmetic, and the families of which each operator accounts for one: a bias, or a scale.
_ARITHMETIC = {"an Add": ("add", CUBE_FAMILIES), "a Mul": ("mul", {OpFamily.QUANTISE})}
# Caching, folding and deleting copies remove none of these.
_INDISPENSABLE = frozenset(
    {
        OpFamily.NORM,
        OpFamily.ROPE,
        OpFamily.SOFTMAX,
        OpFamily.ACTIVATION,
        OpFamily.POOL,
        OpFamily.SCATTER,
        OpFamily.QUANTISE,
        OpFamily.FUSED,
        OpFamily.COMMUNICATION,
        OpFamily.FUSED_COMMUNICATION,
    }
)
# With one of these, a removed chain makes a constant: zeros, a mask or a table.
_CONSTANT = frozenset({"@fill", "cos", "sin", "tril", "triu"})
# Stock operators that a framework may fall back to writing out.
_DECOMPOSABLE = frozenset(
    {OpFamily.ATTENTION, OpFamily.NORM, OpFamily.ROPE, OpFamily.SOFTMAX, OpFamily.ACTIVATION}
)


def came_apart(before: Sequence[Kernel], after: Sequence[Kernel]) -> tuple[str, ...]:
    """The fused operators whose work more launches of stock operators now do."""
    old, new = ({stem(kernel.op) for kernel in side} for side in (before, after))
    gone = [kernel for kernel in before if stem(kernel.op) not in new]
    fused = [kernel for kernel in gone if _is_fused(kernel)]
    # Another stock operator with Casts or copies around it is a swap, not a decomposition.
    launches = [
        sum(not (k.family is OpFamily.LAYOUT or "cast" in k.words) for k in side) for side in (before, after)
    ]
    has_more = len(after) > len(before) if fused else launches[1] > launches[0]
    fused = fused or [kernel for kernel in gone if kernel.family in _DECOMPOSABLE]
    # A new fused kernel has an author, who may have a defect to mend. A graph compiler's has none.
    has_new_kernel = any(
        _is_fused(kernel)
        and not any(stem(kernel.op) in name for name in old)
        and kernel.op != "AutomaticBufferFusionOp"
        for kernel in after
    )
    return tuple(dict.fromkeys(kernel.op for kernel in fused)) if has_more and not has_new_kernel else ()


def _is_fused(kernel: Kernel) -> bool:
    """Or it may be: a kernel that no table lists is taken for someone's own."""
    is_stock = listed_family(kernel.op) or kernel.family is OpFamily.COMMUNICATION
    return is_already_fused(kernel.op, kernel.family) or not is_stock


def indispensable(removed: Sequence[Kernel]) -> tuple[str, ...]:
    """Those of the removed operators that a model cannot do without."""
    is_constant = any(kernel.words & _CONSTANT for kernel in removed)
    needed = (
        kernel.op
        for kernel in removed
        if (kernel.family in _INDISPENSABLE and not kernel.words & {"batchnorm", "viewcopy"})
        or (joins_two(kernel) and not is_constant)
    )
    return tuple(dict.fromkeys(needed))


def lost_functions(
    before: Sequence[Kernel], after: Sequence[Kernel], *, operands_gone: bool
) -> tuple[str, ...]:
    """What the before side computes, and the after side's stock operators do not."""
    computing = [kernel for kernel in after if kernel.family not in (OpFamily.LAYOUT, OpFamily.COMMUNICATION)]
    if not computing or not all(map(_name_says_all, computing)):
        return ()
    old, new = list(map(_text, before)), list(map(_text, computing))
    lost, written_out = [], mentions(" ".join(new), "attention")
    for function, (operator, holders) in _FUNCTIONS.items():
        was, now = (sum(operator in operators_in(text) for text in texts) for texts in (old, new))
        written_out |= now > was
        # One launch may stand for several side by side, but then it takes all their operands.
        if was > now and (not now or operands_gone) and not mentions(" ".join(new), *holders):
            lost.append(function)
    if written_out:
        return tuple(lost)
    # Siblings bring an Add each, which one packed launch does at once.
    siblings = sum(kernel.family is computing[0].family for kernel in before)
    for function, (operator, families) in _ARITHMETIC.items():
        was = sum(_is_plain(kernel, operator) for kernel in before)
        now = sum(part == operator or listed_family(part) in families for part in operators_in(" ".join(new)))
        if was - now >= max(siblings, 1):
            lost.append(function)
    return tuple(lost)


def _name_says_all(kernel: Kernel) -> bool:
    """Plain arithmetic may be any function, written out. What also communicates has options of its own."""
    is_open = kernel.family in (OpFamily.ELEMENTWISE, OpFamily.FUSED_COMMUNICATION)
    return not is_open and bool(parts_of(stem(kernel.op)))


def _text(kernel: Kernel) -> str:
    """A graph compiler lists in a kernel's name the operators that it fused in. A library names its call."""
    is_listed = not kernel.launch.call and stem(kernel.op) in kernel.name.lower()
    return kernel.name if is_listed and len(kernel.name) > len(kernel.op) else kernel.op


def _is_plain(kernel: Kernel, word: str) -> bool:
    return kernel.family is OpFamily.ELEMENTWISE and word in kernel.words
