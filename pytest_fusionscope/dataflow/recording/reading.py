"""What one stretch of an alignment says about each of its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.recorded_operators import Result, View
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.facts import Facts
from pytest_fusionscope.dataflow.graph import Link
from pytest_fusionscope.dataflow.recording.calls import Call, Port
from pytest_fusionscope.dataflow.recording.launches import Recording, any_layer
from pytest_fusionscope.dataflow.recording.results import Results
from pytest_fusionscope.dataflow.recording.tokens import kind_of


@dataclass
class Said:
    """About one kernel."""

    origin: Origin
    facts: Facts
    # How well its place is known. Where stretches overlap, the higher counts.
    strength: tuple[int, bool]
    links: list[Link] = field(default_factory=list)
    # Input slots whose writer is none of `aligned`, which holds the kernels of its stretch.
    from_outside: set[int | None] = field(default_factory=set)
    aligned: frozenset[int] = frozenset()
    # What to add to a position to find it in `aligned`.
    shift: int = 0


class Reading:
    def __init__(self, recording: Recording, calls: Sequence[Call], results: Results) -> None:
        self._recording, self._calls, self._results = recording, calls, results
        self._made: dict[Result, Port] = {
            (call.launch.operator, slot): port for call in calls for slot, port in call.gives.items()
        }
        self._operators = {call.launch.operator for call in calls}
        self._first = min(self._operators, default=0)
        self._first_reads: dict[object, Port] = {}

    def said(self) -> dict[int, Said]:
        aligned = frozenset(member for call in self._calls for member in call.members)
        return {member: said for call in self._calls for member, said in self._of_call(call, aligned)}

    def _of_call(self, call: Call, aligned: frozenset[int]) -> Iterator[tuple[int, Said]]:
        recording, index = self._recording, call.launch.operator
        operator, strength = recording.operators[index], (call.pair.run, recording.is_in_a_layer(index))
        is_exposed = index in self._results.rewritten or any(
            view.exposed for view in operator.outputs if view
        )
        for member in call.members:
            links = [link for link in call.links if link.consumer == member]
            tensors: dict[int | None, object] = {}
            reads = [(port, view) for port, view in call.reads if port.position == member]
            from_outside = set()
            for port, view in reads:
                writers = list(self._writers(view))
                if any(writer in self._results.rewritten for writer, _ in writers):
                    continue
                found = [self._made[each] for each in writers if each in self._made]
                links += [
                    Link(each.position, member, Evidence.RECORDED, True, each.slot, port.slot)
                    for each in found[::-1]
                ]
                if not found and view.source != "unseen" and all(w < self._first for w, _ in writers):
                    from_outside.add(port.slot)
                # A helper gathers from the whole allocation. A main kernel reads just its view.
                is_part = view.partial and member == call.pair.position and recording.is_read_as_it_lies(view)
                if port.slot in from_outside or (found and is_part):
                    first = self._first_reads.setdefault((view.storage, view.writers), port)
                    tensors[port.slot] = (first, view.order) if is_part else (first,)
            readers = {
                port.slot: [(r, recording.operators[r].backward) for r in self._readers((index, slot))]
                for slot, port in call.gives.items()
                if port.position == member
            }
            facts = Facts(
                operator.short_name,
                operator.known_arguments,
                member != call.pair.position,
                operator.backward,
                tensors,
                {port.slot: view for port, view in reads},
                operator.inputs,
                frozenset(s for s, each in readers.items() if any(b > operator.backward for _, b in each)),
                frozenset(
                    slot
                    for slot, each in readers.items()
                    if is_exposed or any(r not in self._operators and b == operator.backward for r, b in each)
                ),
                self._results.constant[index],
                self._results.repeats[index],
                is_exposed or recording.is_changed_later(index),
                varying=frozenset(operator.lost),
                index=index,
                recording=recording,
                taken=call.taken if member == call.pair.position else {},
                given=call.given if member == call.pair.position else {},
            )
            yield member, Said(recording.origin(index), facts, strength, links, from_outside, aligned)

    def _is_elided(self, index: int) -> bool:
        """A copy that launched no kernel of its own."""
        operator = self._recording.operators[index]
        is_copy = kind_of(operator.short_name) == "copy" and bool(operator.inputs)
        # The device cannot do without a write into a part of a tensor. Its kernel was only not aligned.
        is_needed = any(view and view.partial for view in operator.outputs)
        return is_copy and not is_needed and index not in self._operators and index > self._first

    def _writers(self, view: View) -> Iterator[Result]:
        """A copy into a part follows the writes before it, so it stands for them."""
        operators = self._recording.operators
        targets = (each for writer, _ in view.writers for each in operators[writer].inputs[:1])
        followed = {result for each in targets if each.source == "overwritten" for result in each.writers}
        waiting = [result for result in view.writers[::-1] if result not in followed]
        while waiting:
            writer, _ = result = waiting.pop()
            if self._is_elided(writer) and (earlier := self._recording.operators[writer].inputs[-1].writers):
                waiting += earlier[::-1]
            else:
                yield result

    def _readers(self, result: Result) -> Iterator[int]:
        waiting = list(self._recording.readers.get(result, ()))
        while waiting:
            reader = waiting.pop()
            further = self._recording.readers.get((reader, 0)) if self._is_elided(reader) else None
            if further:
                waiting += further
            else:
                yield reader


def agreed(readings: Sequence[dict[int, Said]]) -> dict[int, Said]:
    """What all of them say, for a stretch that fits several places in the code."""
    first, *others = readings
    common = {}
    for position, said in first.items():
        rivals = [each.get(position) for each in others]
        for rival in rivals:
            if not rival or (rival.links, rival.from_outside) != (said.links, said.from_outside):
                break
            origin, facts = common_origin(said.origin, rival.origin), _common_facts(said.facts, rival.facts)
            said = replace(said, origin=origin, facts=facts)
        else:
            common[position] = said
    return common


def common_origin(one: Origin, other: Origin) -> Origin:
    """The innermost functions that both are in, each with the earlier of their lines."""
    innermost = zip(one.frames[::-1], other.frames[::-1], strict=False)
    frames = [min(pair) for pair in takewhile(lambda pair: pair[0][:2] == pair[1][:2], innermost)]
    paths = {any_layer(each.path or "") for each in (one, other)}
    path = one.path if one.path == other.path else paths.pop() if len(paths) == 1 else None
    return Origin(tuple(frames[::-1]), one.module if one.module == other.module else None, path=path)


def _common_facts(one: Facts, other: Facts) -> Facts:
    one = one.agreeing_with(other.arguments)
    return replace(
        one,
        varying=one.varying | other.varying,
        changed_later=one.changed_later or other.changed_later,
        tensors={slot: name for slot, name in one.tensors.items() if other.tensors.get(slot) == name},
        saved=one.saved | other.saved,
        escaping=one.escaping | other.escaping,
        constant=one.constant and other.constant,
        repeats_itself=one.repeats_itself if one.repeats_itself == other.repeats_itself else None,
    )
