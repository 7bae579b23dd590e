"""What a made-up tensor holds, so that it is valid where the model uses it. Drawing one needs torch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]


class Contents(ABC):
    @abstractmethod
    def drawn(self, shape: Shape, generator: Any) -> Any:
        """A tensor on the CPU, in any dtype that holds the values."""


@dataclass(frozen=True)
class Normal(Contents):
    std: float = 1.0

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        return torch.randn(shape, generator=generator).mul_(self.std)


@dataclass(frozen=True)
class Positive(Contents):
    """From a quarter of `most` to all of it, as for a variance, a probability or a divisor."""

    most: float = 1.0

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        return torch.empty(shape).uniform_(self.most / 4, self.most, generator=generator)


@dataclass(frozen=True)
class Twice(Contents):
    """Normal values, in which each run of `columns` stands twice, as the angles of a RoPE's table do."""

    columns: int

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        column = torch.arange(shape[-1])
        is_repeat = column // self.columns % 2
        return torch.randn(shape, generator=generator)[..., column - is_repeat * self.columns]


@dataclass(frozen=True)
class Constant(Contents):
    value: float

    def drawn(self, shape: Shape, generator: Any) -> Any:
        return _either(self.value, self.value)[0].expand(shape)


@dataclass(frozen=True)
class Integers(Contents):
    """From `low` up to `stop`, which is left out. Every eighth is `ignored`, as a loss's padding is."""

    low: int
    stop: int
    distinct: bool = False
    ascending: bool = False
    ignored: int | None = None

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        count, choices = math.prod(shape), self.stop - self.low
        if self.distinct and count <= choices:
            values = torch.randperm(choices, generator=generator)[:count]
        elif self.distinct and shape[-1] <= choices:  # in each row, as a top-k gives them
            draws = torch.rand((count // shape[-1], choices), generator=generator)
            values = draws.topk(shape[-1]).indices.flatten()
        else:
            values = torch.randint(choices, (count,), generator=generator)
        values = (values.sort().values if self.ascending else values) + self.low
        if self.ignored is not None:
            values[7::8] = self.ignored
        return values.reshape(shape)


@dataclass(frozen=True)
class Counts(Contents):
    """The sizes of groups that share `total` rows, or with `cumulative` the row after each group's last."""

    total: int
    cumulative: bool = False

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        groups = math.prod(shape)
        counts = torch.randint(groups, (self.total,), generator=generator).bincount(minlength=groups)
        return (counts.cumsum(0) if self.cumulative else counts).reshape(shape)


@dataclass(frozen=True)
class Mask(Contents):
    """One value or the other, at random, and each row of two or more starts with both.

    `one` is for what is seen, so that no row is hidden wholly, even beside a causal mask.
    """

    one: float = True
    other: float = False

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        is_one = torch.rand(shape, generator=generator) < 0.5
        if shape and shape[-1] > 1:
            is_one[..., 0], is_one[..., 1] = True, False
        return torch.where(is_one, *_either(self.one, self.other))


@dataclass(frozen=True)
class Band(Contents):
    """A causal mask: `inside` up to the diagonal that ends in the last corner, and `outside` after it.

    With `window`, a row has only so many elements inside.
    """

    inside: float
    outside: float
    window: int | None = None

    def drawn(self, shape: Shape, generator: Any) -> Any:
        import torch

        rows, columns = shape[-2:]
        is_inside = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        if self.window:
            is_inside = is_inside.triu(columns - rows - self.window + 1)
        return torch.where(is_inside, *_either(self.inside, self.outside)).expand(shape)


def _either(one: float, other: float) -> Any:
    import torch

    is_real = isinstance(one, float) or isinstance(other, float)
    return torch.tensor([one, other], dtype=torch.float64 if is_real else torch.int64)
