"""The shapes at which a task runs. Making their tensors needs torch."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_fusionscope.tasks.contents import Contents, Integers, Mask, Normal, Shape

_MOST_SHOWN = 6


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: Any
    # By default normal numbers, a mask for bool, and zeros for other integers, which are valid as any index.
    contents: Contents | None = None
    _: KW_ONLY
    # In elements. None is contiguous.
    strides: tuple[int, ...] | None = None
    requires_grad: bool = False

    def empty(self, device: Any) -> Any:
        import torch

        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        # A view of a flat tensor, since a device may lay out a new tensor in its own way.
        steps = zip(self.shape, self.strides, strict=True)
        length = 1 + sum(max(size - 1, 0) * stride for size, stride in steps)
        return torch.empty(length, dtype=self.dtype, device=device).as_strided(self.shape, self.strides)

    def tensor(self, device: Any, generator: Any) -> Any:
        import torch

        contents = self.contents
        if contents is None and (self.dtype.is_floating_point or self.dtype.is_complex):
            contents = Normal()
        contents = contents or (Mask() if self.dtype == torch.bool else Integers(0, 1))
        values = contents.drawn(self.shape, generator)
        if self.dtype.is_complex:
            values = torch.complex(values.float(), contents.drawn(self.shape, generator).float())
        return self.empty(device).copy_(values.to(self.dtype)).detach().requires_grad_(self.requires_grad)


class Case:
    """One set of inputs, in the order of the task's arguments, and how often a step has it.

    A list stands for its inputs, one after the other.
    """

    def __init__(self, calls: float, **inputs: Input | list[Input]) -> None:
        self.calls, self.inputs = calls, dict[str, Input]()
        for name, given in inputs.items():
            if isinstance(given, Input):
                self.inputs[name] = given
            else:
                self.inputs |= {f"{name}[{at}]": each for at, each in enumerate(given)}

    def __repr__(self) -> str:
        shapes = [f"{name} {list(each.shape)}" for name, each in self.inputs.items()]
        return ", ".join(shapes if len(shapes) <= _MOST_SHOWN else [*shapes[:_MOST_SHOWN], "..."])

    @property
    def trains(self) -> bool:
        return any(each.requires_grad for each in self.inputs.values())

    def tensors(self, device: Any = "cpu", seed: int = 0) -> list[Any]:
        """The same values on every device."""
        import torch

        generator = torch.Generator().manual_seed(seed)
        return [each.tensor(device, generator) for each in self.inputs.values()]
