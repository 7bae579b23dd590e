"""Where in the model's code a kernel came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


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


def shared_function(origins: Sequence[Origin | None]) -> str | None:
    """The innermost function that holds every attributed kernel, and the classes of their modules."""
    known = [origin for origin in origins if origin]
    stacks = [origin.frames for origin in known if origin.frames]
    shared = None
    for frames in zip(*stacks, strict=False):
        if len({frame[:2] for frame in frames}) == 1:
            shared = frames[0]
        if len(set(frames)) > 1:
            break
    outermost = {stack[0][:2]: stack[0] for stack in reversed(stacks)}
    text = str(shared) if shared else " + ".join(str(frame) for frame in reversed(outermost.values()))
    classes = dict.fromkeys(re.sub(r"_\d+$", "", origin.module) for origin in known if origin.module)
    return " via ".join(part for part in (text, ", ".join(classes)) if part) or None
