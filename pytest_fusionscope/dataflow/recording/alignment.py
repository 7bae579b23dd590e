"""Lay a sequence of kernels over a recording's launches.

The device adds kernels and fuses others, and the recording may have fewer layers. So the kernels are covered
by stretches, each of which follows the recording from some place on, and several may use the same place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.dataflow.recording.tokens import COPIES, Token, by_input, kernel_tokens

# A stretch starts from so many kernels in a row that fit. Without sizes, names alone fit more easily.
_ANCHOR, _ANCHOR_BY_NAME = 3, 5
# A run of this length is not looked at again.
_SURE = 16
# How far a stretch looks for its next match, and how far back it reaches from its anchor.
_WINDOW, _REACH_BACK = 24, 48
# A short stretch that fits more different pieces of code than this says nothing.
_MOST_READINGS = 4
_MOST_PLACES_TRIED = 12
_UNKNOWN = "\0"
_FIRST_LETTER = 0x10000


class Pair(NamedTuple):
    position: int
    launch: int
    # How long the unbroken run of matches is that holds it.
    run: int


# The places in the recording that fit a stretch equally well. Only what all of them say is believed.
Readings = list[list[Pair]]


class Aligner:
    def __init__(self, recording: Recording, *, by_name: bool) -> None:
        self._recording, self._by_name = recording, by_name
        self._anchor = _ANCHOR_BY_NAME if by_name else _ANCHOR
        self._letters: dict[Token, str] = {}
        self.text = "".join(
            self._letters.setdefault(
                Token(launch.token.kind) if by_name else launch.token, chr(_FIRST_LETTER + len(self._letters))
            )
            for launch in recording.launches
        )
        for launch, letter in zip(recording.launches, self.text, strict=True):
            if not launch.inputs:  # a trace may show no tensor at all for one such as eye or rand
                self._letters.setdefault(Token(launch.token.kind), letter)
            for slot in launch.inputs[:1]:
                first = recording.operators[launch.operator].inputs[slot]
                self._letters.setdefault(by_input(launch.token.kind, first.elements), letter)
        self._anchors = {self.text[at : at + self._anchor] for at in range(len(self.text))}
        self._lines = [recording.lines[launch.operator] for launch in recording.launches]

    def stretches(self, kernels: Sequence[Kernel], wanted: range, *, cyclic: bool) -> Iterator[Readings]:
        """The kernels outside `wanted` are only its neighbours."""
        found = list(kernel_tokens(kernels, self._letters))
        is_wanted = [position in wanted for position, _ in found]
        text = "".join(self._letters.get(token, _UNKNOWN) for _, token in found)
        # Where sizes are known, the whole of a short chain or of a short recording is specific enough.
        whole = min(len(text), len(self.text))
        is_short = whole == 2 or len(self.text) == 1
        anchor = whole if is_short and not self._by_name else self._anchor
        runs, at = [0] * len(text), 0
        while at < len(text):
            could_start = runs[at] < _SURE and (is_short or text[at : at + anchor] in self._anchors)
            length = self._longest_run(text, at) if could_start else 0
            if length < anchor or length <= runs[at]:
                at += 1
                continue
            readings = self._readings(text, at, length, is_wanted, cyclic)
            if readings and len(readings[0]) >= min(anchor + 1, whole):
                for pair in readings[0]:
                    runs[pair.position] = max(runs[pair.position], pair.run)
                yield [
                    [Pair(found[index][0], *rest) for index, *rest in self._with_strangers(pairs, found)]
                    for pairs in readings
                ]
            at += length

    def _longest_run(self, text: str, start: int) -> int:
        length = place = 0
        while start + length < len(text):
            if (place := self.text.find(text[start : start + length + 1], place)) < 0:
                break
            length = run_length(text, start, self.text, place)
        return length

    def _readings(self, text: str, start: int, length: int, is_wanted: list[bool], cyclic: bool) -> Readings:
        recording = self._recording
        scored: dict[object, tuple[tuple[int, int], list[Pair]]] = {}
        places = list(islice(self._places(text[start : start + length]), _MOST_PLACES_TRIED + 1))
        for place in places if len(places) <= _MOST_PLACES_TRIED else ():
            low = max(0, start - _REACH_BACK)
            earlier = max(0, place - 2 * _REACH_BACK)
            back = _extended(
                text[low : start + length][::-1], 0, self.text[earlier : place + length][::-1], 0
            )
            pairs = [
                Pair(start + length - 1 - index, place + length - 1 - launch, run)
                for index, launch, run in reversed(back)
                if index >= length
            ]
            # Looking back may show a gap that holds the like of the run's first kernels, and so doubt them.
            first_sure = start + length - sum(index < length for index, _, _ in back)
            pairs += [
                pair for pair in _extended(text, start, self.text, place) if pair.position >= first_sure
            ]
            # Of equal fits, a block that repeats is the code of a layer.
            in_layers = cyclic and sum(
                recording.is_in_a_layer(recording.launches[pair.launch].operator) for pair in pairs
            )
            code = tuple((at, self._lines[launch]) for at, launch, _ in pairs if is_wanted[at])
            if code not in scored or (len(pairs), in_layers) > scored[code][0]:
                scored[code] = (len(pairs), in_layers), pairs
        best = max((score for score, _ in scored.values()), default=None)
        readings = [pairs for score, pairs in scored.values() if score == best]
        return readings if len(readings) <= _MOST_READINGS or length >= _SURE else []

    def _places(self, run: str) -> Iterator[int]:
        """Where the recording has this run. Layers of the same code, in the same setting, count once."""
        seen, place = set(), -1
        while (place := self.text.find(run, place + 1)) >= 0:
            end = place + len(run)
            setting = (
                self.text[max(0, place - _WINDOW) : end + _WINDOW],
                *self._lines[place:end],
            )
            if setting not in seen:
                seen.add(setting)
                yield place

    def _with_strangers(self, pairs: list[Pair], found: Sequence[tuple[int, Token]]) -> Iterator[Pair]:
        """A custom operator's kernel may have any name. It is known by standing alone in the same gap."""
        recording = self._recording
        for pair, following in zip(pairs, [*pairs[1:], None], strict=True):
            yield pair
            if following and following.position - pair.position == following.launch - pair.launch == 2:
                launch, token = recording.launches[pair.launch + 1], found[pair.position + 1][1]
                is_custom = not recording.operators[launch.operator].name.startswith("aten.")
                if is_custom and token[1:3] == launch.token[1:3] and token.kind not in COPIES:
                    yield Pair(pair.position + 1, pair.launch + 1, 1)


def run_length(one: str, start: int, other: str, other_start: int) -> int:
    length, most = 0, min(len(one) - start, len(other) - other_start)
    while length < most and one[start + length] == other[other_start + length]:
        length += 1
    return length


def _extended(text: str, at: int, recorded: str, place: int) -> list[Pair]:
    """Follow both from a match on, across short gaps, for as long as they go on fitting."""
    pairs: list[Pair] = []
    skipped = ""
    while run := run_length(text, at, recorded, place):
        matched = [Pair(at + step, place + step, run) for step in range(run)]
        at, place = at + run, place + run
        ahead, recorded_ahead = text[at : at + _WINDOW], recorded[place : place + _WINDOW]
        blocks = SequenceMatcher(None, ahead, recorded_ahead, autojunk=False).get_matching_blocks()[:-1]
        # A lone match may be chance, unless it comes soon, and more follow or either side ends there.
        credible = (
            block
            for block in blocks
            if block.size > 2
            or (
                max(block[:2]) <= 4
                and (
                    len(blocks) > 1
                    or at + block.a + block.size == len(text)
                    or place + block.b + block.size == len(recorded)
                )
            )
        )
        gap = next(credible, None)
        before, skipped = skipped, ahead[: gap.a] + recorded_ahead[: gap.b] if gap else ""
        # Beside a gap that holds its like, a kernel may as well be that one.
        while matched and text[matched[-1].position] in skipped:
            matched.pop()
        while matched and text[matched[0].position] in before:
            del matched[0]
        pairs += matched
        if not gap:
            break
        at, place = at + gap.a, place + gap.b
    return pairs
