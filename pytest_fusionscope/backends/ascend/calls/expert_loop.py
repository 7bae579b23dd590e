"""A loop of MatMuls over the rows of each expert, joined by a cat."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.linear import Projection, projection_of
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import FLOATS, Bound, Need, Operands
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import ANY, every, op

# Two MatMuls and a cat are more often two streams, such as a picture and its text.
_FEWEST_EXPERTS = 3
_WIDEST = 65535


def _is_a_join_of_rows(m: Operands) -> bool:
    parts = [each.shape or () for each in m.inputs("result")]
    return (
        len(parts) >= _FEWEST_EXPERTS
        and all(shape[1:] == (m.width("result"),) for shape in parts)
        and m.shape("result") == (sum(shape[0] for shape in parts), m.width("result"))
    )


def _matmuls(m: Operands) -> Sequence[Bound]:
    """In the order in which they are joined."""
    return m["result"].reads


def _have_one_shape(m: Operands) -> bool:
    weights = {(each.inputs or ())[1:] for each in _matmuls(m)}
    return len(weights) == 1 and len(_matmuls(m)) == len(m.steps) - 1


def _whole(parts: Sequence[RecordedTensor]) -> RecordedTensor | None:
    """The matrix of which these are all the rows, in order."""
    first = parts[0]
    if any(len(part.shape) != 2 or not part.view.is_contiguous for part in parts):
        return None
    rows, width = 0, first.shape[1]
    for part in parts:
        start = first.view.offset + rows * width
        if (part.view.storage, part.view.offset, part.shape[1]) != (first.view.storage, start, width):
            return None
        rows += part.shape[0]
    # None may be written once the loop has begun.
    began = min(part.moment for part in parts)
    if any(writer >= began for part in parts for writer, _ in part.view.writers):
        return None
    return first.viewed((rows, width), (width, 1))


def _is_a_whole_result(rows: Bound) -> bool:
    """Of a kernel that computed it, and so no part of a larger tensor."""
    made, read = rows.made_as, rows.tensor
    return bool(made and read and made.elements == read.elements) and "@slice" not in rows.made_by


def _recorded_turns(m: Operands, s: Draft) -> list[Projection]:
    """Empty unless a recording has them all."""
    calls = [call_of(each) for each in _matmuls(m)]
    if not all(calls):
        return []
    turns = [turn for call in calls if (turn := projection_of(call))]
    if len(turns) < len(calls):
        s.refuse("one of the MatMuls scales its result, or adds more than a bias")
    if any(each and each.before_copies().view.writers for turn in turns for each in (turn.weight, turn.bias)):
        s.refuse("a weight is computed in the step, so it cannot be stacked beforehand")
    if len({turn.is_as_in_linear for turn in turns}) > 1:
        s.refuse("some of the weights are transposed, and others are not")
    return turns


def _write(m: Operands, s: Draft) -> str:
    turns, matmuls = _recorded_turns(m, s), _matmuls(m)
    is_as_in_linear = not turns or turns[0].is_as_in_linear
    if turns:
        x = _whole([turn.x for turn in turns])
        if x is None:
            s.refuse("the MatMuls do not read one tensor's rows, one run after the other")
        s.take("x", x)
        s.take("weights", tuple(turn.weight.swapped() if is_as_in_linear else turn.weight for turn in turns))
        s.take("biases", tuple(turn.bias for turn in turns if turn.bias) or None)
        # They change with the data, so they stay a variable.
        s.number("counts", [turn.x.shape[0] for turn in turns], "")
    elif any(_is_a_whole_result(each.read(0)) for each in matmuls):
        s.refuse("the MatMuls read the results of different kernels")
    else:
        s.condition("the MatMuls must read one tensor's rows, one run after the other")
        s.condition("each weight is [out, in], as in nn.Linear: drop the .t() if it is [in, out]")
    s.once("# weights lists every expert's weight, even of one that had no rows in this step.")
    stacked = "[weight.t() for weight in weights]" if is_as_in_linear else "weights"
    s.once(f"stacked_weight = torch.stack({stacked})")
    has_bias = len(matmuls[0].inputs or ()) > 2
    if has_bias:  # the call takes no bias in bf16
        ending = ".float()" if m.dtype("result") == "BF16" else ""
        s.once(f"stacked_bias = torch.stack(biases){ending}")
    s.give("y", m["result"])
    s.needs_release(release("7.0.0"))  # for group_type
    call = called(
        "torch_npu.npu_grouped_matmul",
        "[x]",
        "[stacked_weight]",
        bias="[stacked_bias]" if has_bias else None,
        group_list="torch.as_tensor(counts, dtype=torch.int64, device=x.device)",
        split_item="2",
        group_type="0",
        group_list_type="1",
    )
    return (
        "# x is [rows, in], sorted by expert, and counts has each expert's number of rows.\n"
        "# If counts is a tensor on the device, the host need not wait for it.\n"
        f"y = {call}[0]"
    )


ENTRIES = (
    ReadyMade(
        "GroupedMatmul",
        Motif(
            "loop over experts",
            (every("concat", op("projection", ANY)),),
            _is_a_join_of_rows,
            through=frozenset(),
        ),
        (
            Need(lambda m: m.dtype("result") in FLOATS, "", "the MatMuls are not in fp16, bf16 or fp32"),
            Need(_have_one_shape, "", "the experts' weights and biases differ in shape"),
            Need(
                lambda m: all(max(t.shape or (0,)) <= _WIDEST for t in (_matmuls(m)[0].inputs or ())[1:]),
                "",
                "a weight is wider than 65,535",
            ),
        ),
        "torch_npu.npu_grouped_matmul",
        chips("A3 A2"),
        backward=False,
        write=_write,
        since=release("6.0.0"),
    ),
)
