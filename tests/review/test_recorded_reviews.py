"""Small models that are collected on the CPU. Only what owes nothing to their times is asserted."""

import json
from functools import cache, partial

import pytest

torch = pytest.importorskip("torch")

from pytest_fusionscope.api import collect, load, review  # noqa: E402
from pytest_fusionscope.api.guards import Guard  # noqa: E402
from pytest_fusionscope.api.workspace import Workspace  # noqa: E402
from pytest_fusionscope.base.records import MalformedRecord  # noqa: E402

functional = torch.nn.functional
# The mask has as many elements as an activation, so that sizes alone cannot tell the two apart.
BATCH, LENGTH, WIDTH, HEADS = 2, 32, 16, 2


def step_of(options):
    def has(option):
        return option in options.split()

    batch = 1 if has("half-batch") else BATCH
    x = torch.randn(batch, LENGTH, WIDTH)
    padding = torch.ones(batch, LENGTH, dtype=torch.long)
    hidden, bias = torch.full((LENGTH, LENGTH), -1e9).triu(1), torch.randn(1, HEADS, LENGTH, LENGTH)
    is_hidden = hidden < 0
    norm, out = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH)
    packed = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=not has("no-bias"))
    apart = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)]

    def attend(q, k, v, mask):
        if has("sdpa"):
            v = k if has("keys-twice") else v
            return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=has("causal"))
        scores = q @ k.transpose(-1, -2) * 0.25
        if mask is not None:
            scores = scores.masked_fill(is_hidden, -1e9) if has("filled") else scores + mask
        return (scores + bias if has("alibi") else scores).softmax(-1) @ v

    def mask_of():
        if not (has("built") or has("padded")):
            return None if has("no-mask") or has("causal") else hidden
        seen = torch.arange(LENGTH)[None] <= torch.arange(LENGTH)[:, None]
        seen = seen & padding.bool()[:, None, None] if has("padded") else seen
        return torch.where(seen, 0.0, -1e9)

    def step():
        with torch.set_grad_enabled(has("training")):
            mask = mask_of()
            h = norm(x.cumsum(1))
            parts = packed(h).split(WIDTH, -1) if has("packed") else [each(h) for each in apart]
            q, k, v = (each.view(batch, LENGTH, HEADS, -1).transpose(1, 2) for each in parts)
            y = out(attend(q, k, v, mask).transpose(1, 2).reshape(x.shape))
            y = (y if has("no-residual") else h + y).cumsum(1).square().mean()
        if has("training"):
            layers = (norm, out, *([packed] if has("packed") else apart))
            torch.autograd.grad(y, [each for layer in layers for each in layer.parameters()])

    return step


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    @cache
    def folder_of(options):
        folder = tmp_path_factory.mktemp("run")
        collect(step_of(options), folder, steps=3)
        return folder

    return folder_of


def guard_of(folder):
    workspace = Workspace({})
    return Guard(workspace, *workspace.captures(folder))


def guarded(before, after, record):
    guard_of(before).write_record(record)
    return guard_of(after).regressions_since(record, time=False)


@pytest.mark.parametrize(
    ("before", "after", "harm"),
    [
        ("", "sdpa", None),
        ("", "sdpa causal", None),
        ("", "sdpa packed", None),
        ("built", "sdpa causal", None),
        ("training", "training sdpa causal packed", None),
        ("filled", "sdpa", None),
        ("", "sdpa keys-twice", "the input float x 1,024 has no match"),
        ("", "sdpa no-mask", "Add"),
        ("", "sdpa packed no-mask", "Add"),
        ("", "sdpa packed no-bias", "the input float x 16 has no match"),
        ("", "sdpa packed no-residual", "Add"),
        ("no-mask", "sdpa causal", "only one side's attention is causal"),
        ("alibi", "sdpa causal", "the input float x 2,048 has no match"),
        ("padded", "sdpa causal", "Cast"),
        ("sdpa", "sdpa no-mask", "the input float x 1,024 has no match"),
        ("sdpa", "sdpa packed half-batch", "the MACs differ"),
    ],
)
def test_a_review_and_a_guard_find_the_same_harm(collected, tmp_path, before, after, harm):
    arms = collected(before), collected(after)
    reviews = review(*arms).report.reviews
    by_the_review = [each.unfuses for each in reviews if each.unfuses]
    by_the_guard = guarded(*arms, tmp_path / "record.json")
    assert reviews
    if harm is None:
        assert (by_the_review, by_the_guard) == ([], "")
    else:
        assert (harm in " ".join(by_the_review), harm in by_the_guard) == (True, True)
        assert not review(*arms).holds


def test_attention_has_known_macs_whatever_its_length(collected):
    [change] = review(collected(""), collected("sdpa")).report.reviews
    # Two products of 2 x 2 x 32 x 32 x 8.
    assert (change.work, change.work_arithmetic.count("= 65,536")) == ("equal", 2)


def test_a_guard_lets_a_batch_of_one_do_without_its_copies(collected, tmp_path):
    assert guarded(collected(""), collected("half-batch"), tmp_path / "record.json") == ""


@pytest.mark.parametrize(("wires", "is_malformed"), [(None, False), ("f f", True), ("x", True)])
def test_a_record_opens_without_wires_but_not_with_damaged_ones(collected, tmp_path, wires, is_malformed):
    guard, path = guard_of(collected("")), tmp_path / "record.json"
    guard.write_record(path)
    record = json.loads(path.read_text())
    assert record["kinds_of_step"][0].pop("wires")
    if wires:
        record["kinds_of_step"][0]["wires"] = wires
    path.write_text(json.dumps(record))
    if is_malformed:
        with pytest.raises(MalformedRecord, match="wires"):
            guard.regressions_since(path, time=False)
    else:
        assert guard.regressions_since(path, time=False) == ""


@pytest.mark.parametrize(("kept", "is_right"), [("table", True), ("cosine", False)])
def test_one_of_two_tables_may_be_kept_but_not_half_of_one(tmp_path, kept, is_right):
    x, table = torch.randn(64, 64), torch.randn(64)

    def step(kept):
        positions = torch.arange(64)
        ramp = positions.float().sqrt()
        own = table if kept == "table" else positions.float() / 3
        return (x.cumsum(0) * ramp).cumprod(0) + (own if kept else own.cos())

    arms = [collect(lambda each=each: step(each), tmp_path / f"{each}-arm", steps=3) for each in ("", kept)]
    assert all(each.work != "unequal" for each in review(*arms).reviews) == is_right


def test_a_step_trains_though_no_kernel_is_named_for_a_gradient(tmp_path):
    first, second, x = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16), torch.randn(32, 16)

    def arm(name, gelu):
        def step():
            torch.autograd.grad(second(gelu(first(x))).square().mean(), first.weight)

        return collect(step, tmp_path / name, steps=3)

    arms = arm("before", lambda h: h * 0.5 * (1 + torch.erf(h / 2**0.5))), arm("after", functional.gelu)
    assert load(arms[0])[0].trains
    assert [each.unfuses for each in review(*arms).report.reviews] == [None, None]
    assert guarded(*arms, tmp_path / "record.json") == ""


@pytest.mark.parametrize("rewrite", ["packed", "sdpa"])
def test_a_projection_may_run_between_the_members_of_a_site(tmp_path, rewrite):
    x, packed = torch.randn(2, 2, 24, 16, requires_grad=True), torch.nn.Linear(16, 48)
    q, k, v = (torch.nn.Linear(16, 16) for _ in range(3))
    layers = {
        "packed": (
            lambda h: q(h) * k(h) + v(h),
            lambda h: (lambda a, b, c: a * b + c)(*packed(h).chunk(3, -1)),
        ),
        "sdpa": (
            lambda h: (q(h) @ k(h).mT / 4).softmax(-1) @ v(h),
            lambda h: functional.scaled_dot_product_attention(q(h), k(h), v(h)),
        ),
    }

    def step(layer):
        with torch.set_grad_enabled(rewrite == "sdpa"):
            y = layer(layer(x).cumsum(0))
        if y.requires_grad:
            torch.autograd.grad(y.sum(), x)

    arms = [
        collect(partial(step, each), tmp_path / f"arm{at}", steps=3)
        for at, each in enumerate(layers[rewrite])
    ]
    assert guarded(*arms, tmp_path / "record.json") == ""
