"""A grouped MatMul with what follows it: the way back to the tokens, or the sum of a weight's gradients."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.backends.ascend.calls.from_experts import TOKEN_BY_TOKEN
from pytest_fusionscope.backends.ascend.calls.indices import inverted
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import HALVES, Need, Operands, UnrecordedError, caveat, dtype_in
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called, converted
from pytest_fusionscope.catalogue.structure import Value, add, op

_EXPERTS = op("groupedmatmul").named("experts")
_FRACTAL_NZ = 29
# The values of `group_list_type`.
_RUNNING_SUMS, _COUNTS = 0, 1
_LIST_TYPE = "that of your npu_grouped_matmul: 0 for running sums, which is its default, or 1 for counts"


def _only_takes(call: Recorded, arguments: Sequence[str], s: Draft) -> None:
    """Each of `arguments` once, and no other tensor."""
    given = [each.view.argument for each in call.inputs]
    if further := sorted(set(given) - set(arguments)):
        s.refuse(f"the call has no place for the model's {', '.join(further)}")
    if lacking := [name for name in arguments if given.count(name) != 1]:
        s.refuse(f"the call needs one tensor as {', '.join(lacking)}")


def _list_type(m: Operands, s: Draft) -> int | None:
    list_type: int | None = m["experts"].argument("group_list_type", default=_RUNNING_SUMS)
    if list_type not in (None, _RUNNING_SUMS, _COUNTS):
        s.refuse("its group list holds neither running sums nor counts")
    return list_type


def _bind_the_experts(m: Operands, s: Draft) -> None:
    matmul = call_of(m["experts"])
    if matmul:
        _only_takes(matmul, ("x", "weight", "scale", "per_token_scale", "group_list"), s)
    else:
        s.condition("the experts must have a scale and a per_token_scale, and no bias or offset")
    if m["experts"].argument("act_type"):
        s.refuse("the grouped MatMul applies an activation")
    names = {"x": "x", "weight": "weight", "scale": "scale", "x_scale": "per_token_scale"}
    for name, argument in (names | {"group_list": "group_list"}).items():
        s.take(name, matmul and matmul.tensor(argument))
    weight = matmul and matmul.tensor("weight")
    if weight and weight.view.writers:
        s.refuse("the weight is computed in the step, so it cannot be converted beforehand")


def _bind_the_routing(m: Operands, s: Draft) -> list[RecordedTensor]:
    """Returns what the model adds to the sum."""
    routing = call_of(m["result"])
    places = routing and routing.tensor("expanded_src_to_dst_row", "sorted_indices")
    weights = routing and routing.tensor("scales", "probs")
    s.take("places", places)
    s.take("weights", weights)
    maker = places and places.before_copies().maker
    if maker and maker.name == "abs":
        s.refuse("places has been through an abs, so a dropped choice names another's row")
    s.condition("places must name no row twice: the choice of another rank's expert is -1")
    if routing is None:
        if m.has("result", "moefinalizerouting"):
            s.condition("your npu_moe_finalize_routing must have no bias. Add its skip1 and skip2 to y")
        return []
    if routing.tensor("bias"):
        s.refuse("the call has no place for the model's bias")
    if not (places and weights):
        s.refuse("the rows are not weighted")
    if places.shape != m.shape("experts")[:1]:
        s.refuse("there is not a row for every choice")
    return [skip for name in ("skip1", "skip2") if (skip := routing.tensor(name))]


def _token_by_token(m: Operands, s: Draft) -> list[str]:
    """The lines that bring `places` into that order."""
    if not m.has("result", "moefinalizerouting"):
        return []
    reordered = "places = places.view(k, tokens).t().flatten()"
    mode = m["result"].argument("drop_pad_mode", default=0)
    name = s.number("drop_pad_mode", mode, "that of your npu_moe_finalize_routing: 0, its default, or 2")
    if mode is None:
        return [f"if {name} == 0:", f"    {reordered}"]
    if mode not in (0, TOKEN_BY_TOKEN):
        s.refuse("the rows are padded to each expert's capacity")
    return [] if mode == TOKEN_BY_TOKEN else [f"{reordered}  # drop_pad_mode=0 lists all first choices first"]


def _finalize_routing(m: Operands, s: Draft) -> str:
    _bind_the_experts(m, s)
    reordering, skips = _token_by_token(m, s), _bind_the_routing(m, s)
    names = [s.take(f"skip{number}", skip) for number, skip in enumerate(skips, start=1)]
    # The call adds one tensor itself, but takes it only in bf16.
    shared = names.pop(0) if skips and skips[0].view.dtype == "bfloat16" else None
    s.once(f"nz_weight = torch_npu.npu_format_cast(weight, {_FRACTAL_NZ})  # weight is [experts, in, out]")
    s.once("fp32_scale = scale.float()")
    call = called(
        "torch_npu.npu_grouped_matmul_finalize_routing",
        "x",
        "nz_weight",
        "group_list",
        scale="fp32_scale",
        pertoken_scale="x_scale",
        shared_input=shared,
        logit="weights.flatten()[order].float()",
        row_index="order // k",
        output_bs="tokens",
        group_list_type=s.number("group_list_type", _list_type(m, s), _LIST_TYPE),
    )
    s.give("y", m["result"], "FLOAT")
    return "\n".join(
        (
            "# weights and places are those of your routing call. This one takes the inverse of places.",
            "tokens, k = weights.shape",
            *reordering,
            inverted("order", "places"),
            "order = order.long()",
            f"y = {call}",
            *(f"y = y + {name}" for name in names),
        )
    )


def _is_within_the_limits(m: Operands) -> bool:
    x, *others = (each.shape or (1,) for each in m.inputs("experts"))
    if not others:
        raise UnrecordedError
    experts, width = others[0][0], m.width("experts")
    return x[-1] % 16 == 0 and width % 32 == 0 and width >= 256 and experts <= 256 and x[0] <= 131072


_LIMITS = "in must be a multiple of 16, and out of 32 from 256 up, with at most 256 experts and 131,072 rows"


def _accumulate(m: Operands, s: Draft) -> str:
    matmul, addition = call_of(m["experts"]), m.recorded("result")
    arguments = ("x", "weight", "group_list")
    if matmul and matmul.name == "grouped_mm":
        arguments = ("self", "mat2", "offs")
    if matmul:
        _only_takes(matmul, arguments, s)
    left, right, groups = (matmul and matmul.tensor(name) for name in arguments)
    if left and right and not len(left.shape) == len(right.shape) == 2:
        s.refuse("the grouped MatMul is not a weight's gradient")
    s.take("x", left and left.swapped())
    s.take("grad_output", right)
    s.take("group_list", groups)
    s.take("main_grad", m["total"])
    s.give("main_grad", m["result"])
    list_type = _list_type(m, s)
    name = s.number("group_list_type", list_type, _LIST_TYPE)
    # A2 and A3 ignore the call's own group_list_type, and read running sums.
    ends = converted("group_list", groups.view.dtype, "INT64") if groups else "group_list.long()"
    if list_type is None:
        ends = f"group_list.cumsum(0) if {name} == {_COUNTS} else {ends}"
    elif list_type == _COUNTS:
        ends = "group_list.cumsum(0)"
    lines = [
        "# x is [rows, in], grad_output is [rows, out], and main_grad is [experts, in, out].",
        "# For [experts, out, in], swap the first two. Each expert's x.t() @ grad_output is added in place.",
        f"ends = {ends}",
    ]
    total, result = m["total"].seen, addition and addition.result()
    if total and result and total.view.storage != result.view.storage:
        lines.append("main_grad = main_grad.clone()  # as the model's Add leaves its operand alone")
    return "\n".join((*lines, "torch_npu.npu_grouped_matmul_add_(main_grad, x, grad_output, ends)"))


ENTRIES = (
    ReadyMade(
        "GroupedMatmulFinalizeRouting",
        Motif("experts+routing", (op("moefinalizerouting moetokenunpermute", _EXPERTS),)),
        (
            Need(
                lambda m: all(each.dtype == "INT8" for each in m.inputs("experts")[:2]),
                "the experts' input and weights must be int8",
                "the experts' input and weights are not int8",
            ),
            Need(_is_within_the_limits, _LIMITS, _LIMITS),
            caveat("the lines round the call launch small kernels of their own: with few tokens, measure it"),
        ),
        "torch_npu.npu_grouped_matmul_finalize_routing",
        chips("A3 A2"),
        backward=False,
        write=_finalize_routing,
        since=release("7.0.0"),
    ),
    ReadyMade(
        "GroupedMatmulAdd",
        Motif(
            "experts+accumulate",
            (add(_EXPERTS, Value("total")),),
            lambda m: m.trains and m.size("total") == m.size("experts"),
        ),
        (
            dtype_in("total", frozenset({"FLOAT"}), "added into an fp32 buffer"),
            Need(
                lambda m: len(m.shape("experts")) == 3,
                "the grouped MatMul must be a weight's gradient, with group_type=2",
                "the grouped MatMul is not a weight's gradient",
            ),
            Need(
                lambda m: m.inputs("experts")[0].dtype in HALVES,
                "the MatMul's operands must be fp16 or bf16",
                "the MatMul's operands are not fp16 or bf16",
            ),
            caveat(
                "call it in the backward of the experts' autograd.Function, and give the weight None there"
            ),
        ),
        "torch_npu.npu_grouped_matmul_add_",
        chips("950 A3 A2"),
        backward=None,
        write=_accumulate,
        serves_backward=True,
        since=release("7.1.0"),
    ),
)
