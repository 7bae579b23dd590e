"""RoPE with what surrounds it when a model is served: the tables, the norms and the KV cache."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_fusionscope.catalogue.operands import (
    INFERENCE_ONLY,
    Need,
    Operands,
    caveat,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Op,
    Value,
    among,
    maybe,
    op,
    part_of,
)

_ROTARY = "rotarymul rotarypositionembedding"
_PACKED, _COS, _SIN = Value("packed"), Value("cos"), Value("sin")
_operator = partial(ReadyMade, backward=False)


def _normed_part() -> Op:
    return op("rmsnorm", part_of(_PACKED))


def _is_kernel(m: Operands, name: str) -> bool:
    """A decomposed RoPE is offered as RotaryPositionEmbedding first."""
    return not m.has(name, "rejoined")


_TABLE_ROWS = op("@gather", Value("table")).named("rows")
_GATHERED = (maybe(part_of, _TABLE_ROWS),) * 2
_KV_BRANCHES = (among("@scatter", _normed_part()), among("@scatter", op("@rope", part_of(_PACKED))))
_LATENT_QUERY = op("@matmul", op("rmsnorm", maybe(part_of, op("@matmul"))))
_ROTATED_Q_AND_K = among("@rope", _normed_part(), _normed_part())
_ROTATED_ALONE = op("@rope", _normed_part())
# Each of these replaces smaller operators that are easier to adopt, so it is offered beside them.
_around = partial(Motif, through=LAYOUTS, distinctive=True, is_alternative=True)
_QKV = _operator(
    "QkvRmsNormRopeCache",
    _around("norms+RoPE+cache", (among("@scatter", _ROTATED_Q_AND_K),)),
    (INFERENCE_ONLY, caveat("check that it has your cache layout")),
    "torch_npu.npu_qkv_rms_norm_rope_cache",
    None,
    snippet="# One call splits qkv, norms and rotates q and k, and writes the cache.\n"
    "torch_npu.npu_qkv_rms_norm_rope_cache(qkv, q_weight, k_weight, cos, sin, slots, ...)",
)

ENTRIES = (
    _operator(
        "MlaPrologV3",
        _around("MLA prologue", (op("@rope", part_of(_LATENT_QUERY)),), beside=_KV_BRANCHES),
        (INFERENCE_ONLY, caveat("it takes fixed head and latent sizes, and NZ weights: check them")),
        "torch_npu.npu_mla_prolog_v3",
        chips("950 A3 A2"),
        snippet="q_nope, q_rope, *_ = torch_npu.npu_mla_prolog_v3(\n"
        "    x, w_dq, w_uq_qr, w_uk, w_dkv_kr, q_gamma, kv_gamma, sin, cos, kv_cache, kr_cache\n)",
    ),
    _operator(
        "KvRmsNormRopeCache",
        _around("norm+RoPE+cache", _KV_BRANCHES[:1], beside=_KV_BRANCHES[1:]),
        (INFERENCE_ONLY, caveat("check that it has your cache layout, and that your RoPE is interleaved")),
        "torch_npu.npu_kv_rmsnorm_rope_cache",
        chips("A3 A2"),
        snippet="torch_npu.npu_kv_rmsnorm_rope_cache(kv, weight, cos, sin, slots, k_cache, kv_cache)",
    ),
    _QKV,
    replace(
        _QKV, motif=_around(_QKV.motif.name, (among("@scatter", _ROTATED_ALONE),), beside=(_ROTATED_ALONE,))
    ),
    _operator(
        "RopeWithSinCosCache",
        _around(
            "table+RoPE of q and k",
            (op(_ROTARY, Value("k"), *_GATHERED),),
            beside=(op(_ROTARY, Value("q"), *_GATHERED),),
        ),
        (INFERENCE_ONLY, caveat("keep cos and sin side by side in one table")),
        "torch_npu.npu_mrope",
        chips("A3 A2"),
        snippet='q, k = torch_npu.npu_mrope(positions, q, k, cos_sin_cache, head_size, rotary_mode="half")',
    ),
    _operator(
        "InterleaveRope",
        _around(
            "de-interleave+RoPE",
            (op(_ROTARY, op("transpose", Value("x")).named("swap")),),
            lambda m: m.width("x") == 2 == m.shape("swap")[-2:][0] and m.width("result") > 2,
        ),
        (Need(lambda m: m.width("result") == 64, "check that it takes this head size"),),
        "torch_npu.npu_interleave_rope",
        chips("A3 A2"),
        snippet="y = torch_npu.npu_interleave_rope(x, cos, sin)",
    ),
    _operator(
        "ApplyRotaryPosEmb",
        _around(
            "RoPE of q and k",
            (op(_ROTARY, Value("k"), _COS, _SIN).named("second"),),
            lambda m: _is_kernel(m, "first") and _is_kernel(m, "second") and m.width("q") == m.width("k"),
            beside=(op(_ROTARY, Value("q"), _COS, _SIN).named("first"),),
            distinctive=False,
        ),
        (INFERENCE_ONLY, caveat("it overwrites q and k; check that it takes your layout and head size")),
        "torch_npu.npu_apply_rotary_pos_emb",
        chips("A3 A2"),
        snippet='q, k = torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin, layout="BSND")',
    ),
)
