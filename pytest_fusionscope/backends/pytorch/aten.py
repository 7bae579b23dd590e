"""ATen's names: which operators compute, and what the vocabulary calls each."""

from __future__ import annotations

import re
from importlib.resources import files

# The operators that torch runs as other operators, so that neither a recording nor a kernel is theirs.
COMPOSITES = frozenset((files("pytest_fusionscope.backends.pytorch") / "composites.txt").read_text().split())
# Views, allocations and questions about a tensor. Their time is the host's.
_NO_WORK = """alias as_strided as_strided_ detach detach_ diagonal expand lift_fresh permute select
    slice split split_with_sizes squeeze squeeze_ t t_ transpose transpose_ unbind unfold unsqueeze
    unsqueeze_ unsafe_split unsafe_split_with_sizes view view_as_complex view_as_real _conj _neg_view
    _reshape_alias _unsafe_view empty empty_like empty_permuted empty_strided new_empty
    new_empty_strided resize_ resize_as_ set_ scalar_tensor record_stream is_pinned is_same_size
    is_set_to _assert_async _assert_scalar _assert_tensor_metadata _fused_sdp_choice
    _has_same_storage_numel _local_scalar_dense"""
NO_WORK = frozenset(_NO_WORK.split())

# By an operator's `plain_name`, where the vocabulary's is more than that name in capitals.
_NAMES = {
    name: op
    for op, names in {
        "MatMul": "mm addmm addmm_activation scaled_mm int_mm",
        "BatchMatMul": "bmm",
        "Copy": "clone copy",
        "Cast": "to_copy",
        "Concat": "cat",
        "Pack": "stack",
        "Tile": "repeat",
        "Pad": "constant_pad_nd",
        "Reverse": "flip",
        "Range": "arange",
        "Fill": "fill full full_like new_full",
        "ZerosLike": "zero zeros zeros_like new_zeros",
        "OnesLike": "ones ones_like new_ones",
        "ReduceMean": "mean",
        "ReduceSum": "sum",
        "ReduceMax": "amax max",
        "ReduceMin": "amin min",
        "ReduceVar": "var var_mean",
        "ReduceStd": "std",
        "ReduceAny": "any",
        "ReduceAll": "all",
        "LpNorm": "norm linalg_vector_norm",
        "Equal": "eq",
        "NotEqual": "ne",
        "Less": "lt",
        "LessEqual": "le",
        "Greater": "gt",
        "GreaterEqual": "ge",
        "Softmax": "safe_softmax",
        "SoftmaxGrad": "softmax_backward_data",
        "LogSoftmaxGrad": "log_softmax_backward_data",
        "ReluGrad": "threshold_backward",
        "RmsNorm": "fused_rms_norm",
        "RmsNormGrad": "fused_rms_norm_backward",
        "BatchNorm": "batch_norm_legit batch_norm_legit_no_training",
        "NLLLoss": "nll_loss_forward",
        "NLLLossGrad": "nll_loss_backward",
        "IndexPut": "index_put_impl",
        "TopK": "topk",
    }.items()
    for name in names.split()
}
_ATTENTION = re.compile(r"scaled_dot_product|(flash|efficient)_attention")
# Their kernel type says so where they work in place, since a call that replaces them returns a new tensor.
_IN_PLACE = re.compile(
    r"(add|sub|mul|div|pow|neg|exp|sqrt|rsqrt|tanh|sigmoid|relu|silu|gelu|masked_fill|clamp\w*)_"
)


def plain_name(name: str) -> str:
    """`aten::_native_batch_norm_legit` gives `batch_norm_legit`, and `aten::add_` gives `add`."""
    return re.sub(r"^(native|cudnn|miopen|mkldnn)_", "", name.removeprefix("aten::").strip("_"))


def operator_of(name: str) -> str:
    """`aten::mean` gives `ReduceMean`, and `aten::tanh_backward` gives `TanhGrad`."""
    plain = plain_name(name)
    if _ATTENTION.search(plain):
        return "ScaledDotProductAttentionGrad" if "backward" in plain else "ScaledDotProductAttention"
    op = _NAMES.get(plain) or "".join(
        word.capitalize() for word in plain.replace("backward", "grad").split("_")
    )
    return f"Inplace{op}" if _IN_PLACE.fullmatch(name.removeprefix("aten::")) else op
