"""PyTorch's own fused calls. Each is named only for a device on which it is really fused."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.catalogue.motifs import convolution
from pytest_fusionscope.catalogue.motifs.adam import ADAM_W, write_adam_w
from pytest_fusionscope.catalogue.motifs.add_norm import ADD_THEN_LAYER_NORM, ADD_THEN_RMS_NORM
from pytest_fusionscope.catalogue.motifs.attention import ATTENTION, ATTENTION_BACKWARD
from pytest_fusionscope.catalogue.motifs.attention_logits import terms
from pytest_fusionscope.catalogue.motifs.attention_operands import (
    ATTENTION_NEEDS,
    LAYOUT_COMMENT,
    attention_dtype,
    bound_attention,
    broadcasts,
    head_size,
)
from pytest_fusionscope.catalogue.motifs.gated_units import (
    CLIPPED_GLU,
    GEGLU,
    IS_SILU,
    SILU,
    SWIGLU,
    SWIGLU_BACKWARD,
)
from pytest_fusionscope.catalogue.motifs.gelu import GELU, GELU_BACKWARD, GELU_NEEDS, write_torch_gelu
from pytest_fusionscope.catalogue.motifs.layer_norm import (
    BATCH_NORM,
    LAYER_NORM,
    LAYER_NORM_NEEDS,
    write_layer_norm,
)
from pytest_fusionscope.catalogue.motifs.linear import PACKED_MATMULS, write_packed
from pytest_fusionscope.catalogue.motifs.matmul_add import ADDMM_NEEDS, MATMUL_ADD, adds_a_bias, write_addmm
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, written_out
from pytest_fusionscope.catalogue.motifs.rms_norm import (
    RMS_NORM,
    RMS_NORM_BACKWARD,
    RMS_NORM_NEEDS,
    computing_dtype,
)
from pytest_fusionscope.catalogue.motifs.rope import ROPE, ROPE_BACKWARD
from pytest_fusionscope.catalogue.motifs.step_ends import SUM_OF_NORMS, write_sum_of_norms
from pytest_fusionscope.catalogue.operands import Need, Operands, caveat, floating
from pytest_fusionscope.catalogue.ready_made import Entries, Motif, ReadyMade
from pytest_fusionscope.catalogue.snippets import Draft, Release, bracketed, called

_FUNCTIONAL = "torch.nn.functional"
_EXPANDED_Q = "q = q.expand(*torch.broadcast_shapes(q.shape[:2], k.shape[:2], v.shape[:2]), -1, -1)"
_COMPILES = caveat(
    "it compiles on its first call and for each new shape, with Triton on a GPU and C++ on a CPU"
)


def _torch(minor: int) -> Release:
    return Release(minor, f"2.{minor}", f"torch 2.{minor}")


def _rms_norm(m: Operands, s: Draft, function: str = f"{_FUNCTIONAL}.rms_norm") -> str:
    """With a weight of another dtype than x's, torch falls back on the separate kernels."""
    norm, dtype = written_out(m), computing_dtype(m)
    x, weight = s.take("x", m["x"], dtype), norm_weight(norm, s, dtype, like=None)
    s.give("y", m["result"], dtype)
    return f"y = {called(function, x, 'x.shape[-1:]', weight, epsilon(norm, s))}"


def _compiled_rms_norm(m: Operands, s: Draft) -> str:
    s.once(f"rms_norm = torch.compile({_FUNCTIONAL}.rms_norm)")
    return "# On a CPU, rms_norm alone still runs as separate operators.\n" + _rms_norm(m, s, "rms_norm")


def _compiled_swiglu(m: Operands, s: Draft) -> str:
    s.define(f"@torch.compile\ndef swiglu(gate, up):\n    return {_FUNCTIONAL}.silu(gate) * up")
    dtype = m["result"].dtype
    s.give("y", m["result"], dtype)
    return f"y = swiglu({s.take('gate', m['x'], dtype)}, {s.take('up', m['up'], dtype)})"


def _silu(m: Operands, s: Draft) -> str:
    dtype = m["result"].dtype
    s.give("y", m["result"], dtype)
    return f"y = {_FUNCTIONAL}.silu({s.take('x', m['x'], dtype)})"


def _attention(m: Operands, s: Draft) -> str:
    a = bound_attention(m, s, adds_masks=True)
    lines, mask = a.mask_line(), "~atten_mask" if a.masks else None
    if a.biases:
        bias = " + ".join(a.biases)
        if any(
            term.tensor.dtype != attention_dtype(m) for term in terms(m) if term.kind in ("bias", "hiding")
        ):
            dtype = f"{bracketed(a.operands[0])}.dtype"
            bias = f"{bracketed(bias)}.to({dtype})"
            if attention_dtype(m) != "FLOAT":  # the lowest number of a wider dtype must stay finite
                bias += f".clamp(min=torch.finfo({dtype}).min)"
        lines += f"attn_mask = {bias}\n"
        if a.masks:
            lines += 'attn_mask = attn_mask.masked_fill(atten_mask, float("-inf"))\n'
        mask = a.expanded("attn_mask", a.size("q", "N"))
    if mask:
        s.condition(
            "if the mask is only causal, pass is_causal=True in its place, which skips the hidden half"
        )
    s.condition(
        "it is fused only if q, k and v have one batch size and one number of heads, so expand any that is "
        "broadcast, and only if the last axis of each is contiguous"
    )
    operands: tuple[str, ...] = a.operands
    if broadcasts(m):
        # The mask takes its sizes from q.
        lines = f"{_EXPANDED_Q}\n{lines}"
        operands = (operands[0], *(f"{each}.expand(*q.shape[:2], -1, -1)" for each in operands[1:]))
    call = called(
        f"{_FUNCTIONAL}.scaled_dot_product_attention",
        *operands,
        attn_mask=mask,
        dropout_p=a.dropout,
        scale=a.scale,
    )
    return f"{LAYOUT_COMMENT}\n{lines}y = {call}"


def _attention_needs(*, on_a_gpu: bool) -> tuple[Need, ...]:
    """Outside these, the call runs the same separate kernels as the model does."""
    shared = (*ATTENTION_NEEDS, Need(lambda m: not m.has("with_sinks"), "", "it takes no sinks"))
    if on_a_gpu:
        aligned = "the head sizes must be multiples of 8"
        return (*shared, Need(lambda m: head_size(m) % 8 == m.width("mixed") % 8 == 0, aligned, aligned))
    alike = "on a CPU, v must have the head size of q"
    return (
        *shared,
        Need(lambda m: not m.has("dropout"), "", "on a CPU it is not fused with dropout"),
        Need(lambda m: head_size(m) == m.width("mixed"), alike, alike),
    )


_RMS_NORM = ReadyMade(
    "RmsNorm",
    RMS_NORM,
    RMS_NORM_NEEDS,
    f"{_FUNCTIONAL}.rms_norm",
    backward=True,
    second_derivative=True,
    write=_rms_norm,
    since=_torch(9),
)
_COMPILED_RMS_NORM = replace(
    _RMS_NORM,
    kernel="CompiledRmsNorm",
    needs=(*RMS_NORM_NEEDS, _COMPILES),
    call="torch.compile",
    second_derivative=False,
    write=_compiled_rms_norm,
    since=_torch(4),
)
_LAYER_NORM = ReadyMade(
    "LayerNorm",
    LAYER_NORM,
    LAYER_NORM_NEEDS,
    f"{_FUNCTIONAL}.layer_norm",
    backward=True,
    second_derivative=True,
    write=write_layer_norm,
)
_GELU = ReadyMade(
    "Gelu",
    GELU,
    GELU_NEEDS,
    f"{_FUNCTIONAL}.gelu",
    backward=True,
    second_derivative=True,
    write=write_torch_gelu,
    variant=lambda m: not m.has("fastgelu"),
    takes_alpha=True,
)
_SWIGLU = ReadyMade(
    "CompiledSwiGlu",
    SWIGLU,
    (floating("result"), IS_SILU, _COMPILES),
    "torch.compile",
    backward=True,
    write=_compiled_swiglu,
    variant=lambda m: m.has("up"),
)
_SILU = ReadyMade(
    "Silu",
    SILU,
    (floating("result"),),
    f"{_FUNCTIONAL}.silu",
    backward=True,
    second_derivative=True,
    write=_silu,
)
_ADAM_W = ReadyMade(
    "FusedAdamw",
    ADAM_W,
    (floating("x"),),
    "torch.optim.AdamW",
    backward=None,
    write=write_adam_w,
    takes_alpha=True,
    since=_torch(4),
    title="Fuse the optimiser's step with torch.optim.AdamW(fused=True)",
)
# On a CPU, a _foreach call loops over its tensors, addmm copies its bias in a pass of its own, and a
# launch costs too little to be worth packing weights for.
_ONLY_ON_A_GPU = (
    ReadyMade(
        "ForeachNorm", SUM_OF_NORMS, (), "torch._foreach_norm", backward=None, write=write_sum_of_norms
    ),
    ReadyMade(
        "MatMul",
        MATMUL_ADD,
        ADDMM_NEEDS,
        "torch.addmm",
        backward=True,
        second_derivative=True,
        write=write_addmm,
        variant=adds_a_bias,
        takes_alpha=True,
        title="Fold the bias into the MatMul with torch.addmm",
    ),
    ReadyMade(
        "MatMul",
        PACKED_MATMULS,
        (),
        f"{_FUNCTIONAL}.linear",
        backward=True,
        second_derivative=True,
        write=write_packed,
        title="Pack the weights of MatMuls that read one input",
    ),
)


def entries(*, on_a_gpu: bool) -> tuple[Entries, Entries]:
    """The operators that models write out, and then the larger patterns."""
    rms_norm = _RMS_NORM if on_a_gpu else _COMPILED_RMS_NORM
    attention = ReadyMade(
        "ScaledDotProductAttention",
        ATTENTION,
        _attention_needs(on_a_gpu=on_a_gpu),
        f"{_FUNCTIONAL}.scaled_dot_product_attention",
        backward=True,
        write=_attention,
        takes_alpha=True,
        follows_views=True,
        follows_rows=True,
        since=_torch(1),
    )
    decomposed: Entries = (
        _LAYER_NORM,
        BATCH_NORM,
        *_with_backward(rms_norm, RMS_NORM_BACKWARD),
        ROPE,
        ROPE_BACKWARD,
        CLIPPED_GLU,
        *_with_backward(_GELU, GELU_BACKWARD),
        *_with_backward(_SWIGLU, SWIGLU_BACKWARD),
        GEGLU,
        _SILU,
    )
    composed: Entries = (
        *_with_backward(attention, ATTENTION_BACKWARD),
        _ADAM_W,
        ADD_THEN_RMS_NORM,
        ADD_THEN_LAYER_NORM,
        *convolution.ENTRIES,
    )
    return decomposed, composed + _ONLY_ON_A_GPU if on_a_gpu else composed


def _with_backward(operator: ReadyMade, backward: Motif) -> Entries:
    return operator, replace(operator, motif=backward, needs=(floating("result"),))
