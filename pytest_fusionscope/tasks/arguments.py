"""Which tensors a site's program takes: as few as give all that its operators and its snippet read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from msgspec import structs

from pytest_fusionscope.base.recorded_operators import Operator, View
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.dataflow.recording.allocations import Allocations, Version, last_element
from pytest_fusionscope.dataflow.recording.schemas import dtype_of
from pytest_fusionscope.dataflow.recording.storages import may_overlap
from pytest_fusionscope.tasks.code import Code, listed, size, unused_name
from pytest_fusionscope.tasks.views import steps_between, without_repeats

# By the name of the argument that first reads it.
_ROLES = {
    "grad_output": "grad",
    "grad_out": "grad",
    "grad": "grad",
    "indices": "index",
    "index": "index",
    "target": "labels",
    "condition": "mask",
    "mask": "mask",
    "attn_mask": "mask",
    "query": "q",
    "key": "k",
    "value": "v",
    **{name: name for name in ("weight", "bias", "mean", "rstd", "running_mean", "running_var")},
}
_PLAIN_NAMES = ("x", "other", "third")
SHORT_DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Argument:
    name: str
    tensor: RecordedTensor
    version: Version
    # The site fills it whole and never reads what it held, so the program allocates it.
    is_new: bool = False


def is_literal(view: View) -> bool:
    return view.value is not None


def viewed(code: Code, base: View, wanted: View, *, to_write: bool = False) -> Code | None:
    """The code for `wanted`, given that for `base`."""
    if base.dtype == wanted.dtype:
        steps = steps_between(base, wanted, to_write=to_write)
        return None if steps is None else code.then(steps)
    old, new = dtype_of(base), dtype_of(wanted)
    if old.is_complex:
        real = Code(f"torch.view_as_real({code.text})")
        return viewed(real, _as_pairs(base), wanted, to_write=to_write)
    if new.is_complex and not to_write:
        pairs = viewed(code, base, _as_pairs(wanted))
        return pairs and Code(f"torch.view_as_complex({pairs.then('.contiguous()').text})")
    same_bytes = _in_another_dtype(wanted, base.dtype, Fraction(new.itemsize, old.itemsize))
    alike = viewed(code, base, same_bytes, to_write=to_write) if same_bytes else None
    is_regrouped = old.itemsize != new.itemsize and not to_write
    return alike and alike.then(f"{'.contiguous()' if is_regrouped else ''}.view({new})")


def _in_another_dtype(view: View, dtype: str, ratio: Fraction) -> View | None:
    """The same bytes, where each of its elements is `ratio` of the other dtype's."""
    if ratio == 1:
        return structs.replace(view, dtype=dtype)
    if not view.shape or view.strides[-1] != 1:
        return None
    numbers = [each * ratio for each in (view.shape[-1], view.offset, *view.strides[:-1])]
    if any(each.denominator > 1 for each in numbers):
        return None
    width, offset, *strides = map(int, numbers)
    return structs.replace(
        view, dtype=dtype, shape=(*view.shape[:-1], width), strides=(*strides, 1), offset=offset
    )


def _as_pairs(view: View) -> View:
    return structs.replace(
        view,
        dtype=str(dtype_of(view).to_real()).removeprefix("torch."),
        shape=(*(view.shape or ()), 2),
        strides=(*(2 * each for each in view.strides), 1),
        offset=2 * view.offset,
    )


def by_address(code: Code, base: View, wanted: View) -> Code | None:
    """For windows and diagonals, which no slice gives."""
    if not base.is_contiguous or base.dtype != wanted.dtype or wanted.offset < base.offset:
        return None
    if last_element(wanted) > last_element(base):
        return None
    shape, strides = (listed(map(size, each)) for each in (wanted.shape or (), wanted.strides))
    return code.then(f".flatten().clone().as_strided([{shape}], [{strides}], {wanted.offset - base.offset})")


def first_version(memory: Allocations, site: Collection[int], tensor: RecordedTensor) -> Version | None:
    """What its allocation held before the site wrote into it. None if the site made that allocation."""
    storage, writer = memory.version(tensor.view.storage, tensor.moment)
    while writer in site:
        if all(view.storage != storage for view in memory.operators[writer].inputs):
            return None
        _, writer = memory.version(storage, writer)
    return storage, writer


def arguments_for(
    memory: Allocations,
    site: Sequence[int],
    named: Mapping[str, RecordedTensor],
    others: Sequence[RecordedTensor],
    reserved: Collection[str],
) -> list[Argument]:
    """`named` are the snippet's variables, whose names are kept. `others` are needed too."""
    operators, inside = memory.operators, set(site)
    reads = [RecordedTensor(operators, index, view) for index in site for view in _data(memory, index)]
    needs: dict[Version, list[RecordedTensor]] = defaultdict(list)
    for tensor in (*reads, *named.values(), *others):
        version = first_version(memory, inside, tensor)
        if version and not is_literal(tensor.view) and tensor.view.elements != 0:
            needs[version].append(tensor)
    found: list[Argument] = []
    for version, tensors in needs.items():
        own = {name: each for name, each in named.items() if any(each is other for other in tensors)}
        is_new = not own and _is_filled_whole(memory, version, [each for each in reads if each in tensors])
        wishes = [each.view for each in own.values()]
        for base in [_whole(memory, version)] if is_new else _bases(memory, version, tensors, wishes):
            tensor = RecordedTensor(operators, version[1] + 1, base)
            taken = {*reserved, *named, *(each.name for each in found)}
            name = _name_in_the_snippet(base, own, taken) or _role(memory, site, tensors[0].view, base, taken)
            found.append(Argument(name, tensor, version, is_new))
    places = {name: at for at, name in enumerate(named)}
    return sorted(
        found,
        key=lambda each: (
            each.tensor.view.source == "parameter",
            places.get(each.name, 0),
            each.name == "bias",
        ),
    )


def _data(memory: Allocations, index: int) -> Iterator[View]:
    """Without what it takes only for its shape, as zeros_like does."""
    operator = memory.operators[index]
    written = {view.storage for view in operator.outputs if view}
    return (view for view in operator.inputs if view.source != "overwritten" or view.storage in written)


def _is_filled_whole(memory: Allocations, version: Version, reads: Sequence[RecordedTensor]) -> bool:
    """Then it came from torch.empty, unless something shows that it outlives the step."""
    writes = {each.view.order: each.view for each in reads if each.view.source == "overwritten"}
    sources = {view.source for view in memory.views[version[0]]}
    if version[1] >= 0 or not writes or sources & {"input", "parameter", "buffer"}:
        return False
    views = list(writes.values())
    if len(views) == 1:
        return not views[0].partial
    return sum(view.elements or 0 for view in views) == _whole(memory, version).elements


def _whole(memory: Allocations, version: Version) -> View:
    views = memory.views[version[0]]
    if whole := next((view for view in views if not view.partial and 0 not in view.strides), None):
        return whole
    length = max(last_element(view) + 1 for view in views if view.dtype == views[0].dtype)
    # In the rows that its first part has, so that each part is a slice.
    edges = [length]
    for stride in sorted(views[0].strides, reverse=True):
        if 1 < stride < edges[-1] and edges[-1] % stride == 0:
            edges.append(stride)
    strides = (*edges[1:], 1)
    shape = tuple(outer // inner for outer, inner in zip(edges, strides, strict=True))
    return structs.replace(views[0], shape=shape, strides=strides, offset=0, partial=False)


def _bases(
    memory: Allocations, version: Version, tensors: Sequence[RecordedTensor], wishes: Sequence[View]
) -> list[View]:
    views = [without_repeats(view) for view in (*wishes, *(each.view for each in tensors))]
    bases: list[View] = []
    for view in sorted(views, key=lambda each: -(each.elements or 0) * dtype_of(each).itemsize):
        if not any(viewed(Code(""), base, view) for base in bases):
            bases.append(view)
    whole = structs.replace(_whole(memory, version), source=tensors[0].view.source)
    is_all_of_it = len(bases) > 1 and sum(each.elements or 0 for each in bases) == whole.elements
    # Two arguments must not share an element, or made-up values would differ where the model's are one.
    overlap = any(may_overlap(one, other) for at, one in enumerate(bases) for other in bases[:at])
    if overlap or (is_all_of_it and not wishes) or not all(map(_has_each_element_once, bases)):
        return [whole]
    if not wishes and _is_a_transposed_weight(bases[0]):
        return [RecordedTensor(memory.operators, 0, bases[0]).swapped().view, *bases[1:]]
    return bases


def _is_a_transposed_weight(view: View) -> bool:
    return view.source == "parameter" and len(view.strides) == 2 and view.strides[0] < view.strides[1]


def _has_each_element_once(view: View) -> bool:
    reach = 0
    for stride, length in sorted(zip(view.strides, view.shape or (), strict=True)):
        if length > 1 and stride <= reach:
            return False
        reach += stride * (length - 1)
    return True


def is_as_it_lies(tensor: RecordedTensor) -> bool:
    return tensor.held_dtype in (None, tensor.view.dtype) and tensor.held_shape in (None, tensor.shape)


def with_its_sizes(tensor: RecordedTensor) -> RecordedTensor:
    """A held shape may leave one length to follow from the others."""
    shape = tensor.held_shape
    if shape is None or -1 not in shape:
        return tensor
    rest = (tensor.view.elements or 0) // (-math.prod(shape) or 1)
    return tensor.reshaped(*(rest if length == -1 else length for length in shape))


def _before_a_clone(tensor: RecordedTensor) -> RecordedTensor:
    """A snippet needs neither the copy that matmul makes of a batch, nor one that its own layout undoes."""
    maker = tensor.maker
    made = maker and maker.name == "clone" and maker.result()
    if not (maker and made) or tensor.view.offset != made.view.offset:
        return tensor
    source, shape = maker.inputs[0], tensor.held_shape or tensor.shape
    try:
        steps = torch.empty_strided(tensor.shape, tensor.view.strides, device="meta").view(shape).stride()
    except RuntimeError:  # that reshape is a copy itself
        return tensor
    copied = zip(made.shape, made.view.strides, source.view.strides, strict=True)
    strides = {(length, step): before for length, step, before in copied if length > 1}
    axes = list(zip(shape, steps, strict=True))
    if sorted(axis for axis in axes if axis[0] > 1) != sorted(strides) or 0 in strides.values():
        return tensor
    found = source.viewed(shape, [strides.get(axis, 1) for axis in axes])
    is_matmuls = any(
        each.name == "bmm" and each.operator.place == maker.operator.place for each in maker.readers()
    )
    found = replace(found, held_dtype=tensor.held_dtype)
    return found if is_matmuls or (found.view.is_contiguous and not tensor.view.is_contiguous) else tensor


def as_the_model_holds_it(tensor: RecordedTensor) -> RecordedTensor:
    """Where a variable is a tensor from before a Cast, or a reshape of a contiguous one, that very tensor."""
    source = tensor = _before_a_clone(with_its_sizes(tensor))
    while tensor.held_dtype not in (None, source.view.dtype) and source.is_as_written:
        if not (source.maker and source.maker.is_copy):
            break
        source = source.maker.inputs[0]
    if source.view.dtype == tensor.held_dtype and source.view.elements == tensor.view.elements:
        made = tensor.maker and tensor.maker.result()
        if (
            source is tensor
            or (made and made.view.is_contiguous)
            or source.view.strides == tensor.view.strides
        ):
            tensor = replace(source, held_shape=tensor.held_shape or tensor.shape, held_dtype=None)
    shape = None if tensor.held_shape == tensor.shape else tensor.held_shape
    if shape is None or not tensor.view.is_contiguous or math.prod(shape) != tensor.view.elements:
        return tensor
    return replace(tensor.viewed(shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))]))


def _name_in_the_snippet(base: View, own: Mapping[str, RecordedTensor], taken: Collection[str]) -> str | None:
    for name, tensor in own.items():
        if viewed(Code(""), base, tensor.view) == Code("") and is_as_it_lies(tensor):
            return name
    if len(own) != 1:
        return None
    [(name, tensor)] = own.items()
    is_cast = tensor.held_dtype not in (None, tensor.view.dtype)
    return unused_name(
        f"{name}_{SHORT_DTYPES.get(base.dtype, base.dtype)}" if is_cast else f"model_{name}", taken
    )


def _is_a_bias(operator: Operator, read: View) -> bool:
    return operator.short_name in ("addmm", "baddbmm") and read is operator.inputs[0]


def _role(memory: Allocations, site: Sequence[int], read: View, base: View, taken: Collection[str]) -> str:
    dtype = dtype_of(base)
    if read.argument in _ROLES:
        wish = _ROLES[read.argument]
    elif read.source == "parameter":
        wish = (
            "bias"
            if read.argument == "self" and any(_is_a_bias(memory.operators[at], read) for at in site)
            else "weight"
        )
    elif read.source == "overwritten":
        wish = "out"
    elif not (dtype.is_floating_point or dtype.is_complex):
        wish = "mask" if base.dtype == "bool" else "index" if dtype.itemsize > 1 else "x"
    elif read.writers and memory.operators[read.writers[0][0]].backward:
        wish = "grad"
    else:
        wish = next((name for name in _PLAIN_NAMES if name not in taken), "x")
    return unused_name(wish, taken)
