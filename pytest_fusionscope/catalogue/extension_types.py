"""The values that extension hooks return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """Operators that behave as the built-in family `name`, such as "activation" or "attention"."""

    name: str
    operators: Sequence[str]


@dataclass(frozen=True)
class Pattern:
    """A known kernel sequence.

    `sequence` is a regular expression over words: an operator (`Cast`, any version) or a family
    (`@layout`). `kind` says when it is tried:

    - "rejoin": a decomposed operator, put together first; it then counts as the operator `becomes`
    - "vector": a first-round unit of Vec kernels
    - "cube": a Cube and what follows it
    - "advice": never a unit; a stretch inside one that is better removed than fused
    """

    name: str
    sequence: str
    kind: Literal["rejoin", "vector", "cube", "advice"] = "vector"
    operator: str | None = None
    hazards: Sequence[str] = ()
    action: Literal["fuse", "fold", "hoist", "delete"] = "fuse"
    advice: str | None = None
    becomes: str | None = None


@dataclass(frozen=True)
class CaptureReader:
    """Reads files whose name matches `glob` into a pandas frame with kernel_details.csv's columns."""

    glob: str
    read: Callable[[Path], Any]
