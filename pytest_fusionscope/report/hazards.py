"""A hazard that several kernels to build have in common is said once, and pointed to by a letter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.base.vocabulary import ItemKind


class Hazards:
    """The conditions of a removal or a call say whether it is safe at all, so they stay with their item."""

    def __init__(self, items: Sequence[Item], further: Iterable[str] = ()) -> None:
        builds = Counter(text for item in items if item.kind is ItemKind.BUILD for text in item.conditions)
        texts = dict.fromkeys([*(text for text, count in builds.items() if count > 1), *further])
        self.lettered = {text: _letter(index) for index, text in enumerate(texts)}

    def letters(self, texts: Iterable[str]) -> list[str]:
        return sorted({self.lettered[text] for text in texts if text in self.lettered})

    def shared(self, item: Item) -> list[str]:
        return [text for text in item.conditions if item.kind is ItemKind.BUILD and text in self.lettered]

    def own(self, item: Item) -> list[str]:
        return [text for text in item.conditions if text not in self.shared(item)]

    def pointer(self, item: Item) -> list[str]:
        """A line that sends the reader to the item's shared hazards, or none."""
        letters = self.letters(self.shared(item))
        return [f"see hazard{'s' * (len(letters) > 1)} {', '.join(letters)}"] if letters else []


def _letter(index: int) -> str:
    turn, letter = divmod(index, len(ascii_uppercase))
    return f"{ascii_uppercase[letter]}{turn or ''}"
