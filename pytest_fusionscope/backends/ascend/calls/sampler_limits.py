"""A sampler's k and p as code, and the checks that its masks are those of top-k and top-p."""

from __future__ import annotations

import math

from pytest_fusionscope.backends.ascend.calls.indices import INDICES, VALUES, is_result
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import Operands
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft

_FILLS = ("top_k", "top_p", "unsorted")
_FROM_K = "top_k = k.int()  # k is [batch]"
_FROM_P = "top_p = p.to(logits.dtype)  # p is [batch]"


def check_the_filter(m: Operands, s: Draft) -> None:
    """The calls sort from the least likely token up, and set what they drop to minus infinity."""
    if m["sort"].argument("descending"):
        s.refuse("the sort is descending")
    for name in ("sort", "kth", "softmax", "cumsum", "scatter"):
        if (recorded := m.recorded(name)) and not recorded.is_over_last_axis:
            s.refuse(f"the {recorded.name} is not over the last axis")
    for name in _FILLS:
        if (fill := m.recorded(name)) and fill.name != "masked_fill":
            s.refuse("a token is not dropped by a masked_fill")
        if m[name].argument("value") not in (None, -math.inf):
            s.refuse("a dropped token is not set to minus infinity")
    sort, scatter = call_of(m["sort"]), call_of(m["scatter"])
    if (
        sort
        and scatter
        and not (scatter.name == "scatter" and is_result(scatter.tensor("index"), sort, INDICES))
    ):
        s.refuse("the tokens are not put back in their order")
    last_fill = call_of(m["top_p"] if m.has("top_p") else m["top_k"])
    if scatter and last_fill and not is_result(scatter.tensor("src"), last_fill):
        s.refuse("what is put back is not the filtered logits")
    # Only the mask of top-p is written in two parts, and `_check_the_last_token` looks at that.
    reads = (read for step in m.steps for read in step.reads if read.is_rearranged)
    if any(read.seen and read.seen.view.dtype != "bool" for read in reads):
        s.refuse("a result is sliced or transposed on its way")
    if not sort or any(m[name].argument("value") is None for name in _FILLS if m.has(name)):
        s.condition("the sort must be ascending, and the tokens that are dropped set to -inf")


def _subtracted(tensor: RecordedTensor, minuend: int) -> RecordedTensor | None:
    """The y of a tensor that is `minuend` - y."""
    source = tensor.before_copies()
    maker = source.maker if source.is_as_written else None
    if maker and maker.name == "rsub" and len(maker.inputs) == 1:
        is_plain = (maker.argument("other"), maker.argument("alpha", default=1)) == (minuend, 1)
        return maker.inputs[0].before_copies() if is_plain else None
    return None


def _is_one_for_each_row(tensor: RecordedTensor, logits: RecordedTensor) -> bool:
    return tensor.shape == (*logits.shape[:-1], 1)


def top_k(m: Operands, s: Draft) -> str:
    """The line that sets `top_k`."""
    s.condition(
        "k must be from 1 to 1,024 in every row. vLLM gives the vocabulary's size to a row with no top-k: "
        "keep the old code for such a batch"
    )
    sort, kth, below = (call_of(m[name]) for name in ("sort", "kth", "below_k"))
    index = kth and kth.tensor("index")
    if not (sort and kth and below):
        s.condition("top-k must drop the tokens that are below the k-th, with k for each row")
        return _FROM_K
    logits = sort.inputs[0]
    if not (
        below.name == "lt"
        and is_result(below.tensor("other"), kth)
        and is_result(kth.inputs[0], sort, VALUES)
    ):
        s.refuse("top-k does not drop the tokens that are below the k-th")
    if not (kth.name == "gather" and index and _is_one_for_each_row(index, logits)):
        s.refuse("there is not one k for each row")
    if k := _subtracted(index, logits.shape[-1]):
        s.take("k", k.reshaped(-1))
        return _FROM_K
    s.take("kth", index)
    return "top_k = (logits.shape[1] - kth.flatten()).int()  # kth is the index of the model's gather"


def _keeps_the_last_token(writer: Recorded, mask: RecordedTensor) -> bool:
    """Whether it is mask[:, -1] = False."""
    part, width = writer.result(), mask.shape[-1]
    value = writer.argument("value", "src")
    if not (part and writer.name in ("fill", "copy") and value is not None and not value):
        return False
    rows = math.prod(mask.shape[:-1])
    is_a_column = rows == 1 or part.view.strides[:1] == (width,)
    return is_a_column and (part.view.offset - mask.view.offset, part.view.elements) == (width - 1, rows)


def _check_the_last_token(m: Operands, s: Draft, below: Recorded) -> None:
    reader = call_of(m["top_p"] if m.has("top_p") else m["scatter"])
    mask, made = reader and reader.tensor("mask", "src"), below.result()
    if not (mask and made):
        return
    writers = [Recorded.at(mask.operators, index) for index, _ in mask.view.writers if index != below.index]
    is_whole = made.view.storage == mask.view.storage and made.view.strides == mask.view.strides
    is_whole &= made.shape == mask.shape
    if not (is_whole and all(_keeps_the_last_token(each, mask) for each in writers)):
        s.refuse("the mask of top-p is changed in more than the likeliest token")
    if not writers:
        s.condition("p must be above 0: the call always keeps the likeliest token, and the code does not")
    for each in writers:
        s.also_replaces(each)


def top_p(m: Operands, s: Draft) -> str:
    """The line that sets `top_p`."""
    below, cumsum = call_of(m["below_p"]), call_of(m["cumsum"])
    if not (below and cumsum):
        s.condition(
            "top-p must drop the tokens whose running sum is at most 1 - p, and always keep just the "
            "likeliest. For one p for all rows, use torch.full"
        )
        return _FROM_P
    if not (below.name in ("le", "lt") and is_result(below.tensor("self"), cumsum)):
        s.refuse("top-p does not drop the tokens whose running sum is at most 1 - p")
    _check_the_last_token(m, s, below)
    limit = below.tensor("other")
    if limit is None or below.argument("other") is not None:
        rest = below.argument("other")
        number = s.number("p", None if rest is None else round(1 - rest, 12), "the sampler's top_p")
        return f"top_p = logits.new_full((len(logits),), {number})"
    if not _is_one_for_each_row(limit, cumsum.inputs[0]):
        s.refuse("there is not one p for each row")
    if p := _subtracted(limit, 1):
        s.take("p", p.reshaped(-1))
        return _FROM_P
    s.take("limit", limit)
    return "top_p = (1 - limit.flatten()).to(logits.dtype)  # the model compares the running sums with limit"
