"""What a recording shows of the indices that a sort or a top-k gives, and of who reads them."""

from __future__ import annotations

from pytest_fusionscope.catalogue.operands import Operands
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor

# The two results of a sort or of a top-k.
VALUES, INDICES = 0, 1


def is_result(tensor: RecordedTensor | None, operator: Recorded, slot: int = 0) -> bool:
    """Whether it holds all of that result, in its order. Casts and copies do not count."""
    source = tensor and tensor.before_copies()
    return bool(source and source.is_as_written and source.view.writers[0] == (operator.index, slot))


def is_read_outside(m: Operands, operator: Recorded, slot: int) -> bool:
    """Whether the forward pass, or code outside torch, reads that result anywhere but in the match."""
    result = operator.result(slot)
    if result and result.view.exposed:
        return True
    return any(
        each.index not in m.operators and not each.operator.backward for each in operator.readers(slot)
    )


def row_index(call: Recorded) -> RecordedTensor | None:
    """The index of a call that reads or writes whole rows, as x[index] does. None for any other."""
    if call.name in ("index", "index_put", "index_put_impl"):
        return call.tensor("indices") if call.operator.lengths.get("indices") == 1 else None
    if call.name in ("index_select", "index_copy"):
        return call.tensor("index") if call.argument("dim") in (0, -len(call.inputs[0].shape)) else None
    return call.tensor("indices") if call.name == "embedding" else None


def inverted(name: str, permutation: str) -> str:
    """Code for the inverse. An argsort gives it too, but an NPU sorts integers on its slow AI CPU."""
    numbers = f"torch.arange(len({name}), dtype={name}.dtype, device={name}.device)"
    return f"{name} = torch.zeros_like({permutation})\n{name}[{permutation}] = {numbers}"
