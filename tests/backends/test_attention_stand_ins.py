"""The attention stand-ins, against torch's scaled_dot_product_attention."""

import pytest

torch = pytest.importorskip("torch")
close = torch.testing.assert_close

SHAPES = (2, 4, 3, 16), (2, 2, 5, 16), (2, 2, 5, 16)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
# For three queries and five keys: the options, and what each query sees.
SPARSE = [
    ((2, 0, 0), ["x....", "xx...", "xxx.."]),
    ((3, 0, 0), ["xxx..", "xxxx.", "xxxxx"]),
    ((4, 1, 0), [".xx..", "..xx.", "...xx"]),
]


def plain(query, key, value, mask=None, scale=0.3):
    inputs = query.float(), key.float(), value.float()
    return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)


def with_sink(query, key, value, sink):
    """A sink is one more key, with a score of its own and a value of zero."""
    key, value = (torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))
    bias = torch.nn.functional.pad(sink.float()[:, None, None], (key.shape[-2] - 1, 0))
    return plain(query, key, value, bias)


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def seen(rows):
    return torch.tensor([[place == "x" for place in row] for row in rows])


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes or SHAPES]


def near(ours, expected):
    close(ours.float(), expected, atol=3e-3, rtol=0)


def by_sequence(attend, query, key, value):
    """Two sequences in layout TND: two queries on three keys, and three on four."""
    pieces = zip(query.split([2, 3]), key.split([3, 4]), value.split([3, 4]), strict=True)
    return torch.cat([attend(*(x.transpose(0, 1) for x in piece)).transpose(0, 1) for piece in pieces])


@pytest.fixture
def train(npu):
    def attend(query, key, value, layout="BNSD", **options):
        return npu.npu_fusion_attention(query, key, value, 4, layout, **{"scale": 0.3, **options})[0]

    return attend


@pytest.fixture
def infer(npu):
    def attend(*inputs, **options):
        usual = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.3, "input_layout": "BNSD"}
        return npu.npu_fused_infer_attention_score(*inputs, **usual | options)[0]

    return attend


@pytest.mark.parametrize("layout", FROM_BNSD)
def test_training_in_each_layout(train, same_in_training, layout):
    arrange, shown = FROM_BNSD[layout], seen(["x.x..", "xx..x", ".xxx."])
    same_in_training(
        lambda *inputs: train(*map(arrange, inputs), layout, atten_mask=~shown),
        lambda *inputs: arrange(plain(*inputs, shown)),
        *SHAPES[:2],
        (2, 2, 5, 8),
    )


def test_training_on_sequences_end_to_end(train, same_in_training):
    options = {"actual_seq_qlen": [2, 5, 0], "actual_seq_kvlen": [3, 7, 0], "sparse_mode": 3}
    same_in_training(
        lambda *inputs: train(*inputs, "TND", atten_mask=triangle(), **options),
        lambda *inputs: by_sequence(
            lambda q, k, v: plain(q, k, v, torch.ones(q.shape[1], k.shape[1]).tril(1).bool()), *inputs
        ),
        *[(5, 4, 8), (7, 2, 8), (7, 2, 8)],
    )


def test_the_scale_is_1_by_default_and_a_mode_needs_its_mask(npu):
    inputs = list(map(torch.randn, SHAPES))
    close(npu.npu_fusion_attention(*inputs, 4, "BNSD", sparse_mode=2)[0], plain(*inputs, scale=1.0))


@pytest.mark.parametrize(("options", "rows"), SPARSE)
def test_sparse_modes(train, infer, options, rows):
    inputs, (mode, before, after) = halves(), options
    expected, shared = plain(*inputs, seen(rows)), {"atten_mask": triangle(), "sparse_mode": mode}
    near(train(*inputs, pre_tockens=before, next_tockens=after, **shared), expected)
    near(infer(*inputs, pre_tokens=before, next_tokens=after, **shared), expected)


def test_training_adds_its_bias_before_the_scale_and_inference_after(train, infer):
    *inputs, bias = halves(*SHAPES, (1, 4, 3, 5))
    near(train(*inputs, pse=bias), plain(*inputs, bias.float() * 0.3))
    near(infer(*inputs, pse_shift=bias), plain(*inputs, bias.float()))


def test_a_bias_cannot_be_trained(train):
    output = train(*map(torch.randn, SHAPES), pse=torch.randn(1, 4, 3, 5, requires_grad=True))
    with pytest.raises(RuntimeError, match="npu_fusion_attention: pse needs a gradient"):
        output.sum().backward()


def test_a_hidden_row_is_zero_only_on_request(train, infer):
    inputs, shown = halves(), seen(["xx...", ".....", "xxxxx"])
    for attend in (train, infer):
        near(attend(*inputs, atten_mask=~shown, inner_precise=2), plain(*inputs, shown))
        mean = inputs[2].float().mean(2).repeat_interleave(2, 1)
        near(attend(*inputs, atten_mask=~shown)[:, :, 1], mean)


def test_sinks_in_training(train, same_in_training):
    same_in_training(lambda q, k, v, sink: train(q, k, v, sink=sink), with_sink, *SHAPES, (4,))


def test_sinks_in_inference(npu):
    inputs, sink = halves((5, 4, 64), (7, 2, 64), (7, 2, 64)), torch.randn(4).bfloat16()
    options = {"num_query_heads": 4, "num_key_value_heads": 2, "softmax_scale": 0.3, "learnable_sink": sink}
    lengths = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 7]}
    output, _ = npu.npu_fused_infer_attention_score_v2(*inputs, input_layout="TND", **lengths, **options)
    near(output, by_sequence(lambda *piece: with_sink(*piece, sink), *inputs))
    with pytest.raises(RuntimeError, match="learnable_sink needs layout TND"):
        npu.npu_fused_infer_attention_score_v2(*halves(), input_layout="BNSD", **options)


def test_the_backward_pass_drops_what_the_forward_pass_dropped(train):
    query, key = torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 8, 8)
    value = torch.eye(8).repeat(1, 4, 1, 1).requires_grad_()  # so the output is the probabilities
    output = train(query, key, value, keep_prob=0.5)
    assert set(output.flatten().tolist()) == {0, 2 / 8}
    output.sum().backward()
    close(value.grad[..., 0], output.sum(2))
    assert not torch.equal(output, train(query, key, value, keep_prob=0.5))
    close(*(train(query, key, value, keep_prob=0.5, seed=7) for _ in range(2)))


def test_the_statistics_give_the_log_of_the_sum_of_exponentials(npu):
    query, key = halves((2, 1, 3, 16), (2, 1, 5, 16))
    expected = (query.float() @ key.float().mT).logsumexp(-1, keepdim=True)
    _, largest, total, *_ = npu.npu_fusion_attention(query, key, key, 1, "BNSD")
    close(largest + total.log(), expected.expand(2, 1, 3, 8))
    _, lse = npu.npu_fused_infer_attention_score(query, key, key, input_layout="BNSD", softmax_lse_flag=True)
    close(lse, expected)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "BNSD_BSND"])
def test_inference_in_each_layout(infer, layout):
    inputs, names = halves(), layout.split("_")
    near(infer(*map(FROM_BNSD[names[0]], inputs), input_layout=layout), FROM_BNSD[names[-1]](plain(*inputs)))


def test_one_query_ignores_the_mode_and_reads_a_matrix_as_one_row_for_each_sequence(infer):
    inputs, shown = halves((2, 4, 1, 16), *SHAPES[1:]), seen(["xxx..", "xxxxx"])
    expected = plain(*inputs, shown[:, None, None])
    near(infer(*inputs, atten_mask=~shown, sparse_mode=2), expected)
    near(infer(*inputs, actual_seq_lengths_kv=[3, 5]), expected)


def test_a_paged_cache(infer):
    query, keys, values = halves((1, 4, 1, 16), (3, 2, 16, 16), (3, 2, 16, 16))
    table = torch.tensor([[2, 0, -1]], dtype=torch.int32)
    output = infer(query, keys, values, block_table=table, block_size=16, actual_seq_lengths_kv=[20])
    near(output, plain(query, *(torch.cat([cache[2], cache[0, :, :4]], 1)[None] for cache in (keys, values))))


def test_latent_attention_adds_the_scores_of_the_rotated_parts(infer):
    query, key, value = halves((1, 4, 3, 192), (1, 2, 5, 192), (1, 2, 5, 128))
    ropes = {"query_rope": query[..., 128:], "key_rope": key[..., 128:]}
    near(infer(query[..., :128], key[..., :128], value, **ropes), plain(query, key, value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atten_mask": torch.zeros(3, 5)}, "atten_mask must be bool or uint8"),
        ({"atten_mask": torch.zeros(2, 1, 1, 5).bool()}, "atten_mask must be one of"),
        ({"atten_mask": torch.zeros(3, 5).bool(), "sparse_mode": 2}, "needs the mask"),
        ({"atten_mask": torch.zeros(3, 5).bool(), "next_tockens": 0}, "must hide all beyond"),
        ({"pse": torch.zeros(2, 1, 3, 5).half()}, "pse must be one of"),
        ({"pse": torch.zeros(2, 4, 3, 5)}, "pse must be float16"),
        ({"sink": torch.zeros(4).half()}, "sink must be float32"),
        ({"keep_prob": 0.0}, "keep_prob must be above 0"),
        ({"layout": "BSND"}, "query has 3 heads"),
    ],
)
def test_what_training_attention_refuses(train, options, message):
    with pytest.raises(RuntimeError, match=f"npu_fusion_attention: .*{message}"):
        train(*halves(), **options)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (list(map(torch.zeros, SHAPES)), {}, "query must be float16 or bfloat16"),
        (halves(*SHAPES[:2], (2, 2, 5, 8)), {}, "key and value must have one shape"),
        (halves((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)), {}, "a multiple of 16"),
        (halves(), {"num_key_value_heads": 0}, "key has 2 heads"),
        (halves(), {"atten_mask": torch.zeros(2, 4, 3, 5).bool()}, "atten_mask must be"),
        (halves(), {"atten_mask": torch.zeros(2, 1, 1, 5).bool()}, "atten_mask must be"),
        (halves(), {"sparse_mode": 3}, "needs atten_mask"),
        (halves((2, 4, 1, 16), *SHAPES[1:]), {"inner_precise": 2}, "inner_precise must be 0 or 1"),
    ],
)
def test_what_inference_attention_refuses(infer, inputs, options, message):
    with pytest.raises(RuntimeError, match=f"npu_fused_infer_attention_score: .*{message}"):
        infer(*inputs, **options)


def test_a_mode_that_is_not_imitated_says_so(train, infer):
    with pytest.raises(NotImplementedError, match="sparse_mode 5 to 8"):
        train(*halves(), sparse_mode=5)
    with pytest.raises(NotImplementedError, match="quant_scale2"):
        infer(*halves(), quant_scale2=torch.ones(1))
