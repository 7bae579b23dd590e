"""The words by which a graph pattern knows an operator, beside its stem and its family."""

from __future__ import annotations

from functools import lru_cache

from pytest_fusionscope.catalogue.operators import family_of
from pytest_fusionscope.catalogue.pattern_language import words_for

# Each operator's word with two tensors, and with a tensor and a scalar.
_ARITHMETIC = {
    "add": ("sum", "shift"),
    "axpy": ("sum", "shift"),
    "assignadd": ("sum", "shift"),
    "sub": ("difference", "offset"),
    "rsub": ("difference", "offset"),
    "mul": ("product", "scale"),
    "div": ("quotient", "scale"),
}
_SYNONYMS = {
    "plain_matmul": "matmul mm addmm gemm",
    "batch_matmul": "batchmatmul bmm baddbmm",
    "static_quant": "ascendquant quantize quantperchannel quantpertensor",
    "select": "where maskedfill",
    "compare": "less lessequal greater greaterequal",
    "clip": "clipbyvalue clamp clampmin clampmax minimum maximum hardtanh",
    "dropout": "dropoutdomask",
    "concat": "pack concatd",
    "any_relu": "relu leakyrelu prelu",
    "topk": "topkv2 topkv3 topkd",
    "silugrad": "swishgrad",
}
_WORD_OF = {name: word for word, names in _SYNONYMS.items() for name in names.split()}


@lru_cache(maxsize=4096)
def pattern_words(words: frozenset[str], tensors: int | None) -> frozenset[str]:
    """`tensors` counts the operands that are not scalars. None is unknown, and gives both readings."""
    further = {_WORD_OF[word] for word in words if word in _WORD_OF}
    for name in words & _ARITHMETIC.keys():
        with_tensor, with_scalar = _ARITHMETIC[name]
        if tensors is None:
            further |= (
                {with_scalar} if words & {"muls", "adds", "subs", "divs"} else {with_tensor, with_scalar}
            )
        else:
            further.add(with_tensor if tensors > 1 else with_scalar)
    return words | further


def words_of(op: str, tensors: int | None = None) -> frozenset[str]:
    return pattern_words(words_for(op, family_of(op)), tensors)
