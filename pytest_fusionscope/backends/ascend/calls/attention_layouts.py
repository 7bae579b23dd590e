"""Attention's call for tensors that are laid out as [batch, length, heads, head size]."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.attention_calls import (
    INFERENCE,
    TRAINING,
    suits_inference,
    write_attention,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.motifs.attention_form import CAUSAL, Attention
from pytest_fusionscope.catalogue.motifs.masks import holds_a_mask
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft, called

_KERNELS = frozenset({"flashattentionscore", "fusedinferattentionscore", "promptflashattention"})
_COMMENT = "# q, k, v and y are [batch, length, heads, head size], with no transpose before or after.\n"
_ONLY_THE_RESULT = (
    "# q, k and v are [batch, heads, length, head size]. y is [batch, length, heads, head size].\n"
)


def attention_in_place(
    kernel: Kernel, recorded: Recorded | None, s: Draft, *, trains: bool, only_the_result: bool
) -> str:
    if kernel.words.isdisjoint(_KERNELS):
        s.refuse("we do not know which layouts it takes")
    is_the_vendors = recorded and recorded.names_its_tensors and recorded.operator.name.startswith("npu.")
    if recorded and is_the_vendors:
        if only_the_result:
            s.refuse("its operands are not transposed")
        return _COMMENT + _as_it_was_called(recorded, s)
    if recorded and recorded.names_its_tensors and "scaled_dot_product" in recorded.name:
        a = _from_torchs_call(recorded, s)
    else:
        a, recorded = _from_the_kernel(kernel, s, trains=trains), None
    trains = trains or any(each.view.needs_gradient for each in (recorded.inputs if recorded else ()))
    function = INFERENCE if not (trains or a.dropout) and _is_for_inference(kernel, a) else TRAINING
    if only_the_result:
        if function != INFERENCE or _shape(kernel, 0)[2:3] == (1,):
            s.refuse("only the inference operator can transpose its result alone, and not in a decode")
        a = replace(a, layout="BNSD", result_layout="BSND")
    if recorded:
        _bind(recorded, s, swaps_operands=a.layout == "BSND")
    return (_COMMENT if a.layout == "BSND" else _ONLY_THE_RESULT) + write_attention(function, a, s)


def _shape(kernel: Kernel, slot: int) -> tuple[int, ...]:
    return (kernel.inputs[slot].shape or ()) if kernel.inputs and slot < len(kernel.inputs) else ()


def _is_for_inference(kernel: Kernel, a: Attention) -> bool:
    q, k, v = (_shape(kernel, slot) for slot in range(3))
    if len(q) != 4 or k != v or a.biases or a.masks_differ_by_head or not kernel.inputs:
        return False
    return suits_inference(kernel.inputs[0].dtype, q[3], q[2]) and not (a.is_safe and a.masks and q[2] == 1)


def _bind(recorded: Recorded, s: Draft, *, swaps_operands: bool) -> None:
    for name, argument in (("q", "query"), ("k", "key"), ("v", "value")):
        tensor = recorded.tensor(argument)
        s.take(name, tensor.swapped(1, 2) if tensor and swaps_operands else tensor)
    result = recorded.result()
    s.give("y", result and result.swapped(1, 2))


def _from_the_kernel(kernel: Kernel, s: Draft, *, trains: bool) -> Attention:
    s.condition(
        "the present call must take [batch, heads, length, head size]; keep any further argument of it"
    )
    s.condition(
        "mask is True where a key is hidden, or None. Invert a boolean mask of scaled_dot_product_attention, "
        "and for its is_causal pass torch.ones(length, length, dtype=torch.bool).triu(1)"
    )
    a = Attention(masks=["mask"], may_lack_mask=True, is_safe=_shape(kernel, 0)[2:3] != (1,), layout="BSND")
    a.scale = s.number("scale", None, "the present call's; scaled_dot_product_attention's is head_size**-0.5")
    further = [tensor.shape for tensor in (kernel.inputs or ())[3:] if len(tensor.shape or ()) == 4]
    a.masks_differ_by_head = any(shape and shape[1] > 1 for shape in further)
    if any(
        tensor.dtype not in ("BOOL", "UINT8") and len(tensor.shape or ()) == 4
        for tensor in (kernel.inputs or ())[3:]
    ):
        s.condition(
            "for a mask that is added, pass mask != 0; pass any other bias to npu_fusion_attention as pse"
        )
    if trains:
        a.dropout = s.number("dropout", None, "the share of the probabilities that is dropped, or 0")
    return a


def _from_torchs_call(call: Recorded, s: Draft) -> Attention:
    query, mask = call.tensor("query"), call.tensor("attn_mask", "attn_bias")
    if query is None or len(query.shape) != 4:
        s.refuse("its operands are not 4-D")
    scale = call.argument("scale", default=1 / math.sqrt(query.shape[-1]))
    a = Attention(scale=s.number("scale", scale, "the present call's"), is_safe=bool(mask), layout="BSND")
    is_causal = call.argument("is_causal", default=False)
    if is_causal is None:
        s.refuse("some layers are causal and others are not")
    if is_causal:
        a.masks.append(CAUSAL)
    if (dropout := call.argument("dropout_p", default=0)) != 0:
        a.dropout = s.number("dropout", dropout, "the share of the probabilities that is dropped")
    if mask is None:
        return a
    if mask.view.needs_gradient:
        s.refuse("the bias is learnt, and the operator gives it no gradient")
    # On a CPU, torch turns a boolean mask into one that is added.
    if (maker := mask.maker) and maker.name == "where" and mask.is_as_written and holds_a_mask(mask):
        mask = (
            maker.inputs[0]
            if maker.argument("self") == 0 and maker.operator.place == call.operator.place
            else mask
        )
    if mask.view.dtype == "bool" or holds_a_mask(mask):
        a.masks.append(
            f"~{s.take('mask', mask)}" if mask.view.dtype == "bool" else f"{s.take('mask', mask)} != 0"
        )
        a.masks_differ_by_head = mask.shape[-3:-2] not in ((), (1,))
    else:
        a.biases.append(s.take("bias", mask))
    return a


def _as_it_was_called(call: Recorded, s: Draft) -> str:
    """The model calls torch_npu itself, so only the layout changes."""
    operator = call.operator
    if call.argument("input_layout") != "BNSD" or call.varying or operator.lost or operator.lengths:
        s.refuse("its call cannot be written again")
    if call.name not in ("npu_fusion_attention", "npu_fused_infer_attention_score"):
        s.refuse("we do not know which layouts it takes")
    _bind(call, s, swaps_operands=True)
    keywords = {each.view.argument: s.take(each.view.argument, each) for each in call.inputs[3:]}
    keywords |= {name: s.number(name, value, "") for name, value in operator.arguments.items()}
    if not all(name.isidentifier() for name in keywords):
        s.refuse("its call cannot be written again")
    keywords["input_layout"] = '"BSND"'
    s.needs_release(release("7.3.0" if "sink" in keywords else "6.0.0"))
    return f"y = {called(f'torch_npu.{call.name}', 'q', 'k', 'v', **keywords)}[0]"
