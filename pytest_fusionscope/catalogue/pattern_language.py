"""`Pattern(sequence=...)` as a motif. Each distinct set of words is one character to its expression."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from pytest_fusionscope.catalogue.extension_types import Pattern
from pytest_fusionscope.catalogue.operands import caveat
from pytest_fusionscope.catalogue.operators import FAMILY_NAMES, stem
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade
from pytest_fusionscope.catalogue.structure import InOrder

_WORD = re.compile(r"@[a-z-]+|[A-Za-z_]\w*")
_FIRST_LETTER = 0x4E00  # any long run of code points that mean nothing to `re`


def _as_word(token: str) -> str:
    return token if token.startswith("@") else stem(token)


def _compile(sequence: str, letters: Mapping[frozenset[str], str]) -> re.Pattern[str]:
    def letter_class(match: re.Match[str]) -> str:
        word = _as_word(match[0])
        return "[\\0" + "".join(letter for words, letter in letters.items() if word in words) + "]"

    return re.compile(_WORD.sub(letter_class, sequence), re.VERBOSE)


def check_pattern(pattern: Pattern) -> str | None:
    """What is wrong with a pattern, if anything."""
    if pattern.kind not in ("rejoin", "vector", "cube", "advice"):
        return f"has the unknown kind {pattern.kind!r}"
    if pattern.kind == "rejoin" and not pattern.becomes:
        return "rejoins kernels, so it needs `becomes`, the operator that they make up"
    for word in _WORD.findall(pattern.sequence):
        if word.startswith("@") and word[1:] not in FAMILY_NAMES:
            return f"names the unknown family {word}"
    try:
        compiled = _compile(pattern.sequence, {})
    except re.error as error:
        return f"has a malformed sequence: {error.msg}"
    return "matches an empty sequence" if compiled.match("") else None


def as_entry(pattern: Pattern) -> ReadyMade | Motif:
    motif = Motif(
        pattern.name,
        (),
        in_order=InOrder(pattern.sequence, pattern.kind),
        becomes=pattern.becomes if pattern.kind in ("rejoin", "vector") else None,
        hazards=tuple(pattern.hazards),
        action=pattern.action,
        advice=pattern.advice,
    )
    if not pattern.operator or pattern.kind == "advice":
        return motif
    return ReadyMade(
        pattern.operator, motif, tuple(map(caveat, motif.hazards)), pattern.operator, backward=None
    )


def words_in(sequence: str) -> frozenset[str]:
    return frozenset(map(_as_word, _WORD.findall(sequence)))


def compiled_for(
    sequence: str, kernels: Iterable[frozenset[str]]
) -> tuple[re.Pattern[str], dict[frozenset[str], str]]:
    """The expression, and the character that stands for each kernel's words in the text that it reads."""
    named = words_in(sequence)
    alphabet: dict[frozenset[str], str] = {}
    letters = {
        words: alphabet.setdefault(named & words, chr(_FIRST_LETTER + len(alphabet))) for words in kernels
    }
    return _compile(sequence, alphabet), letters
