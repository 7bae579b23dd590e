"""Match `Pattern.sequence` against kernels, by giving each distinct set of words one character."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.extension_types import Pattern
from pytest_fusionscope.catalogue.operators import FAMILY_NAMES, stem
from pytest_fusionscope.catalogue.words import words_for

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


class Matcher:
    def __init__(self, patterns: Iterable[Pattern], family_of: Callable[[str], OpFamily]) -> None:
        self._family_of = family_of
        self._patterns = tuple(patterns)
        named = (word for pattern in self._patterns for word in _WORD.findall(pattern.sequence))
        self._named = frozenset(map(_as_word, named))
        self._leading: dict[object, tuple[Pattern, int] | None] = {}
        self._letters: dict[frozenset[str], str] = {}
        self._compiled: dict[str, list[tuple[Pattern, re.Pattern[str]]]] = {}

    def has(self, *kinds: str) -> bool:
        return any(pattern.kind in kinds for pattern in self._patterns)

    def words_of(self, op: str) -> frozenset[str]:
        """For an operator that no kernel runs, such as the one that a rejoined chain becomes."""
        return words_for(op, self._family_of(op))

    def leading(self, kernels: tuple[frozenset[str], ...], kind: str) -> tuple[Pattern, int] | None:
        """The first pattern that matches two or more kernels from the first, and how many."""
        if (kernels, kind) not in self._leading:
            text = self.spell(kernels)
            matches = ((pattern, expression.match(text)) for pattern, expression in self.expressions(kind))
            self._leading[kernels, kind] = next(((p, m.end()) for p, m in matches if m and m.end() > 1), None)
        return self._leading[kernels, kind]

    def spell(self, kernels: Iterable[frozenset[str]]) -> str:
        """One character per kernel, so that a match's span is a range of kernels."""
        text = []
        # Kernels that no pattern tells apart share a letter, so new names seldom force a recompile.
        for words in map(self._named.intersection, kernels):
            if words not in self._letters:
                self._letters[words] = chr(_FIRST_LETTER + len(self._letters))
                self._compiled.clear()
            text.append(self._letters[words])
        return "".join(text)

    def expressions(self, kind: str) -> list[tuple[Pattern, re.Pattern[str]]]:
        """The patterns of one kind in catalogue order. Call it after `spell`."""
        if kind not in self._compiled:
            self._compiled[kind] = [
                (pattern, _compile(pattern.sequence, self._letters))
                for pattern in self._patterns
                if pattern.kind == kind
            ]
        return self._compiled[kind]
