"""What a recording knows of one kernel, beside its links."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pytest_fusionscope.base.recorded_operators import Argument, View

if TYPE_CHECKING:
    from pytest_fusionscope.dataflow.recording.launches import Recording


@dataclass(frozen=True)
class Facts:
    # Its operator's short name, such as `mul`, and that operator's numbers, axes and words.
    # A one-element tensor that is a constant of the code counts as a number.
    operator: str
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    is_helper: bool = False
    backward: bool = False
    # By input slot: a name for a tensor that no link identifies, and the operator's view of each input.
    tensors: Mapping[int | None, object] = field(default_factory=dict)
    views: Mapping[int | None, View] = field(default_factory=dict, compare=False)
    # All of its operator's inputs.
    operands: tuple[View, ...] = field(default=(), compare=False)
    # Output slots that the backward pass reads, and those that a kernel outside the graph reads.
    saved: frozenset[int | None] = frozenset()
    escaping: frozenset[int | None] = frozenset()
    # Its result depends on no input of the step.
    constant: bool = False
    # Its line gives one and the same result each time that it runs. None if it ran only once.
    repeats_itself: bool | None = None
    # Something later writes in place into an input or into its result.
    changed_later: bool = False
    # The arguments that differ between the layers that it stands for, or that the recording lost.
    # They are not in `arguments`.
    varying: frozenset[str] = frozenset()
    # Its operator is `recording.operators[index]`.
    index: int = field(default=-1, compare=False)
    recording: Recording | None = field(default=None, compare=False, repr=False)
    # For a main kernel: from its input slots to places in the operator's `inputs`, and likewise for outputs.
    # A helper may stand between the two.
    taken: Mapping[int | None, int] = field(default_factory=dict, compare=False)
    given: Mapping[int | None, int] = field(default_factory=dict, compare=False)

    def agreeing_with(self, arguments: Mapping[str, Argument]) -> Facts:
        if arguments == self.arguments:
            return self
        same = {name: value for name, value in self.arguments.items() if arguments.get(name) == value}
        return replace(self, arguments=same, varying=self.varying | {*arguments, *self.arguments} - {*same})

    @property
    def words(self) -> frozenset[str]:
        """What its arguments add to the kernel's own."""
        if self.is_helper:
            return frozenset()
        if self.operator in ("gelu", "npu_gelu") and "approximate" not in self.varying:
            return frozenset({"tanh_form" if self.arguments.get("approximate") == "tanh" else "erf_form"})
        has_alpha = "alpha" in self.varying or self.arguments.get("alpha", 1) != 1
        return frozenset({"axpy"} if has_alpha and self.operator in ("add", "sub") else ())

    @property
    def scalar(self) -> float | None:
        """The number that it adds, multiplies by or raises to."""
        value = self.arguments.get("other", self.arguments.get("exponent"))
        return float(value) if isinstance(value, int | float) and not self.is_helper else None
