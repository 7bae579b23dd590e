"""Two projections and the activation between them, in one call."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.linear import projection_of
from pytest_fusionscope.catalogue.motifs.tracing import call_of, column, holds, is_equal
from pytest_fusionscope.catalogue.operands import Bound, Need, Operands, at_most_wide, caveat, half_precision
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called, literal
from pytest_fusionscope.catalogue.structure import Value, add, maybe, op

_GATED = ("swiglu", "geglu")
_UP = op("projection", Value("x")).named("up")
_BIASED = maybe(lambda inner: add(inner, Value("bias")).named("biased"), _UP)
_HIDDEN = op("gelu relu silu swiglu geglu", _BIASED).named("hidden")
_REORDERED = "a result is sliced or transposed on its way"


def _is_tanh_form(hidden: Bound) -> bool | None:
    """Of a GELU, alone or in a GeGLU."""
    if hidden.inner and "geglu" in hidden.words:
        return _is_tanh_form(next((step for step in hidden.inner.steps if "gelu" in step.words), Bound()))
    if hidden.inner:
        return "tanh" in hidden.words
    if not hidden.words.isdisjoint({"tanh_form", "erf_form"}):
        return "tanh_form" in hidden.words
    form = hidden.argument("approximate", default=1 if "geglu" in hidden.words else "none")
    return None if form is None else form in (1, "tanh")


def _activation(hidden: Bound, s: Draft) -> str:
    words = hidden.words | (hidden.inner.words if hidden.inner and "geglu" in hidden.words else frozenset())
    is_quick = not words.isdisjoint({"fastgelu", "quickgelu"})
    if "doubled" in words:
        s.refuse("the factor of a half is not in these kernels, so the result is twice a GELU")
    if hidden.inner and "gelu" in hidden.words and not hidden.seen:
        s.condition("confirm that the constants are GELU's")
    if is_quick and "geglu" in words:
        s.refuse("it has no gated form of the sigmoid GELU")
    if is_quick:
        return "fastgelu"
    name = next(each for each in (*_GATED, "gelu", "relu", "silu") if each in hidden.words)
    if name in ("gelu", "geglu") and not (is_tanh := _is_tanh_form(hidden)):
        if is_tanh is not None:
            s.refuse("it has only the tanh form of GELU, and the model's is the erf form")
        s.condition("it has only the tanh form of GELU, so the model's must be that form")
    return name


def _gate_is_first(hidden: Bound, packed: RecordedTensor | None, s: Draft) -> bool | None:
    if not hidden.inner:
        x = hidden.operand("self", "input")
        if (
            x
            and packed
            and not (is_equal(x, packed) and hidden.argument("dim", default=-1) in (-1, len(x.shape) - 1))
        ):
            s.refuse("the halves are not those of the projection's columns")
        return True if "swiglu" in hidden.words else hidden.argument("activate_left", default=False)
    gate, up = (hidden.inner[name].seen for name in ("gate_half", "up_half"))
    if not (gate and up and packed and packed.shape):
        s.condition("gate and up must be the two halves of the projection, and not every other column")
        return None
    width = packed.shape[-1] // 2
    first, second = (column(start, width, 2 * width) for start in (0, width))
    for is_first, (gate_place, up_place) in ((True, (first, second)), (False, (second, first))):
        if holds(gate, packed, gate_place) and holds(up, packed, up_place):
            return is_first
    s.refuse("the halves are not those of the projection's columns")


def _put_the_gate_last(s: Draft, gate_is_first: bool | None, names: list[str]) -> None:
    meaning = "True if the first half of the projection is activated, and False if the second"
    test = s.number("gate_is_first", gate_is_first, meaning)
    lines = [f"{name} = torch.cat({name}.chunk(2, dim=-1)[::-1], dim=-1)" for name in names]
    if gate_is_first is None:
        lines = [f"if {test}:", *(f"    {line}" for line in lines)]
    if gate_is_first is not False:
        s.once(
            "\n".join(("# The call activates the second half of the columns, so the gate goes last.", *lines))
        )


def _layer(m: Operands, s: Draft, name: str) -> tuple[str, str | None]:
    """Its weight as [in, out], and any bias, as code."""
    matmul, dtype = m[name], m["up"].dtype
    found = projection_of(matmul.recorded)
    if call_of(matmul) and not found:
        s.refuse("one of the MatMuls scales its result, or adds more than a bias")
    is_transposed = not found or found.is_as_in_linear
    stored = found and (found.weight.swapped() if is_transposed else found.weight).before_copies()
    if stored and stored.view.writers:
        s.refuse("a weight is computed in the step, so it cannot be converted beforehand")
    if not found:
        s.condition("each weight is [out, in], as in nn.Linear: leave out the .t() of one that is [in, out]")
    weight = s.take(f"{name}_weight", stored, dtype) + ".t()" * is_transposed
    bias: Bound | RecordedTensor | None = found.bias if found else None
    if not found and len(matmul.inputs or ()) > 2:
        if len((bias := matmul.read(2)).shape or ()) != 1:
            s.refuse("one of the MatMuls adds more than a bias")
    elif not found and matmul.inputs is None:
        s.condition("pass any biases as bias1 and bias2: in fp32 if x is bf16")
    if name == "up" and m.has("bias"):
        if bias:
            s.refuse("two biases are added")
        bias = m["bias"]
    if not bias:
        return weight, None
    # The kernel adds a bf16 bias in fp32.
    code = s.take(f"{name}_bias", bias, "FLOAT" if dtype == "BF16" else dtype)
    return weight, code + ".flatten()" * (len(bias.shape or ()) > 1)


def _ffn(m: Operands, s: Draft) -> str:
    hidden, up, down = m["hidden"], projection_of(m["up"].recorded), projection_of(m["down"].recorded)
    activation = _activation(hidden, s)
    (w1, b1), (w2, b2) = _layer(m, s, "up"), _layer(m, s, "down")
    packed = (m["biased"] if m.has("biased") else m["up"]).seen
    steps = [step for step in m.steps if step.name != "hidden" or activation not in _GATED]
    if any(read.is_rearranged for step in steps for read in step.reads):
        s.refuse(_REORDERED)
    if down and hidden.seen and not is_equal(down.x, hidden.seen):
        s.refuse(_REORDERED)
    prepared = {"w1": f"{w1}.contiguous()", "w2": f"{w2}.contiguous()", "bias1": b1, "bias2": b2}
    names = [name for name, code in prepared.items() if code]
    s.once("\n".join(f"{name} = {prepared[name]}" for name in names))
    if activation in _GATED:
        s.condition(
            "a gated activation runs only with inner_precise=1, which computes in fp16: check accuracy"
        )
        _put_the_gate_last(s, _gate_is_first(hidden, packed, s), ["w1", "bias1"] if b1 else ["w1"])
    s.take("x", up.x if up else None)
    s.give("y", m["down"])
    call = called(
        "torch_npu.npu_ffn",
        f"x, w1, w2, {literal(activation)}",
        **{name: name for name in names[2:]},
        inner_precise="1" if activation in _GATED else "0",
    )
    return f"y = {call}"


def _is_feed_forward(m: Operands) -> bool:
    return (
        not m.trains
        and not m.has("hidden", "up")
        and m.width("x") == m.width("result")
        and (not m.has("bias") or m.is_row_vector("bias", "up"))
    )


def _is_gated(m: Operands) -> bool:
    return any(m.has("hidden", name) for name in _GATED)


FEED_FORWARD = ReadyMade(
    "FFN",
    Motif("feed-forward", (op("projection", _HIDDEN).named("down"),), _is_feed_forward, is_alternative=True),
    (
        half_precision("up"),
        Need(
            lambda m: not _is_gated(m) or m.dtype("up") == "FLOAT16",
            "a gated activation must be fp16",
            "a gated activation must be fp16",
        ),
        Need(lambda m: m.dtype("up") == m.dtype("down"), "", "the two MatMuls differ in dtype"),
        Need(
            lambda m: (
                m.size("up") == m.size("hidden") * (1 + _is_gated(m))
                and m.shape("up")[:-1] == m.shape("down")[:-1]
                and (not _is_gated(m) or m.width("up") == 2 * m.width("hidden"))
            ),
            "",
            "the rows are regrouped between the MatMuls",
        ),
        at_most_wide("x", 65535),
        at_most_wide("hidden", 65535),
        caveat("it is for inference, and may be no faster than its MatMuls: measure it"),
    ),
    "torch_npu.npu_ffn",
    chips("A3 A2"),
    backward=False,
    write=_ffn,
    follows_views=True,
    since=release("6.0.0"),
)
