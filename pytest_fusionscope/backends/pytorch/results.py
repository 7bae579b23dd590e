"""The shape rules: an operator's results, from its inputs. A trace records none."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from pytest_fusionscope.backends.pytorch.operands import Call, Operand

Results = Sequence[Operand]
# Each holds the values of those before it, except that the two halves meet in FLOAT.
_WIDER = ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "BF16", "FLOAT", "DOUBLE")
_FLOATS = _WIDER[-4:]


def results_of(call: Call) -> Results | None:
    """None where there is no rule, or the trace lacks an argument that the rule needs."""
    is_attention = "scaled_dot_product" in call.name or call.name.endswith("attention_forward")
    name = f"attention{'_backward' if 'backward' in call.name else ''}" if is_attention else call.name
    try:
        return _RULES[name](call)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None


def _promoted(call: Call, operands: Sequence[Operand]) -> str:
    """A number widens only from integers to floats."""
    sized = {operand.dtype for operand in operands if operand.shape} or {operands[0].dtype}
    dtype = "FLOAT" if sized == {"FLOAT16", "BF16"} else max(sized, key=_WIDER.index)
    if dtype in _FLOATS:
        return dtype
    numbers = [operand.dtype for operand in operands if operand.dtype in _FLOATS]
    if numbers:  # a Python float reaches the operator as a DOUBLE
        return "FLOAT" if numbers[0] == "DOUBLE" else numbers[0]
    if any(isinstance(given, float) for given in call.arguments):
        return "FLOAT"
    return "INT64" if dtype == "BOOL" and any(operand.dtype != "BOOL" for operand in operands) else dtype


def _broadcast(call: Call) -> tuple[int, ...]:
    return np.broadcast_shapes(*(tensor.shape for tensor in call.tensors))


def _pointwise(call: Call) -> Results:
    return [Operand(_broadcast(call), _promoted(call, call.tensors))]


def _floating(call: Call) -> Results:
    [result] = _pointwise(call)
    has_rounding_mode = call.name == "div" and len(call.arguments) > 2
    return [result if result.dtype in _FLOATS or has_rounding_mode else result._replace(dtype="FLOAT")]


def _comparison(call: Call) -> Results:
    return [Operand(_broadcast(call), "BOOL")]


def _where(call: Call) -> Results:
    return [Operand(_broadcast(call), _promoted(call, call.tensors[1:]))]


def _like(*places: int) -> Callable[[Call], Results]:
    return lambda call: [call.at(place)._replace() for place in places]


def _converted(call: Call) -> Results:
    if not call.has_values:
        raise LookupError
    place = 2 if call.name in ("full_like", "cumsum") else 1
    dtype = call.dtype_at(place) or call.at(0).dtype
    is_counting = call.name == "cumsum" and call.at(place) is None and dtype not in _FLOATS
    return [Operand(call.at(0).shape, "INT64" if is_counting else dtype)]


def _filled(call: Call) -> Results:
    """zeros(size, dtype), full(size, value, dtype) and the like, or the same after a tensor."""
    size = int(call.name.startswith("new_"))
    dtype = call.dtype_at(size + (2 if call.name.endswith("full") else 1))
    if size:
        return [Operand(tuple(call.at(1)), dtype or call.at(0).dtype)]
    value = call.at(1) if call.name == "full" else 0.0
    return [Operand(tuple(call.at(0)), dtype or {bool: "BOOL", int: "INT64", float: "FLOAT"}[type(value)])]


def _arange(call: Call) -> Results:
    *numbers, dtype, _, _, _ = call.arguments
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_whole = all(isinstance(number, int) for number in numbers)
    given = None if dtype is None else call.dtype_at(len(numbers))
    return [Operand((math.ceil((end - start) / step),), given or ("INT64" if is_whole else "FLOAT"))]


def _product(first: int, call: Call) -> Results:
    left, right = call.at(first), call.at(first + 1)
    return [Operand((*left.shape[:-1], right.shape[-1]), left.dtype)]


def _reduced(x: Operand, axes: int | list[int] | None, keeps: bool | None) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    gone = {axis % max(len(x.shape), 1) for axis in listed}
    return tuple(
        1 if axis in gone else size for axis, size in enumerate(x.shape) if keeps or axis not in gone
    )


def _reduction(axes: int, keeps: int, call: Call) -> Results:
    x = call.at(0)
    if not call.has_values:
        raise LookupError
    # The overload for all axes has a dtype or a flag where the others have their axes.
    shape = _reduced(x, call.at(axes), call.at(keeps)) if len(call.arguments) > keeps else ()
    dtype = {"any": "BOOL", "all": "BOOL", "argmax": "INT64", "argmin": "INT64"}.get(call.name, x.dtype)
    if call.name in ("sum", "mean", "linalg_vector_norm"):
        asked = call.dtype_at(keeps + 1 if len(call.arguments) > keeps else 1)
        dtype = asked or (dtype if dtype in _FLOATS else "INT64")
    if call.name in ("max", "min") and len(call.arguments) > keeps:
        return [Operand(shape, dtype), Operand(shape, "INT64")]
    return [Operand(shape, dtype)] * (2 if call.name == "var_mean" else 1)


def _softmax(call: Call) -> Results:
    x = call.at(0)
    return [x._replace(dtype="FLOAT") if call.at(2) is True else x]


def _joined(call: Call) -> Results:
    parts = [part for part in call.at(0) if part.shape != (0,)]
    shape = list(parts[0].shape)
    if call.name == "stack":
        shape.insert(call.at(1) % (len(shape) + 1), len(parts))
    else:
        shape[call.at(1)] = sum(part.shape[call.at(1)] for part in parts)
    return [Operand(tuple(shape), parts[0].dtype)]


def _looked_up(call: Call) -> Results:
    table = call.at(0)
    if call.name == "embedding":
        return [Operand((*call.at(1).shape, table.shape[-1]), table.dtype)]
    if call.name == "gather":
        return [Operand(call.at(2).shape, table.dtype)]
    shape = list(table.shape)
    shape[call.at(1)] = math.prod(call.at(2).shape)
    return [Operand(tuple(shape), table.dtype)]


def _padded(call: Call) -> Results:
    shape, pads = list(call.at(0).shape), call.at(1)
    for place, pad in enumerate(pads):
        shape[-1 - place // 2] += pad
    return [Operand(tuple(shape), call.at(0).dtype)]


def _repeated(call: Call) -> Results:
    x, times = call.at(0), call.at(1)
    shape = (1,) * (len(times) - len(x.shape)) + x.shape
    return [Operand(tuple(size * count for size, count in zip(shape, times, strict=True)), x.dtype)]


def _by_axis(x: Operand, *settings: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each spatial axis's size with its settings. One number stands for all axes."""
    sizes = x.shape[2:]
    per_axis = (list(given) * len(sizes) if len(given) == 1 else given for given in settings)
    return zip(sizes, *per_axis, strict=True)


def _slid(x: Operand, *settings: Sequence[int]) -> tuple[int, ...]:
    """The places of a window, from its size, stride, padding and dilation."""
    return tuple(
        (size + 2 * pad - dilation * (window - 1) - 1) // stride + 1
        for size, window, stride, pad, dilation in _by_axis(x, *settings)
    )


def _convolution(call: Call) -> Results:
    x, weight, _, stride, padding, dilation, is_transposed, extra, groups = call.arguments
    window = weight.shape[2:]
    if is_transposed is None:
        raise LookupError
    if not is_transposed:
        return [Operand((x.shape[0], weight.shape[0], *_slid(x, window, stride, padding, dilation)), x.dtype)]
    sizes = (
        (size - 1) * step - 2 * pad + spread * (width - 1) + more + 1
        for size, width, step, pad, spread, more in _by_axis(x, window, stride, padding, dilation, extra)
    )
    return [Operand((x.shape[0], weight.shape[1] * groups, *sizes), x.dtype)]


def _max_pool(call: Call) -> Results:
    x, window, stride, padding, dilation, rounds_up = call.arguments
    if rounds_up is not False:
        raise LookupError
    shape = (*x.shape[:2], *_slid(x, window, stride or window, padding, dilation))
    return [Operand(shape, x.dtype), Operand(shape, "INT64")]


def _attention(call: Call) -> Results:
    query, _, value = call.tensors[:3]
    return [Operand((*query.shape[:-1], value.shape[-1]), query.dtype)]


def _norm_gradients(weight_place: int, call: Call) -> Results:
    """The input's, and those of the weight and the bias. The last argument says which are wanted."""
    weight, wanted = call.at(weight_place), call.arguments[-1]
    count = sum(map(bool, wanted[1:])) if isinstance(wanted, list) and isinstance(weight, Operand) else 0
    return [call.at(0), *[weight] * count]


def _top_k(call: Call) -> Results:
    shape = list(call.at(0).shape)
    shape[call.at(2)] = int(call.at(1))
    return [Operand(tuple(shape), call.at(0).dtype), Operand(tuple(shape), "INT64")]


def _loss(call: Call) -> Results:
    is_reduced = int(call.at(3)) != 0
    return [Operand(() if is_reduced else call.at(1).shape, call.at(0).dtype)]


_like_the_first = _like(0)
_BY_RULE: dict[Callable[[Call], Results], str] = {
    _pointwise: """add sub rsub mul pow neg abs sign maximum minimum clamp clamp_min clamp_max lerp
        addcmul addcdiv remainder fmod floor_divide floor ceil round trunc bitwise_and bitwise_or
        bitwise_xor bitwise_not""",
    _floating: """div sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan
        atan tanh sigmoid""",
    _comparison: "eq ne lt le gt ge isnan isinf isneginf logical_and logical_or logical_not logical_xor",
    _where: "where",
    # Of a norm or a dropout only the first result is listed. The others are for the backward pass.
    _like_the_first: """relu gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus
        threshold masked_fill tril triu nan_to_num flip roll clone copy fill zero bernoulli uniform
        normal dropout scatter scatter_add index_put index_put_impl index_add index_copy layer_norm
        group_norm batch_norm batch_norm_legit batch_norm_legit_no_training fused_rms_norm safe_softmax
        tanh_backward sigmoid_backward gelu_backward silu_backward threshold_backward hardtanh_backward
        dropout_backward softmax_backward_data log_softmax_backward_data""",
    partial(_norm_gradients, 5): "layer_norm_backward",
    partial(_norm_gradients, 4): "group_norm_backward fused_rms_norm_backward",
    partial(_norm_gradients, 2): "batch_norm_backward",
    _like(1): "nll_loss_backward mse_loss_backward max_pool2d_with_indices_backward",
    _like(1, 2): "convolution_backward",
    _like(1, 2, 3): "attention_backward",
    _converted: "to_copy zeros_like ones_like full_like rand_like randn_like cumsum",
    _filled: "zeros ones full new_zeros new_ones new_full",
    _arange: "arange",
    partial(_product, 0): "mm bmm",
    partial(_product, 1): "addmm addmm_activation baddbmm",
    partial(_reduction, 1, 2): "sum mean amax amin max min any all argmax argmin",
    partial(_reduction, 1, 3): "var std var_mean",
    partial(_reduction, 2, 3): "linalg_vector_norm",
    _softmax: "softmax log_softmax",
    _joined: "cat stack",
    _looked_up: "embedding gather index_select",
    _padded: "constant_pad_nd",
    _repeated: "repeat",
    _convolution: "convolution",
    _max_pool: "max_pool2d_with_indices",
    _attention: "attention",
    _top_k: "topk",
    _loss: "nll_loss_forward",
    lambda call: [Operand(tuple(call.at(1)), call.at(0).dtype)]: "slice_backward select_backward",
    lambda call: [
        Operand((int(call.at(2)), call.at(0).shape[-1]), call.at(0).dtype)
    ]: "embedding_dense_backward",
}
_RULES = {name: rule for rule, names in _BY_RULE.items() for name in names.split()}
