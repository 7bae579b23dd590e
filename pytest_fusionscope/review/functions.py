"""What a stock operator computes, by its name. Sizes cannot show that a Gelu was lost, but names can."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.boundary import joins_two
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_already_fused, listed_family, stem

# Each function, the names that compute it, and the names that may hold it as a part.
_FUNCTIONS = {
    "an RMS norm": ("rmsnorm", ""),
    "a layer norm": ("layernorm", ""),
    "a group norm": ("groupnorm", ""),
    "a GELU": ("gelu|geglu", ""),
    "a SiLU": ("silu|swish|swiglu", ""),
    "a ReLU": ("relu", ""),
    "a sigmoid": ("sigmoid", "silu|swish|glu|gelu"),
    "a tanh": ("tanh", "gelu|geglu"),
    "a softmax": ("softmax", "attention"),
    "a rotation": ("rope|rotary", ""),
    "a clamp": ("clip|clamp", "quant"),
}
# A name made of these words alone says all that the kernel does.
_STOCK = re.compile(
    r"(inplace|add|bias|rms|layer|group(ed)?|batch|norm|matmul|mul|cast|(de)?quant|dynamic|swiglu|geglu|(fast)?gelu"
    r"|silu|swish|relu|softmax|rotary|positionembedding|(prompt|incre)?flashattention(score)?|conv[23]d|v\d)+"
)
# How many Adds and Muls each word accounts for.
_ARITHMETIC = {"add": "add|bias|matmul|conv", "mul": "(?<!mat)mul|glu|quant"}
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
    is_stock = all(_STOCK.fullmatch(stem(kernel.op)) for kernel in computing)
    # Plain arithmetic may be any function, written out.
    if not computing or not is_stock or any(kernel.family is OpFamily.ELEMENTWISE for kernel in computing):
        return ()
    old, new = _texts(before), _texts(computing)
    lost, written_out = [], any("attention" in text for text in new)
    for function, (computes, holds) in _FUNCTIONS.items():
        was, now = (sum(bool(re.search(computes, text)) for text in texts) for texts in (old, new))
        written_out |= now > was
        # One launch may stand for several side by side, but then it takes all their operands.
        if was > now and (not now or operands_gone) and not (holds and re.search(holds, " ".join(new))):
            lost.append(function)
    if not written_out:
        plain = Counter(word for kernel in before for word in _ARITHMETIC if _is_plain(kernel, word))
        plain.subtract({word: len(re.findall(words, " ".join(new))) for word, words in _ARITHMETIC.items()})
        # Siblings bring an Add each, which one packed launch does at once.
        siblings = sum(kernel.family is computing[0].family for kernel in before)
        lost += [
            f"{'an Add' if word == 'add' else 'a Mul'}"
            for word, left in plain.items()
            if left >= max(siblings, 1)
        ]
    return tuple(lost)


def _texts(kernels: Sequence[Kernel]) -> list[str]:
    """A graph compiler lists in a kernel's name the operators that it fused in."""
    listed = (not kernel.name.startswith("aclnn") and len(kernel.name) > len(kernel.op) for kernel in kernels)
    return [
        (kernel.name if is_listed and stem(kernel.op) in kernel.name.lower() else kernel.op)
        .lower()
        .replace("_", "")
        for kernel, is_listed in zip(kernels, listed, strict=True)
    ]


def _is_plain(kernel: Kernel, word: str) -> bool:
    return kernel.family is OpFamily.ELEMENTWISE and word in kernel.words
