"""A MatMul and the collective beside it in one call, which overlaps the two."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.backends.ascend.calls.collective_functions import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
)
from pytest_fusionscope.backends.ascend.calls.collectives import bind_gather, check_ranks, reduced
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue.motifs.linear import linear_operands, projection_of
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import Bound, Need, Operands, caveat, half_precision
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import op

# What the two sharded calls take as the axis that is summed over.
_DEPTHS = range(256, 65535)
# With fewer rows a MatMul is taken to be of a decode step.
_FEWEST_IN_A_PREFILL = 256
_HCOM = 'group._get_backend(torch.device("npu")).get_hccl_comm_name(torch.distributed.get_rank())'


def _is_in_backward(m: Operands) -> bool:
    matmul = m["matmul"]
    if matmul.recorded:
        return matmul.recorded.operator.backward
    return m.trains and "projection" not in matmul.words


def _is_wrapped(m: Operands) -> bool:
    return m.trains and not _is_in_backward(m)


def _operands(m: Operands, s: Draft) -> tuple[str, str, str | None]:
    """A comment, the weight as [in, out], and any bias. It binds `x`."""
    matmul = m["matmul"]
    found = projection_of(matmul.recorded)
    if call_of(matmul) and not found:
        s.refuse("the MatMul scales its result, or adds more than a bias")
    rows = (matmul.read(0).shape or ())[:1]
    is_transposed = found.x.view.strides[-1] != 1 if found else rows and rows != (matmul.shape or rows)[:1]
    if is_transposed:
        s.refuse("it takes no transposed input, such as that of a weight's gradient")
    if not found and len(matmul.read(2).shape or ()) > 1:
        s.refuse("the MatMul adds more than a bias")
    if matmul.inputs is None and not found:
        s.condition("the MatMul must have no bias")
    has_bias = found.bias if found else len(matmul.inputs or ()) > 2
    bias = s.take("bias", found and found.bias) if has_bias else None
    if not _is_in_backward(m):
        return *linear_operands(matmul, s), bias
    s.condition("a MatMul of the backward pass can be replaced only where that is written by hand")
    s.take("x", found and found.x.reshaped(-1, found.x.shape[-1]))
    s.take("weight", found and found.weight)
    return "# In a backward pass: x is the incoming gradient as rows, and y is x @ weight.\n", "weight", bias


def _hcom(s: Draft) -> str:
    return s.number("hcom", None, f"the name of the collective's group: {_HCOM}")


def _as_in_linear(weight: str) -> str:
    return weight.removesuffix(".t()") if weight.endswith(".t()") else f"{weight}.t()"


def _quantised_operands(matmul: Bound, s: Draft) -> dict[str, str | None]:
    """Binds them. Returns the dtype of the scale, and of any bias and pertoken_scale, by torch's names."""
    if call := call_of(matmul):
        x = call.tensor("x1")
        if not (x and x.shape and call.tensor("scale")) or call.tensor("offset"):
            s.refuse("it takes no offset")
        s.take("x", x.reshaped(-1, x.shape[-1]))
        s.take("weight", call.tensor("x2"))
        given = {name: each for name in ("scale", "bias", "pertoken_scale") if (each := call.tensor(name))}
        return {s.take(name, each.reshaped(-1)): each.view.dtype for name, each in given.items()}
    if len(inputs := matmul.inputs or ()) < 3:
        s.condition("pass any pertoken_scale and int32 bias too; scale must be bf16 for a bf16 result")
        return {"scale": None}
    found, rows = {"scale": torch_name(inputs[2].dtype)}, (matmul.shape or ())[-2:-1]
    for further in reversed(inputs[3:]):  # a kernel lists the scale for each token last
        is_per_token = (further.dtype, further.shape) == ("FLOAT", rows) and "pertoken_scale" not in found
        found["pertoken_scale" if is_per_token else "bias"] = torch_name(further.dtype)
    return found


def _quantised_all_reduce(m: Operands, s: Draft) -> str:
    dtypes = _quantised_operands(m["matmul"], s)
    if dtypes.get("bias", "int32") != "int32":
        s.refuse("after a quantised MatMul it adds only an int32 bias")
    keywords = {"dequant_scale": "scale"} | {
        name: name for name in ("pertoken_scale", "bias") if name in dtypes
    }
    if dtypes["scale"] == "float32" and m["matmul"].dtype == "BF16":
        s.condition("a bf16 result needs a bf16 scale, and rounding it moves each column by up to 0.4%")
        s.once("dequant_scale = scale.to(torch.bfloat16)")
        keywords["dequant_scale"] = "dequant_scale"
    elif dtypes["scale"] == "float32":  # it takes an fp32 scale only beside one for each token
        keywords.setdefault("pertoken_scale", "scale.new_ones(len(x))")
    call = called("torch_npu.npu_mm_all_reduce_base", "x, weight", _hcom(s), **keywords)
    return f"# x is int8 [rows, in], and weight is int8 [in, out]. scale is the weight's.\ny = {call}"


def _all_reduce(m: Operands, s: Draft) -> str:
    s.give("y", reduced(m["matmul"], s, "allreduce"))
    s.condition("the group must have 2, 4 or 8 ranks, all joined by HCCS")
    if m.has("matmul", "quantbatchmatmul"):
        return _quantised_all_reduce(m, s)
    comment, weight, bias = _operands(m, s)
    if bias:
        comment += "# Every rank adds this bias before the sum, as its MatMul did.\n"
    else:
        comment += "# A bias that is added after the sum stays there: as bias=, every rank would add it.\n"
    if not _is_wrapped(m):
        return f"{comment}y = {called('torch_npu.npu_mm_all_reduce_base', 'x', weight, _hcom(s), bias=bias)}"
    s.define(ALL_REDUCE)
    return f"{comment}y = MatmulAllReduce.apply(x, {_as_in_linear(weight)}, {bias}, {_hcom(s)})"


def _reduce_scatter(m: Operands, s: Draft) -> str:
    shard = reduced(m["matmul"], s, "reducescatter")
    check_ranks(s, m["matmul"].output(0), shard)
    comment, weight, bias = _operands(m, s)
    if bias:
        s.refuse("it takes no bias, and the MatMul adds one before the sum")
    s.give("y", shard)
    if not _is_wrapped(m):
        return f"{comment}y = torch_npu.npu_mm_reduce_scatter_base(x, {weight}, {_hcom(s)}, group.size())"
    s.define(REDUCE_SCATTER)
    return f"{comment}y = MatmulReduceScatter.apply(x, {_as_in_linear(weight)}, group, {_hcom(s)})"


def _all_gather(m: Operands, s: Draft) -> str:
    bind_gather(m["matmul"], s, returns_it=not _is_wrapped(m))
    comment, weight, bias = _operands(m, s)
    comment = comment.replace("x is", "shard is this rank's part of x, which is", 1)
    s.give("y", m["matmul"])
    if _is_wrapped(m):
        s.define(ALL_GATHER)
        code = f"y = AllGatherMatmul.apply(shard, {_as_in_linear(weight)}, group, {_hcom(s)})"
    else:
        code = f"y, gathered = torch_npu.npu_all_gather_base_mm(shard, {weight}, {_hcom(s)}, group.size())"
    return comment + code + ("\ny = y + bias  # the call takes no bias" if bias else "")


def _has_its_depths(m: Operands) -> bool:
    """The backward pass of either call is the other, which sums over the product's columns."""
    depth = (m.inputs("matmul")[0].elements or 0) * m.width("matmul") // m.size("matmul")
    return depth in _DEPTHS and (not _is_wrapped(m) or m.width("matmul") in _DEPTHS)


_DEPTH = "the weight's input width must be 256 to 65,534, and in training its output width too"
_NEEDS = (
    half_precision("matmul"),
    caveat("all such calls in one model must use the same group"),
)
_SHARDED_NEEDS = (
    *_NEEDS,
    Need(lambda m: not m.has("matmul", "quantbatchmatmul"), "", "the MatMul is quantised"),
    Need(_has_its_depths, _DEPTH, _DEPTH),
)
_operator = partial(ReadyMade, backward=False, wrapped=True, serves_backward=True)


def _with_collective(word: str, name: str) -> Motif:
    return Motif(name, (op(word).named("matmul"),), is_alternative=True)


ENTRIES = (
    _operator(
        "MatmulAllReduce",
        _with_collective("before_allreduce", "MatMul+AllReduce"),
        (
            *_NEEDS,
            Need(
                lambda m: not (m.trains and m.has("matmul", "quantbatchmatmul")),
                "",
                "the MatMul is quantised, and the capture trains",
            ),
            caveat("the vendor documents it for inference only", lambda m: m.trains),
            caveat(
                "the vendor advises it for prefill, and not for decode steps: measure it",
                lambda m: not m.trains and m.size("matmul") < _FEWEST_IN_A_PREFILL * m.width("matmul"),
            ),
        ),
        "torch_npu.npu_mm_all_reduce_base",
        chips("A2"),
        write=_all_reduce,
        since=release("6.0.0"),
    ),
    _operator(
        "MatmulReduceScatter",
        _with_collective("before_reducescatter", "MatMul+ReduceScatter"),
        _SHARDED_NEEDS,
        "torch_npu.npu_mm_reduce_scatter_base",
        chips("A3 A2"),
        write=_reduce_scatter,
        since=release("6.0.0"),
    ),
    _operator(
        "AllGatherMatmul",
        _with_collective("after_allgather", "AllGather+MatMul"),
        _SHARDED_NEEDS,
        "torch_npu.npu_all_gather_base_mm",
        chips("A3 A2"),
        write=_all_gather,
        since=release("6.0.0"),
    ),
)
