"""All that precedes latent attention in one call: the projections, the norms, both RoPEs and the caches."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.cache_writes import STRIP, require_whole_strips, slots_of
from pytest_fusionscope.backends.ascend.calls.latent_attention import (
    CACHES,
    KV,
    LATENT,
    ROTATED,
    WIDTHS,
    Latents,
    branches,
    evens_first,
    latents_of,
    rope_of,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rope_fusions import around, serving
from pytest_fusionscope.backends.ascend.calls.rotations import Rotation, token_tables
from pytest_fusionscope.catalogue.motifs.linear import Projection, projection_of
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, norm_weight, require_one_axis
from pytest_fusionscope.catalogue.motifs.tracing import (
    call_of,
    column,
    holds,
    input_of,
    is_equal,
    require_nothing_lost,
)
from pytest_fusionscope.catalogue.operands import INFERENCE_ONLY, Bound, Need, Operands, dtype_in
from pytest_fusionscope.catalogue.ready_made import chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Value, either, maybe, op, part_of

_HIDDEN_WIDTHS = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_LARGEST_BLOCK = 1024
_Q_DOWN, _KV_DOWN = (op("plain_matmul", Value("x")).named(name) for name in ("q_down", "kv_down"))
_Q_UP = op("plain_matmul", op("rmsnorm", maybe(part_of, _Q_DOWN)).named("q_norm")).named("q_up")
# Each head's query is multiplied into the latent space, in place of every key out of it.
_ABSORBED = op("batch_matmul", part_of(_Q_UP)).named("absorbed")


def _projection(matmul: Bound, s: Draft) -> Projection:
    found = projection_of(matmul.recorded)
    if not found or found.bias:
        s.refuse("a projection has a bias or a scale")
    if found.weight.view.writers:
        s.refuse("a weight is computed in the step, so it cannot be converted beforehand")
    return found


def _columns_of(matmul: Bound, part: RecordedTensor, width: int, s: Draft) -> RecordedTensor:
    """The rows of the [out, in] weight that give this part of a projection, which may be packed."""
    weight, result = _projection(matmul, s).weight.swapped(), matmul.output(0)
    start = part.before_copies().view.offset
    if not (result and holds(part, result, column(start, width, weight.shape[0]))):
        s.refuse("a norm does not read columns of its projection")
    view = weight.view
    return weight.viewed((width, weight.shape[1]), view.strides, view.offset + start * view.strides[0])


def _bind(m: Operands, s: Draft, latents: Latents, q: Rotation) -> bool:
    """Checks with the recording that each tensor is the one before it. False if there is no recording."""
    kv_down = m["kv_down"] if m.has("kv_down") else m["q_down"]
    absorbing, compressed, normed = call_of(m["absorbed"]), input_of(m["q_norm"]), m["q_norm"].seen
    are_recorded = all(call_of(each) for each in (m["q_down"], kv_down, m["q_up"]))
    if not (are_recorded and absorbing and compressed and normed and latents.kv and q.recorded):
        return False
    x, up = _projection(m["q_down"], s).x, _projection(m["q_up"], s)
    if not (is_equal(x, _projection(kv_down, s).x) and is_equal(up.x, normed)):
        s.refuse("the projections do not read the same tokens in one order")
    unturned, w_uk = absorbing.tensor("self"), absorbing.tensor("mat2", "other")
    heads, absorbed = m["q_up"].output(0), absorbing.result()
    if not (unturned and w_uk and heads and absorbed) or {len(unturned.shape), len(w_uk.shape)} != {3}:
        s.refuse("the BatchMatMul is not of each head's query with a weight")
    size, tokens = w_uk.shape[1], latents.kv.shape[0]
    is_cut_so = holds(unturned.swapped(0, 1), heads, column(0, size, size + ROTATED))
    if not (is_cut_so and holds(q.recorded.x, heads, column(size, ROTATED, size + ROTATED))):
        s.refuse("the columns that turn are not the last of each head of the query, token by token")
    if not all(map(is_equal, token_tables(q, tokens, s), latents.tables)):
        s.refuse("q and k are rotated by different tables")
    require_nothing_lost(m, s, absorbed, q.recorded.y, *latents.results)
    s.take("x", x.reshaped(tokens, -1))
    s.take("q_down_weight", _columns_of(m["q_down"], compressed, up.weight.shape[0], s))
    s.take("kv_down_weight", _columns_of(kv_down, latents.kv, KV, s))
    s.take("q_up_weight", up.weight.swapped())
    s.take("w_uk", w_uk)
    s.give("q_latent", absorbed.swapped(0, 1))
    s.give("q_rope", q.recorded.y)
    return True


def _prologue(m: Operands, s: Draft) -> str:
    latents, q = latents_of(m, s, STRIP), evens_first(m, s, "q_rope")
    require_whole_strips(latents.writes, s, _LARGEST_BLOCK)
    require_one_axis(m["q_norm"], s)
    if not _bind(m, s, latents, q):
        s.condition(
            f"the last {ROTATED} columns of each head of the query must turn, by the same angles as k"
        )
        s.condition("it returns neither the normed query nor the new latents, so nothing else may read them")
    s.condition("set torch.npu.config.allow_internal_format = True, or the weights are not converted to NZ")
    s.once(
        "# Each weight is [out, in], as in nn.Linear. The call takes [in, out], in the NZ format (29).\n"
        "weights = (q_down_weight, q_up_weight, kv_down_weight)\n"
        "w_dq, w_uq_qr, w_dkv_kr = (torch_npu.npu_format_cast(w.t().contiguous(), 29) for w in weights)\n"
        f"w_uk = w_uk.contiguous()  # [heads, head size, {LATENT}]"
    )
    lines, slots = slots_of(latents.writes, s)
    table = latents.rotation.table("each", "BF16")
    call = called(
        "torch_npu.npu_mla_prolog_v3",
        "x.contiguous(), w_dq, w_uq_qr, w_uk, w_dkv_kr",
        norm_weight(m["q_norm"], s, "BF16", "w_dq", name="q_norm_weight"),
        norm_weight(m["norm"], s, "BF16", "latent_cache", name="kv_norm_weight"),
        "*tables, latent_cache, rope_cache",
        cache_index=slots,
        rmsnorm_epsilon_cq=epsilon(m["q_norm"], s, "q_norm_eps"),
        rmsnorm_epsilon_ckv=epsilon(m["norm"], s, "kv_norm_eps"),
        cache_mode='"PA_BSND"',
    )
    return (
        f"# x is [tokens, hidden], and {latents.tables_comment}. The results are [tokens, heads, width].\n"
        f"{CACHES}{lines}"
        f"tables = [{table}.contiguous() for each in (sin, cos)]  # sin first\n"
        f"q_latent, q_rope, *_ = {call}"
    )


def _has_its_sizes(m: Operands) -> bool:
    heads = m.shape("absorbed")[0] if len(m.shape("absorbed")) == 3 else 0
    return (
        m.width("x") in _HIDDEN_WIDTHS
        and m.width("q_norm") in (1536, 2048)
        and heads in _HEADS
        and m.width("q_up") in (heads * (128 + ROTATED), heads * (192 + ROTATED))
        and (m.width("absorbed"), m.width("q_rope")) == (LATENT, ROTATED)
    )


_SIZES = (
    f"the hidden size must be one of {', '.join(map(str, _HIDDEN_WIDTHS))}, the query's rank 1536 or 2048, "
    "and the heads a power of two up to 128, each 128 + 64 or 192 + 64 wide"
)
MLA_PROLOGUE = serving(
    "MlaPrologV3",
    around(
        "MLA prologue",
        (rope_of(_Q_UP, "q_rope"),),
        # One packed projection may give both the query and the latent.
        beside=(_ABSORBED, *branches(either(_Q_DOWN, _KV_DOWN))),
    ),
    (
        INFERENCE_ONLY,
        WIDTHS,
        Need(_has_its_sizes, _SIZES, _SIZES),
        dtype_in("q_up", frozenset({"BF16"}), "bf16"),
        Need(
            lambda m: all(
                len(m.inputs(name)) == 2 for name in ("q_down", "kv_down", "q_up", "absorbed") if m.has(name)
            ),
            "the projections must have no bias",
            "a projection has a bias",
        ),
    ),
    "torch_npu.npu_mla_prolog_v3",
    chips("950 A3 A2"),
    write=_prologue,
    since=release("7.3.0"),
)
