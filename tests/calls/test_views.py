"""Code that differs from a known operator by a view or an order. What is offered must give its values."""

import math

import pytest

from calling import Case, step_of, tensor, torch, weight  # isort: skip

from pytest_fusionscope.backends.pytorch.backend import PyTorch

from observing import observe
from pasting import faults

ROWS, GROUPS = (2, 64, 64), (2, 64, 4, 16)


def over_root(numerator, x):
    return numerator * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def layer_norm(numerator, x):
    mean = x.mean(-1, keepdim=True)
    return (numerator - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)


# Each takes x twice, and is the named operator only if both are one tensor.
OF_TWO_READS = {
    "SwiGLU": lambda a, b, w: a * torch.sigmoid(b) * torch.ones_like(a).cumsum(0),
    "GELU": lambda a, b, w: 0.5 * a * (1 + torch.erf(b / math.sqrt(2))),
    "RMSNorm": lambda a, b, w: over_root(a, b) * w,
    "LayerNorm": lambda a, b, w: layer_norm(a, b) * w + w.flip(0),
}
READS = {
    "the same": lambda h: (h, h),
    "halves": lambda h: torch.cat([h, h.cos()], -1).chunk(2, -1),
    "shifted": lambda h: (h[:, 1:], h[:, :-1]),
    "transposed": lambda h: (h.mT, h),
}


def offered(run, folder, *, traced):
    """The patterns that get a call, once each call has been compared with the code."""
    step = step_of(Case(lambda: run, ""))
    step()
    observed = observe(step, folder, traced=traced)
    analysis = observed.analysis(backend=PyTorch("cuda")) if traced else observed.analysis(chip="A2")
    assert analysis.aligned_pct > 50
    fitting = [found for block in analysis.blocks for found in block.operators if found.fits]
    with torch.compiler.set_stance("force_eager"):
        for site in (site for found in fitting for site in found.site_snippets):
            assert faults(site.snippet, observed) == [], site.snippet.text
    return {found.pattern for found in fitting}


on_both = pytest.mark.parametrize("traced", [True, False], ids=["trace", "ascend"])


@on_both
@pytest.mark.parametrize("reads", READS)
@pytest.mark.parametrize("pattern", OF_TWO_READS)
def test_two_views_of_a_tensor_are_two_tensors(tmp_path, pattern, reads, traced):
    x, w = tensor(*ROWS).detach(), weight(64)
    found = offered(lambda: OF_TWO_READS[pattern](*READS[reads](x.sin()), w), tmp_path, traced=traced)
    assert (pattern in found) == (reads == "the same")


@on_both
@pytest.mark.parametrize(("pattern", "norm"), [("RMSNorm", over_root), ("LayerNorm", layer_norm)])
def test_a_grouped_norm_gets_a_call_for_its_groups_and_keeps_its_weight(tmp_path, pattern, norm, traced):
    x, w = tensor(*ROWS).detach(), weight(64)

    def run():
        groups = x.sin().view(GROUPS)
        return norm(groups, groups).view(ROWS) * w

    assert pattern in offered(run, tmp_path, traced=traced)


@on_both
def test_a_statistic_of_other_rows_is_no_norm(tmp_path, traced):
    x = tensor(64, 64).detach()

    def run():
        h = x.sin()
        return over_root(h.view(2, 64, 32), h)

    assert offered(run, tmp_path, traced=traced) == set()


@on_both
@pytest.mark.parametrize(
    ("shape", "fits"),
    [((8, 32, 32), True), ((2, 4, 32, 2, 16), False), ((2, 4, 1024), False), ((2, 4, 16, 64), False)],
)
def test_attention_takes_its_softmax_over_whole_rows_of_scores(tmp_path, shape, fits, traced):
    q, k, v = (tensor(2, 4, 32, 16).detach() for _ in range(3))
    found = offered(
        lambda: (q @ k.mT * 0.3).view(shape).softmax(-1).view(2, 4, 32, 32) @ v, tmp_path, traced=traced
    )
    assert ("attention" in found) == fits


@pytest.mark.parametrize(
    ("queries", "keys"), [((2, 4), (2, 4)), ((1, 4), (2, 4)), ((2, 4), (1, 4)), ((2, 4), (2, 1))]
)
def test_attention_is_fused_on_a_cpu_though_an_operand_is_broadcast(tmp_path, queries, keys):
    q, k, v = (tensor(*leading, 32, 16).detach() for leading in (queries, keys, keys))
    step = step_of(Case(lambda: lambda: (q @ k.mT * 0.3).softmax(-1) @ v, ""))
    step()
    [item] = (each for each in observe(step, tmp_path, traced=True).analysis().plan if each.kind == "call")
    names = {"torch": torch, "q": q, "k": k, "v": v}
    with torch.profiler.profile() as profiler:
        exec(item.snippet, names)
    assert "aten::bmm" not in {event.name for event in profiler.events()}
    torch.testing.assert_close(names["y"], (q @ k.mT * 0.3).softmax(-1) @ v)
    assert ("expand" in item.snippet) == (queries != keys)


@on_both
@pytest.mark.parametrize(("factor", "fits"), [(0.25, True), (1e-4, False), (-0.25, False)])
def test_a_mask_must_still_hide_after_a_later_scale(tmp_path, factor, fits, traced):
    q, k, v = (tensor(2, 4, 32, 16).detach() for _ in range(3))
    hidden = torch.ones(32, 32).triu(1).bool()
    found = offered(
        lambda: ((q @ k.mT).masked_fill(hidden, -1e4) * factor).softmax(-1) @ v, tmp_path, traced=traced
    )
    assert ("attention" in found) == fits
