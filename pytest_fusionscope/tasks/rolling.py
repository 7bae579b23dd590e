"""A loop is recorded turn by turn. This writes it as a loop again, over lists of the arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_fusionscope.tasks.code import listed
from pytest_fusionscope.tasks.functions import Function

# For each list, the names that its tensors have in the code that is written out.
Lists = Mapping[str, Sequence[str]]
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!=)")


def rolled(reference: Function, candidate: Function, lists: Lists) -> tuple[Function, Function] | None:
    """Both take the same arguments as before. None if the turns differ."""
    given = {name: names for name, names in lists.items() if listed(names) in listed(reference.parameters)}
    if not given or len({len(names) for names in lists.values()}) > 1:
        return None
    *lines, last = reference.body.split("\n")
    loop = _loop(lines, lists, given)
    if loop is None:
        return None
    joins = {f"{name} = [{listed(names)}]" for name, names in given.items()}
    bodies = (
        [*loop, _with_lists(last, lists)],
        [line for line in candidate.body.split("\n") if line not in joins],
    )
    elements = {each for names in lists.values() for each in names}
    if any(elements.intersection(_NAME.findall(line)) for body in bodies for line in body):
        return None
    unpacking = _unpacking(reference.parameters, given)
    one, other = (
        replace(function, parameters=("*inputs",), body="\n".join([*unpacking, *body]))
        for function, body in zip((reference, candidate), bodies, strict=True)
    )
    return one, other


def _unpacking(parameters: Sequence[str], given: Lists) -> list[str]:
    starts = {names[0]: (name, len(names)) for name, names in given.items()}
    elements, lines = {each for names in given.values() for each in names}, []
    for at, parameter in enumerate(parameters):
        if parameter in starts:
            name, length = starts[parameter]
            lines.append(f"{name} = list(inputs[{at or ''}:{at + length}])")
        elif parameter not in elements:
            lines.append(f"{parameter} = inputs[{at}]")
    return lines


def _with_lists(line: str, lists: Lists) -> str:
    for name, names in lists.items():
        line = re.sub(rf"\b{listed(names)}\b", f"*{name}", line)
    return re.sub(r"^return \*(\w+)$", r"return tuple(\1)", line)


def _loop(lines: Sequence[str], lists: Lists, given: Lists) -> list[str] | None:
    turn_of = {each: turn for names in lists.values() for turn, each in enumerate(names)}
    turns: list[list[str]] = [[] for _ in next(iter(lists.values()))]
    current = 0
    for line in lines:
        mentioned = {turn_of[name] for name in _NAME.findall(line) if name in turn_of}
        if len(mentioned) > 1 or min(mentioned, default=current) < current:
            return None
        current = min(mentioned, default=current)
        turns[current].append(line)
    single = {name: re.sub(r"s(?=(_\d+)?$)", "", name) for name in lists}
    single = {name: f"one_{name}" if each == name else each for name, each in single.items()}
    bodies = [
        _renamed(turn, {names[number]: single[name] for name, names in lists.items()} | _locals(turn, lines))
        for number, turn in enumerate(turns)
    ]
    made = [name for name in lists if name not in given]
    # A sum's first turn starts it, and the others add to it.
    is_first_apart = bodies[0] != bodies[1]
    if any(body != bodies[1] for body in bodies[2:]) or (is_first_apart and made):
        return None
    first = _renamed(turns[0], {names[0]: f"{name}[0]" for name, names in given.items()})
    walked = [f"{name}[1:]" if is_first_apart else name for name in given]
    source = walked[0] if len(walked) == 1 else f"zip({listed(walked)}, strict=True)"
    body = [*bodies[1], *(f"{name}.append({single[name]})" for name in made)]
    return [
        *(first if is_first_apart else [f"{name} = []" for name in made]),
        f"for {listed(single[name] for name in given)} in {source}:",
        *(f"    {line}" for line in body),
    ]


def _locals(turn: Sequence[str], lines: Sequence[str]) -> dict[str, str]:
    """Variables that only this turn has lose the number that told them from other turns'."""
    names = [match[0] for line in turn if (match := re.match(r"[a-z_]+_\d+(?= = )", line))]
    rest = "\n".join(line for line in lines if line not in turn) if names else ""
    plain = {name: name.rpartition("_")[0] for name in names if not re.search(rf"\b{name}\b", rest)}
    is_safe = len(set(plain.values())) == len(plain) and set(plain.values()).isdisjoint(
        _NAME.findall("\n".join(turn))
    )
    return plain if is_safe else {}


def _renamed(lines: Sequence[str], names: Mapping[str, str]) -> list[str]:
    return [_NAME.sub(lambda match: names.get(match[0], match[0]), line) for line in lines]
