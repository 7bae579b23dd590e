"""Where in the model's code a kernel came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)")
# torch itself and its extensions for devices, Python's library, and code that has no file.
_NOT_THE_MODEL = re.compile(
    r"(^|[/\\])torch(_[a-z]pu)?[/\\]|[/\\]lib[/\\]python3\.\d+[/\\](?!(site|dist)-packages)|^<"
)


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


@dataclass(frozen=True)
class Origin:
    # The model's own frames, outermost first.
    frames: tuple[Frame, ...]
    module: str | None = None
    # Equal for the kernels that one call of a function launched itself, not through torch's Python code.
    call: object = None
    # The module's name in the model, such as `model.layers.0.mlp`. Only a recording knows it.
    path: str | None = None


class Place(NamedTuple):
    """Where to edit."""

    module: str | None = None
    file: str | None = None
    line: int | None = None


def is_model_file(file: str) -> bool:
    return not _NOT_THE_MODEL.search(file)


def model_frames(stack: Iterable[str]) -> tuple[Frame, ...]:
    """Of a profiler's `file(line): function` texts, which come innermost first. Here it is last."""
    parsed = (_FRAME.fullmatch(text.strip()) for text in stack)
    frames = [
        Frame(match[3], match[1].rsplit("site-packages/", 1)[-1], int(match[2]))
        for match in parsed
        if match and is_model_file(match[1])
    ]
    return tuple(reversed(frames))


def shared_function(origins: Sequence[Origin | None]) -> str | None:
    """The innermost function that holds every attributed kernel, and the classes of their modules."""
    known = [origin for origin in origins if origin]
    text = " + ".join(map(str, _shared_frames(known)))
    classes = dict.fromkeys(re.sub(r"_\d+$", "", origin.module) for origin in known if origin.module)
    return " via ".join(part for part in (text, ", ".join(classes)) if part) or None


def shared_place(origins: Sequence[Origin | None]) -> Place:
    """The first line of that function that launches one of them, and the innermost module that holds all."""
    known = [origin for origin in origins if origin]
    paths = [origin.path.split(".") for origin in known if origin.path]
    common = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    module = ".".join(names[0] for names in common) if len(paths) == len(known) else None
    frames = _shared_frames(known)
    return Place(module or None, *frames[0][1:]) if frames else Place(module or None)


def _shared_frames(known: Sequence[Origin]) -> list[Frame]:
    """One frame, or else the outermost of each."""
    stacks = [origin.frames for origin in known if origin.frames]
    shared = None
    for frames in zip(*stacks, strict=False):
        if len({frame[:2] for frame in frames}) == 1:
            shared = frames[0]
        if len(set(frames)) > 1:
            break
    outermost = {stack[0][:2]: stack[0] for stack in reversed(stacks)}
    return [shared] if shared else list(reversed(outermost.values()))
