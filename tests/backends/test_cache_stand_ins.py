"""What the cache operators write, and where."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("pytest_fusionscope.backends.ascend.stand_ins")

from samples_serving import BF16, FP32, int32, int64, kv_cache, mla_prolog, qkv_cache, real  # noqa: E402

F = torch.nn.functional
npu = torch.ops.npu
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rms_norm(x, gamma, epsilon):
    return x.float() / (x.float().pow(2).mean(-1, keepdim=True) + epsilon).sqrt() * gamma.float()


def turn(first, second, cos, sin):
    """RoPE as a product of complex numbers."""
    turned = torch.complex(first.float(), second.float()) * torch.complex(cos.float(), sin.float())
    return turned.real, turned.imag


def doubled(*tables):
    """Make each table repeat its first half, as a model's do. Returns those halves."""
    halves = [table.chunk(2, -1) for table in tables]
    return [second.copy_(first) for first, second in halves]


def slots_of_strips(cache):
    return cache.transpose(1, 2).flatten(0, 1).flatten(1)


def test_scatter_nd_update_writes_in_place():
    target = torch.zeros(2, 2, 1)
    assert npu.npu_scatter_nd_update_(target, int32([1, 0], [0, 1]), torch.tensor([[5.0], [7.0]])) is target
    assert target.flatten().tolist() == [0, 7, 5, 0]


@pytest.mark.parametrize(("mode", "shape"), [("Norm", (3, 4, 2, 16)), ("PA_NZ", (3, 2, 4, 16))])
def test_scatter_pa_kv_cache_skips_padding(mode, shape):
    key, value, caches = real(3, 2, 16), real(3, 2, 16), torch.zeros(2, *shape, dtype=BF16)
    npu.npu_scatter_pa_kv_cache(key, value, *caches, int32(6, -1, 0), cache_mode=mode)
    for cache, rows in zip(caches, (key, value), strict=True):
        expected = torch.zeros(12, 32, dtype=BF16)
        expected[[6, 0]] = rows[[0, 2]].flatten(1)
        assert_close(cache.reshape(12, 32) if mode == "Norm" else slots_of_strips(cache), expected)


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ"])
def test_kv_rmsnorm_rope_cache_writes_though_its_schema_does_not_say_so(mode):
    slots = int64(0, 1, 7, 6)
    args, _ = kv_cache(int64([0, 1], [3, 2]), 2, 1, 4) if mode == "Norm" else kv_cache(slots, 2, 4, 1)
    kv, gamma, cos, sin, _, k_cache, ckv_cache = args
    rotated = torch.cat(turn(kv[..., 512::2], kv[..., 513::2], *doubled(cos, sin)), -1)
    *_, k_rope, _ = npu.npu_kv_rmsnorm_rope_cache(*args, epsilon=0.5, cache_mode=mode, is_output_kv=True)
    for cache, expected in ((k_cache, rotated), (ckv_cache, rms_norm(kv[..., :512], gamma, 0.5))):
        rows = slots_of_strips(cache.view(2, -1, 4, 16)) if mode == "PA_NZ" else cache.view(8, -1)
        assert_close(rows[slots], expected.flatten(0, 2).to(BF16))
    assert k_rope.isnan().all() == (mode == "Norm")


def test_qkv_rms_norm_rope_cache():
    args, _ = qkv_cache()
    qkv, q_gamma, k_gamma, cos, sin, _, q_out, k_cache, v_cache, *_ = args
    tables, heads = [table[:, None] for table in doubled(cos, sin)], qkv.view(3, 4, 128)
    assert npu.npu_qkv_rms_norm_rope_cache(*args, epsilon=0.5) == (None, None, None)
    q = torch.cat(turn(*rms_norm(heads[:, :2], q_gamma, 0.5).chunk(2, -1), *tables), -1)
    k = torch.cat(turn(*rms_norm(heads[:, 2:3], k_gamma, 0.5).chunk(2, -1), *tables), -1)
    assert_close(q_out, q.flatten(1).to(BF16))
    assert_close(slots_of_strips(k_cache)[[17, 2]], k[[0, 2], 0].to(BF16))
    assert_close(slots_of_strips(v_cache)[[17, 2]], heads[[0, 2], 3])


def test_mla_prolog():
    args, options = mla_prolog(
        3, rmsnorm_epsilon_cq=0.5, rmsnorm_epsilon_ckv=0.25, qc_qr_scale=2.0, kc_scale=3.0
    )
    sin, cos = doubled(*args[7:9])
    x, dq, uq_qr, uk, dkv_kr, gamma_cq, gamma_ckv = (tensor.float() for tensor in args[:7])
    query, query_rope, *_ = npu.npu_mla_prolog_v3(*args, **options)
    q, kv = (2 * rms_norm(x @ dq, gamma_cq, 0.5) @ uq_qr).view(3, 2, 192), x @ dkv_kr
    expected = [
        torch.bmm(q[..., :128].transpose(0, 1), uk).transpose(0, 1),
        torch.cat(turn(q[..., 128::2], q[..., 129::2], cos[:, None], sin[:, None]), -1),
        3 * rms_norm(kv[:, :512], gamma_ckv, 0.25),
        torch.cat(turn(kv[:, 512::2], kv[:, 513::2], cos, sin), -1),
    ]
    found = [query, query_rope, *(cache.view(32, -1)[[0, 5, 10]] for cache in args[9:])]
    assert_close(found, [values.to(BF16) for values in expected], atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_mrope_turns_only_the_rotary_columns(mode):
    x, cache, positions = real(2, 32, dtype=FP32), real(4, 16, dtype=FP32), int64(3, 1)
    first, second = (slice(0, 8), slice(8, 16)) if mode == "half" else (slice(0, 16, 2), slice(1, 16, 2))
    expected = x.clone()
    expected[:, first], expected[:, second] = turn(x[:, first], x[:, second], *cache[positions].chunk(2, 1))
    assert_close(npu.npu_mrope(positions, x, -x, cache, 32, rotary_mode=mode), (expected, -expected))


@pytest.mark.parametrize(
    ("mode", "kinds"), [("default", [0] * 24 + [1] * 20 + [2] * 20), ("interleave", [0, 1, 2] * 20 + [0] * 4)]
)
def test_mrope_takes_each_pairs_angle_from_one_kind_of_position(mode, kinds):
    # Row p of the cache has cos = p and sin = 0, so ones come back as the positions that were used.
    cache = F.pad(torch.arange(3.0)[:, None].expand(3, 64), (0, 64))
    ones = torch.ones(1, 128)
    y, _ = npu.npu_mrope(
        int64([0], [1], [2]), ones, ones, cache, 128, mrope_section=[24, 20, 20], cache_mode=mode
    )
    assert y[0].tolist() == kinds * 2
