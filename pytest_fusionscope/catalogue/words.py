"""The words by which a pattern knows an operator."""

from __future__ import annotations

from functools import lru_cache

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import entry_of, family_of, stem, takes_a_number


def words_for(op: str, family: OpFamily, *further: str) -> frozenset[str]:
    """Those that every pattern may use: its stem, the operator that it counts as, and its family."""
    name = stem(op)
    entry = entry_of(name)
    return frozenset({name, stem(entry.counts_as or entry.name), f"@{family}", *further})


@lru_cache(maxsize=4096)
def pattern_words(words: frozenset[str], tensors: int | None) -> frozenset[str]:
    """With those of the graph patterns.

    `tensors` counts the operands that are not scalars. None is unknown, and gives both readings.
    """
    entries = list(map(entry_of, words))
    further = {each.group for each in entries if each.group}
    for with_tensor, with_scalar in (each.arithmetic for each in entries if each.arithmetic):
        if tensors is None:
            further |= {with_scalar} if any(map(takes_a_number, words)) else {with_tensor, with_scalar}
        else:
            further.add(with_tensor if tensors > 1 else with_scalar)
    return words | further


def words_of(op: str, tensors: int | None = None) -> frozenset[str]:
    return pattern_words(words_for(op, family_of(op)), tensors)
