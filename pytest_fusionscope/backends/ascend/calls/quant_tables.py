"""The scales, zero points and biases of a quantised model, in the form that another operator wants them."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import Bound
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, bracketed


class Table(NamedTuple):
    """A small tensor that a snippet reads. What the capture does not show of it is None."""

    name: str
    shape: tuple[int, ...] | None = None
    # By torch's name, or by the capture's if torch lacks it.
    dtype: str | None = None
    # The step makes it, so it cannot be converted beforehand.
    is_computed: bool = False

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    def flat(self) -> str:
        """As a vector."""
        return self.name if self.shape is None or len(self.shape) == 1 else f"{self.name}.flatten()"

    def cast(self, code: str, dtype: str | None) -> str:
        """`code` is made from this table, and has its dtype."""
        return code if dtype in (None, self.dtype) else f"{bracketed(code)}.to(torch.{dtype})"

    def prepared(self, s: Draft, code: str) -> str:
        """`code` converts this table. In each step that would cost the launch that the fusion saves."""
        if code == self.name or self.is_computed:
            return code
        s.once(f"fused_{self.name} = {code}")
        return f"fused_{self.name}"


def table(s: Draft, name: str, source: Bound | RecordedTensor) -> Table:
    """Binds the variable `name`."""
    s.take(name, source)
    if isinstance(source, RecordedTensor):
        return Table(name, source.shape, source.view.dtype, bool(source.view.writers))
    if source.seen:
        return Table(name, source.seen.shape, dtype_of(source), bool(source.seen.view.writers))
    return Table(name, source.shape, dtype_of(source), bool(source.made_by))


def dtype_of(source: Bound | RecordedTensor) -> str | None:
    """By torch's name, or by the capture's if torch lacks it."""
    if isinstance(source, RecordedTensor):
        return source.view.dtype
    if source.dtype:
        return torch_name(source.dtype) or source.dtype
    return source.seen.view.dtype if source.seen else None


def recorded_call(kernel: Bound, s: Draft, name: str) -> Recorded | None:
    """The call that launched it, if a recording names its tensors. Another call has other arguments."""
    if kernel.recorded and kernel.recorded.name != name:
        s.refuse(f"the code does not call {name}, and we do not know the arguments of what it calls")
    return call_of(kernel)
