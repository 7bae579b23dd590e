"""The other places in a recording that launch the same kernels as a stretch.

A block stands for all its repeats, and these may be layers with other scalars or other wiring. What one
layer says therefore counts only as far as its twins say it too.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_fusionscope.dataflow.recording.alignment import run_length
from pytest_fusionscope.dataflow.recording.calls import Call
from pytest_fusionscope.dataflow.recording.launches import Recording
from pytest_fusionscope.dataflow.recording.reading import Said, common_origin


class _Twin(NamedTuple):
    # The launches that it repeats, and what to add to one of them to find its twin.
    launches: range
    shift: int
    is_whole: bool


class Twins:
    def __init__(self, recording: Recording, text: str, constant: list[bool]) -> None:
        """`text` has a letter for each launch, and `constant` an answer for each operator."""
        self._recording, self._text, self._constant = recording, text, constant
        self._operators = recording.launched_by

    def checked(self, said: dict[int, Said], calls: Sequence[Call], wanted: range) -> dict[int, Said]:
        """`said`, less what a twin contradicts. `wanted` is one repeat."""
        if said.keys().isdisjoint(wanted):
            return {}
        # Of a stretch that only reaches into the repeat, take as much as a repeat, lest it fit anywhere.
        first = max(min(wanted.start, calls[-1].pair.position + 1 - len(wanted)), calls[0].pair.position)
        calls = [call for call in calls if any(first <= at < first + len(wanted) for at in call.members)]
        said = dict(said)
        for twin in self._twins(calls[0].pair.launch, calls[-1].pair.launch + 1) if calls else ():
            for call in (each for each in calls if each.pair.launch in twin.launches):
                own, other, start = call.pair.launch, call.pair.launch + twin.shift, twin.launches.start
                is_wired_alike = self._wiring(own, start) == self._wiring(other, start + twin.shift)
                for member in said.keys() & call.members:
                    if is_wired_alike:
                        said[member] = self._shared(said[member], self._operators[other], twin.is_whole)
                    else:
                        del said[member]
        return said

    def _twins(self, start: int, end: int) -> Iterator[_Twin]:
        text, length, shifts, place = self._text, end - start, set(), -1
        own = text[start:end]
        while (place := text.find(own, place + 1)) >= 0:
            shifts.add(place - start)
        yield from (_Twin(range(start, end), shift, True) for shift in sorted(shifts - {0}))
        # A repeat may start in the middle of a layer, which leaves a part of the first and of the last.
        for shift in sorted(shifts):
            if shift + length in shifts and shift - length not in shifts:
                before = text[max(0, start + shift - length) : start + shift]
                alike = run_length(own[::-1], 0, before[::-1], 0)
                yield _Twin(range(end - alike, end), shift - length, False)
            if shift - length in shifts and shift + length not in shifts:
                alike = run_length(own, 0, text, end + shift)
                yield _Twin(range(start, start + alike), shift + length, False)

    def _wiring(self, launch: int, start: int) -> list[list[tuple[int, int]]]:
        """For each input that is written from `start` on, how many launches back, and in which output."""
        operators = self._operators
        inputs = (
            [
                (launch - bisect_left(operators, at), slot)
                for at, slot in view.writers
                if at >= operators[start]
            ]
            for view in self._recording.operators[operators[launch]].inputs
        )
        return sorted(filter(None, inputs))

    def _shared(self, said: Said, index: int, is_whole: bool) -> Said:
        facts = said.facts.agreeing_with(self._recording.operators[index].known_arguments)
        if facts.constant and not self._constant[index]:
            facts = replace(facts, constant=False)
        origin, other = said.origin, self._recording.origin(index)
        if is_whole and (origin.frames[-1:], origin.path) != (other.frames[-1:], other.path):
            origin = common_origin(origin, other)
        return (
            said
            if facts is said.facts and origin == said.origin
            else replace(said, origin=origin, facts=facts)
        )
