"""What a recording knows of one kernel, beside its links."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_fusionscope.dataflow.recording.file import Argument, View


@dataclass(frozen=True)
class Facts:
    # Its operator's short name, such as `mul`, and that operator's numbers, axes and words.
    operator: str
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    is_helper: bool = False
    backward: bool = False
    # By input slot: a name for a tensor that no link identifies, and the operator's view of each input.
    tensors: Mapping[int | None, object] = field(default_factory=dict)
    views: Mapping[int | None, View] = field(default_factory=dict, compare=False)
    # The tensor that it writes over.
    target: View | None = field(default=None, compare=False)
    # Output slots that the backward pass reads, and those that a kernel outside the graph reads.
    saved: frozenset[int | None] = frozenset()
    escaping: frozenset[int | None] = frozenset()
    # Its result depends on no input of the step.
    constant: bool = False
    # Its line gives one and the same result each time that it runs. None if it ran only once.
    repeats_itself: bool | None = None

    @property
    def scalar(self) -> float | None:
        """The number that it adds, multiplies by or raises to."""
        value = self.arguments.get("other", self.arguments.get("exponent"))
        return float(value) if isinstance(value, int | float) and not self.is_helper else None
