"""Read a fused operator's name as the operators that it lists: `AddRmsNorm` is an Add and an RmsNorm."""

from __future__ import annotations

import re
from functools import lru_cache

from pytest_fusionscope.catalogue.operators import ENTRIES, entry_of, stem

COLLECTIVES = ("allreduce", "allgather", "reducescatter", "alltoallv", "alltoall")
# The operators that other names are made of. Each computes what its name says, and no more.
_BASIC = """Add Mul Cast Clamp MatMul BatchMatMul GroupedMatmul Conv2D Conv3D RmsNorm LayerNorm GroupNorm
    BatchNorm Quantize DynamicQuant Dequantize Gelu Silu Relu Sigmoid Tanh Softmax Rope
    FlashAttentionScore PromptFlashAttention IncreFlashAttention"""


def _words() -> dict[str, tuple[str, ...]]:
    """Each word that may stand in a name, and the basic operators that it stands for."""
    words: dict[str, tuple[str, ...]] = {name: (name,) for name in COLLECTIVES}
    for entry in (*map(entry_of, map(stem, _BASIC.split())), *(entry for entry in ENTRIES if entry.parts)):
        parts = tuple(map(stem, (entry.parts or entry.name).split()))
        # Two letters, as in `Mm`, turn up in any name.
        words |= {stem(name): parts for name in (entry.name, *entry.spellings.split()) if len(name) > 2}
    return words


_WORDS = _words()
_WORD = re.compile("|".join(sorted(_WORDS, key=len, reverse=True)))


@lru_cache(maxsize=4096)
def operators_in(text: str) -> tuple[str, ...]:
    """The stems of the basic operators that any text mentions: `my_swiglu_kernel` gives silu and mul."""
    return tuple(part for word in _WORD.findall(text.lower().replace("_", "")) for part in _WORDS[word])


def parts_of(name: str) -> tuple[str, ...]:
    """By a stem: the basic operators that it lists, or nothing if it holds any other word."""
    return () if _WORD.sub("", name) else operators_in(name)


def mentions(text: str, *words: str) -> bool:
    """Whether the text holds one of these lower-case words, as it stands or under another name."""
    spelled_out = " ".join((text.lower(), *operators_in(text)))
    return any(word in spelled_out for word in words)
