"""What each argument of a task may hold, from the operators that wrote it and those that read it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.dataflow.recording.allocations import Allocations
from pytest_fusionscope.dataflow.recording.replay import Replay
from pytest_fusionscope.dataflow.recording.schemas import dtype_of
from pytest_fusionscope.tasks.arguments import Argument
from pytest_fusionscope.tasks.contents import (
    Band,
    Constant,
    Contents,
    Counts,
    Integers,
    Mask,
    Normal,
    Positive,
)

# A mask of 4,096 by 4,096, and the few steps that make it.
_MOST_REPLAYED = 2**27
# Some models mask with as little as -100.
_HIDES = -100
_NEED_A_POSITIVE = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal"})
_GIVE_A_POSITIVE = frozenset({"exp", "sigmoid", "softmax", "safe_softmax", "sqrt", "rsqrt", "abs", "amax"})
_KEEP_THE_SIGN = frozenset({"add", "mul", "div", "mean", "sum", "to_copy", "clone", "lerp", "addcmul"})
_ADD_A_MULTIPLE = frozenset({"add", "sub", "addcmul", "addcdiv"})
# A larger step is a tenth of a usual value or so, which shows in any dtype.
_SMALL_STEP = 0.05
_MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "convolution"})
# Rows to take or to write, each once.
_PERMUTATIONS = frozenset(
    {"slots", "slot_mapping", "places", "order", "sorted_indices", "expanded_src_to_dst_row"}
)
_WRITE_AT_INDICES = frozenset({"index_put", "index_copy", "scatter"})


class Valid(NamedTuple):
    # None is the default of its dtype.
    contents: Contents | None
    # They are the model's very values.
    is_exact: bool = False


def valid_contents(memory: Allocations, site: Sequence[int], argument: Argument) -> Valid:
    view, writer = argument.tensor.view, argument.version[1]
    dtype, makers = dtype_of(view), [memory.operators[at] for at in memory.with_all_before({writer} - {-1})]
    reads = [
        (memory.operators[index], read)
        for index in site
        for read in memory.operators[index].inputs
        if read.storage == view.storage
    ]
    is_data = dtype.is_floating_point and (writer < 0 or memory.rests_on_weights[writer])
    sample = None if is_data or dtype.is_complex else _sample(memory, argument)
    if sample is not None and makers and all(map(_is_fixed, makers)) and (found := _exactly(sample)):
        return Valid(found, is_exact=True)
    if dtype == torch.bool and _hides_where_true(memory, site, view.storage):
        return Valid(Mask(False, True))
    if dtype == torch.bool or dtype.is_complex:
        return Valid(None)
    if found := _by_its_name(argument, reads, [memory.operators[index] for index in site]):
        return Valid(found)
    if not dtype.is_floating_point:
        return Valid(_integers(view, sample, memory.operators[writer] if makers else None, reads))
    if makers and (source := argument.tensor.before_copies().view).dtype in ("int32", "int64"):
        return Valid(_integers(source, _sample(memory, argument), None, ()))
    if not is_data and (mask := _mask(sample, makers, dtype)):
        return Valid(mask)
    size = _size_of_its_updates(reads, dtype)
    if _must_be_positive(memory, site, view.storage) or (makers and _gives_a_positive(memory, writer)):
        return Valid(Positive(size))
    if size < 1:
        return Valid(Normal(size))
    if view.source == "parameter" and any(each.short_name in _MATRIX_PRODUCTS for each, _ in reads):
        # As small as trained weights are, so that a product of them stays within float16.
        return Valid(Normal(0.02) if len(view.shape or ()) > 1 else None)
    return Valid(None)


def _size_of_its_updates(reads: Sequence[tuple[Operator, View]], dtype: Any) -> float:
    """State that moves by small steps must be as small, or a wrong step would pass for rounding."""
    factors = (
        operator.arguments.get("value", operator.arguments.get("alpha"))
        for operator, read in reads
        if read.argument == "self" and operator.short_name in _ADD_A_MULTIPLE
    )
    size = min((abs(each) for each in factors if isinstance(each, float) and each), default=1.0)
    return float(f"{max(size, 100 * torch.finfo(dtype).tiny):.0e}") if size <= _SMALL_STEP else 1.0


def _by_its_name(
    argument: Argument, reads: Sequence[tuple[Operator, View]], site: Sequence[Operator]
) -> Contents | None:
    """A fused operator's rules are not in its schema, but the names of its arguments hint at them."""
    view, names = argument.tensor.view, {argument.name, *(read.argument for _, read in reads)}
    if not dtype_of(view).is_floating_point:
        if argument.name == "k" and dtype_of(view).itemsize > 1:  # of a top-k
            return Integers(1, 9)
        return Integers(0, view.elements or 1, distinct=True) if names & _PERMUTATIONS else None
    if names & {"p", "top_p"}:
        return Positive()
    if any("zero_point" in name or name.endswith("offset") for name in names):
        return Integers(-4, 5)
    if not any("scale" in name for name in names):
        return None
    reads_bytes = (
        read.dtype in ("int8", "int32") for each in site for read in each.inputs if read.strides[1:]
    )
    if any(reads_bytes):  # it brings a sum of products of bytes back to about 1
        return Positive(0.01)
    return Positive() if any("quant" in each.name for each in site) else None


def _sample(memory: Allocations, argument: Argument) -> Any:
    """What its own recorded operators make of random inputs. None if they cannot be run here."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return Replay(memory, (), most_elements=_MOST_REPLAYED).value(argument.tensor)
    except (FusionscopeError, RuntimeError, IndexError, TypeError, ValueError):
        return None


def _is_fixed(operator: Operator) -> bool:
    known = (
        view.writers or view.value is not None or view.source == "overwritten" for view in operator.inputs
    )
    return all(known) and not operator.random and not any(view and view.exposed for view in operator.outputs)


def _exactly(sample: Any) -> Contents | None:
    if sample.dtype.is_floating_point and sample.itemsize == 1:
        return None
    first, guesses = sample.flatten()[0].item(), list[Contents]()
    guesses.append(Constant(first))
    if sample.dim() > 1:
        matrix = sample.reshape(-1, *sample.shape[-2:])[0]
        inside, outside = matrix[-1, -1].item(), matrix[0, -1].item()
        window = int((matrix[-1] == inside).sum())
        guesses.append(Band(inside, outside, window if window < matrix.shape[-1] else None))
    if type(first) is int:
        guesses.append(Integers(first, first + sample.numel(), distinct=True, ascending=True))
    shape = tuple(sample.shape)
    return next(
        (each for each in guesses if torch.equal(each.drawn(shape, None).to(sample.dtype), sample)), None
    )


def _mask(sample: Any, makers: Sequence[Operator], dtype: Any) -> Contents | None:
    """A sample may hide all or nothing, so the number that hides is looked for in the code too."""
    numbers = (value for each in makers for value in each.known_arguments.values())
    hiding = [float(each) for each in numbers if each == "-inf" or (type(each) is float and each <= _HIDES)]
    values = [] if sample is None else sample.float().unique()[:4].tolist()
    if len(values) == 2 and 0 in values and any(each.random for each in makers):
        return Mask(*values)
    hiding = [each for each in values if each <= _HIDES] or hiding
    if not hiding or any(_HIDES < each != 0 for each in values):
        return None
    lowest = max(hiding)
    return Mask(0.0, lowest if lowest == float("-inf") else max(lowest, torch.finfo(dtype).min))


def _hides_where_true(memory: Allocations, site: Sequence[int], storage: int) -> bool:
    """Attention and `where` keep what is true, and a fill hides it. The mask may be negated on its way."""
    is_negated = {storage: False}
    for operator in (memory.operators[index] for index in site):
        for read in (view for view in operator.inputs if view.storage in is_negated):
            if read.argument in ("mask", "atten_mask"):
                return not is_negated[read.storage]
            if read.argument in ("attn_mask", "condition"):
                return is_negated[read.storage]
            negates = operator.short_name in ("bitwise_not", "logical_not", "eq", "rsub")
            for made in filter(None, operator.outputs):
                is_negated[made.storage] = is_negated[read.storage] != negates
    return False


def _integers(
    view: View, sample: Any, maker: Operator | None, reads: Sequence[tuple[Operator, View]]
) -> Contents:
    dtype, made_by = dtype_of(view), maker.short_name if maker else ""
    if sample is not None and made_by in ("cumsum", "histc", "bincount") and sample.dim() == 1:
        is_cumulative = made_by == "cumsum"
        return Counts(int(sample[-1] if is_cumulative else sample.sum()), is_cumulative)
    if groups := next((each for operator, read in reads if (each := _groups(operator, read))), None):
        return groups
    limits = [limit for operator, read in reads if (limit := _indexed_length(operator, read))]
    if limits:
        found = Integers(0, min(limits))
    elif dtype.itemsize == 1:
        found = Integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    elif view.bounds:
        found = Integers(view.bounds[0], view.bounds[1] + 1)
    elif sample is None:
        found = Integers(0, 1)
    else:
        found = Integers(max(int(sample.min()), 0), max(int(sample.max()), 0) + 1)
    if ignored := [each.arguments["ignore_index"] for each, _ in reads if "ignore_index" in each.arguments]:
        return replace(found, ignored=ignored[0] if type(ignored[0]) is int else None)
    # Two writes to one place have no set order.
    is_distinct = any(each.short_name in _WRITE_AT_INDICES for each, _ in reads)
    if made_by in ("sort", "topk", "argsort") and maker:
        are_indices = maker.outputs[-1] is not None and maker.outputs[-1].storage == view.storage
        return replace(found, distinct=are_indices, ascending=not are_indices)
    if is_distinct:
        return replace(found, distinct=True)
    # Such as a padding's id, which a draw would seldom give.
    compared = (each.known_arguments.get("other") for each, _ in reads if each.short_name in ("eq", "ne"))
    return replace(found, ignored=next((each for each in compared if type(each) is int), None))


def _groups(operator: Operator, read: View) -> Counts | None:
    if read.argument not in ("offs", "group_list", "group_index") or not operator.inputs[0].shape:
        return None
    rows = math.prod(operator.inputs[0].shape[:-1])
    return Counts(rows, cumulative=not operator.arguments.get("group_list_type"))


def _indexed_length(operator: Operator, read: View) -> int | None:
    """The length of the axis into which this operator takes it as an index."""
    source = next((view for view in operator.inputs if view.argument == "self"), operator.inputs[0])
    shape, axis = source.shape or (), operator.arguments.get("dim", 0)
    if read.argument == "target" and "nll_loss" in operator.name:
        axis = min(1, len(shape) - 1)
    elif read.argument == "indices" and operator.short_name in ("index", "index_put", "embedding"):
        axis = read.item or 0
    elif read.argument != "index":
        return None
    return shape[axis] if isinstance(axis, int) and -len(shape) <= axis < len(shape) else None


def _must_be_positive(memory: Allocations, site: Sequence[int], storage: int) -> bool:
    """Whether it reaches a root, a logarithm or a divisor with its sign unchanged."""
    signed = {storage}
    for operator in (memory.operators[index] for index in site):
        reads, name = [view for view in operator.inputs if view.storage in signed], operator.short_name
        arguments = {view.argument for view in reads}
        exponent = operator.arguments.get("exponent")
        is_a_root = name == "pow" and isinstance(exponent, int | float) and (exponent < 0 or exponent % 1)
        is_a_divisor = (name, True) in (("div", "other" in arguments), ("addcdiv", "tensor2" in arguments))
        if reads and (name in _NEED_A_POSITIVE or is_a_root or is_a_divisor):
            return True
        if arguments & {"running_var", "rstd", "total_weight"}:
            return True
        is_a_square = len(reads) == 2 and reads[0].storage == reads[1].storage and name != "add"
        if reads and name in _KEEP_THE_SIGN and not is_a_square:
            signed.update(view.storage for view in operator.outputs if view)
    return False


def _gives_a_positive(memory: Allocations, index: int) -> bool:
    operator = memory.operators[index]
    while operator.short_name in ("to_copy", "clone") and operator.inputs and operator.inputs[0].writers:
        operator = memory.operators[operator.inputs[0].writers[0][0]]
    return operator.short_name in _GIVE_A_POSITIVE
