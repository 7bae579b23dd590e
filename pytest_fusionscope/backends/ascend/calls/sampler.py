"""Top-k and top-p sampling: the filter alone, or with the draw of the next token."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.sampler_limits import check_the_filter, top_k, top_p
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import HALVES, Need, Operands, caveat, floating, over_last_axis
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called, converted
from pytest_fusionscope.catalogue.structure import ANY, Expr, Value, among, div, either, op

_X = Value("x")
_SORTED = op("sort", _X).named("sort")
_BELOW_K = among("compare", _SORTED, op("@gather", _SORTED).named("kth")).named("below_k")
_TOP_K = among("select", _SORTED, _BELOW_K).named("top_k")


def _below_p(logits: Expr) -> Expr:
    sums = op("cumsum", op("softmax", logits).named("softmax")).named("cumsum")
    # The complement is 1 - p.
    tests = among("compare", sums, op("complement", ANY)), among("compare", sums)
    below = either(*(test.named("below_p") for test in tests))
    # The ViewCopy keeps the likeliest token, as mask[:, -1] = False does.
    return either(among("viewcopy", below), below)


def _top_p(logits: Expr) -> Expr:
    return among("select", logits, _below_p(logits)).named("top_p")


def _put_back(values: Expr) -> Expr:
    return among("@scatter", values, _SORTED).named("scatter")


# The larger first, each as a form of its own, or a reading that skips top-k could win.
_FILTERS = (
    # As in vLLM, which puts the sorted logits back.
    *map(_put_back, (_top_p(_TOP_K), _top_p(_SORTED), _TOP_K)),
    # As in transformers, which puts the mask back.
    among("select", _X, _put_back(_below_p(_SORTED))).named("unsorted"),
)


def _draws() -> Iterator[Expr]:
    for filtered in _FILTERS:
        probabilities = op("softmax", filtered).named("probabilities")
        yield op("argmax", div(probabilities, Value("noise")).named("divide"))
        yield op("multinomial multinomialwithreplacement", probabilities)


def _filter(m: Operands, s: Draft) -> str:
    check_the_filter(m, s)
    s.take("logits", m["x"])
    s.give("logits", m["result"], m["x"].dtype)
    p = top_p(m, s) if m.has("below_p") else None
    k = top_k(m, s) if m.has("top_k") else None
    if not (p and k):
        s.needs_release(release("7.2.0"))
    lines = ["# logits is [batch, vocabulary].", *filter(None, (p, k))]
    call = called("torch_npu.npu_top_k_top_p", "logits", "top_p" if p else "None", "top_k" if k else "None")
    return "\n".join((*lines, f"logits = {call}"))


def _is_a_draw(m: Operands) -> bool:
    """An argmax of probabilities over noise is one if the noise is exponential. That takes a recording."""
    if m.has("noise") and not call_of(m["divide"]):
        return False
    return m.size("result") * m.width("x") == m.size("x")


def _check_the_noise(m: Operands, s: Draft) -> None:
    noise, choice = m["divide"].operand("other"), m.recorded("result")
    writers = noise.before_copies().view.writers if noise else ()
    is_exponential = noise and {noise.operators[index].short_name for index, _ in writers} == {"exponential"}
    if not (noise and is_exponential and noise.view.distinct_elements == m.size("x")):
        s.refuse("the probabilities are not divided by exponential noise, drawn for each of them")
    if m["divide"].argument("rounding_mode") or (choice and not choice.is_over_last_axis):
        s.refuse("the argmax is not over each row's quotients")


def _sample(m: Operands, s: Draft) -> str:
    check_the_filter(m, s)
    s.take("logits", m["x"])
    s.give("tokens", m["result"])
    lines = [
        "# logits is [batch, vocabulary].",
        top_p(m, s),
        "no_top_k = torch.zeros_like(top_p, dtype=torch.int32)",
    ]
    noise = "noise"
    if m.has("noise"):
        _check_the_noise(m, s)
        noise = converted("noise", m["noise"].dtype, "FLOAT")
    else:
        lines.append("noise = torch.empty_like(logits, dtype=torch.float32).exponential_()")
    call = called("torch_npu.npu_top_k_top_p_sample", "logits", "no_top_k", "top_p", q=noise)
    lines += ["# Without q it would take the likeliest token.", f"tokens = {call}[0]"]
    if not m.has("noise") or m["result"].argument("keepdim"):
        lines.append("tokens = tokens[:, None]")
    return "\n".join(lines)


_NEEDS = (
    floating("x"),
    Need(lambda m: len(m.shape("x")) == 2, "the logits must be 2-D", "the logits are not 2-D"),
    caveat(
        "p is rounded to the logits' 16 bits, so a token at the edge may change sides",
        lambda m: m.has("below_p") and m["x"].dtype in HALVES,
    ),
)

ENTRIES = (
    ReadyMade(
        "TopKTopPSample",
        Motif("sampler and draw", tuple(_draws()), _is_a_draw, distinctive=True),
        (
            *_NEEDS,
            # Logits that were ever in 16 bits tie often, so this would change what is drawn.
            Need(
                lambda m: not m.has("top_k"),
                "",
                "it drops tokens that tie with the k-th, and the model keeps them",
            ),
            over_last_axis("probabilities", "the last softmax"),
            caveat(
                "it draws each token as often as the model does, but a seed gives other tokens than before"
            ),
            caveat("it does not run in graph mode"),
        ),
        "torch_npu.npu_top_k_top_p_sample",
        chips("950 A3 A2"),
        backward=False,
        write=_sample,
        follows_views=True,
        since=release("7.2.0"),
    ),
    ReadyMade(
        "ApplyTopKTopPWithSorted",
        Motif("sampler", _FILTERS, distinctive=True, still_runs=("sort",)),
        (*_NEEDS, caveat("its call still launches the Sort, so that time is not saved")),
        "torch_npu.npu_top_k_top_p",
        chips("950 A3 A2"),
        backward=None,
        write=_filter,
        follows_views=True,
        since=release("7.1.0"),
    ),
)
