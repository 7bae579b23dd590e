"""A team's own fused operator, as docs/extending.md shows it."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_fusionscope import FusionscopeError, Motif, Need, ReadyMade, Value, op
from pytest_fusionscope.api import analyze

from made_up import Kernel, write_capture
from support import PROJECT, X, vec

[EXAMPLE] = (
    block
    for block in re.findall(r"```python\n(.*?)```", (PROJECT / "docs/extending.md").read_text("utf-8"), re.S)
    if "ReadyMade" in block
)


@pytest.fixture
def mine():
    module = {}
    exec(EXAMPLE, module)
    [entry] = module["fusionscope_patterns"]()
    return entry


def extension(*entries):
    return SimpleNamespace(fusionscope_patterns=lambda: entries)


def analysed(folder, kernels, *entries):
    write_capture(folder, [[vec("Sort", outputs="7"), *kernels]] * 3)
    return analyze(folder, extensions=[extension(*entries)]).captures[0]


def calls(capture):
    return [item for item in capture.plan if item.kind == "call"]


def test_the_plan_gives_its_call(tmp_path, mine):
    [item] = calls(analysed(tmp_path, [vec("Relu", 50), vec("Square", 50)], mine))
    assert (item.operator, item.call, item.members) == (
        "SquaredRelu",
        "my_ops.squared_relu",
        ("Relu", "Square"),
    )
    assert item.snippet == "y = my_ops.squared_relu(x)"


def test_its_check_makes_a_near_miss(tmp_path, mine):
    wide = "4,8200"
    capture = analysed(tmp_path, [vec(name, 50, wide, wide) for name in ("Relu", "Square")], mine)
    assert calls(capture) == []
    [item] = capture.plan
    assert "SquaredRelu, but its rows are wider than 8,192" in item.conditions


def test_its_check_is_a_condition_where_the_capture_has_no_shapes(tmp_path, mine):
    [item] = calls(analysed(tmp_path, [vec(name, 50, None, None) for name in ("Relu", "Square")], mine))
    assert "rows may be 8,192 wide at most" in item.conditions


def test_other_mathematics_is_no_match(tmp_path, mine):
    assert calls(analysed(tmp_path, [vec("Square", 50), vec("Relu", 50)], mine)) == []


@pytest.mark.parametrize("backward", [False, True])
def test_training_needs_a_derivative(tmp_path, mine, backward):
    kernels = [vec("Relu", 50), vec("Square", 50), Kernel("ReluGrad", 5, "3,3;3,3", "3,3")]
    assert len(calls(analysed(tmp_path, kernels, replace(mine, backward=backward)))) == backward


def test_a_motif_that_becomes_a_norm_does_not_lose_its_weight_in_a_larger_call(tmp_path):
    norm = Motif("my norm", [op("Mul", op("Erfc", Value("x")), Value("gamma"))], becomes="RmsNorm")
    kernels = [vec("Add", 50, f"{X};{X}"), vec("Erfc", 50), vec("Mul", 50, f"{X};256")]
    capture = analysed(tmp_path, kernels, replace(norm, takes=("x", "gamma")))
    [item] = calls(capture)
    assert "npu_add_rms_norm(x, residual, weight, " in item.snippet


def test_code_that_is_not_python_is_named(tmp_path, mine):
    with pytest.raises(FusionscopeError, match=r"the code that SquaredRelu .* writes is not Python"):
        analysed(tmp_path, [vec("Relu", 50), vec("Square", 50)], replace(mine, write=lambda m, s: "y = f("))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (Motif("m", op("Relu")), "needs a list of one or more forms"),
        (Motif("m", [Value("x")]), "a form with no operator"),
        (Motif("m", [op("Relu", "x")]), "holds 'x', where a Value or an op"),
        (Motif("m", [op("@norms")]), "unknown family @norms"),
        (Motif("m", [op("Relu")], hazards="rounds"), "a list for `hazards`"),
        (Motif("m", [op("Relu", op("Add"))], returns=["sum"]), "returns 'sum', but no operator"),
        (ReadyMade(Motif("m", [op("Relu")]), "Mine"), "its Motif second"),
        (ReadyMade("Mine", Motif("m", [op("Relu")]), [lambda m: True]), "a list of Need values"),
    ],
)
def test_a_malformed_entry_is_refused_when_it_loads(tmp_path, entry, cause):
    with pytest.raises(FusionscopeError, match=re.escape(cause)):
        analyze(tmp_path, extensions=[extension(entry)])


RELU = op("Relu", Value("x")).named("r")
SQUARE = Motif("m", [op("Square", RELU)])
ROW_SUMS = vec("ReduceSum", 50, X, f"{X.split(',')[0]},1")
DIVIDED_BY_THEM = vec("RealDiv", 50, f"{X};{X.split(',')[0]},1")


def own(motif, *needs, write=lambda m, s: "y = f(x)"):
    return ReadyMade("Mine", motif, needs, "f", write=write)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (vec("Sub", 50, f"{X};"), {"offset", "Sub"}),
        (vec("Sub", 50, f";{X}"), {"complement"}),
        (vec("Rsub", 50), {"complement"}),
        (vec("RealDiv", 50, f"{X};"), {"scale", "RealDiv"}),
        (vec("RealDiv", 50, f";{X}"), {"reciprocal"}),
        (vec("Pow", 50, f"{X};"), {"Pow"}),
        (vec("Pow", 50, f";{X}"), {"exponential"}),
        (vec("Mul", 50, f";{X}"), {"scale"}),
    ],
)
def test_a_number_that_comes_first_makes_other_arithmetic(tmp_path, kernel, words):
    tried = ("offset", "complement", "scale", "reciprocal", "exponential", "Sub", "RealDiv", "Pow")
    found = {
        word
        for at, word in enumerate(tried)
        if calls(analysed(tmp_path / str(at), [vec("Relu", 50), kernel], own(Motif("m", [op(word, RELU)]))))
    }
    assert found == words


def test_an_intermediate_that_is_read_again_is_a_condition_or_is_stored(tmp_path):
    kernels, motif = [vec("Relu", 50), ROW_SUMS], Motif("m", [op("ReduceSum", RELU)])
    [alone] = calls(analysed(tmp_path / "a", kernels, own(motif)))
    [again] = calls(analysed(tmp_path / "b", [*kernels, DIVIDED_BY_THEM], own(motif)))
    [stored] = calls(
        analysed(tmp_path / "c", [*kernels, DIVIDED_BY_THEM], own(replace(motif, returns=["r"])))
    )
    assert again.conditions == ("RealDiv seems to read the result of Relu, which the call does not return",)
    assert alone.conditions == stored.conditions == ()
    assert stored.saved_us[1] < alone.saved_us[1]


@pytest.mark.parametrize(
    ("form", "kernels", "others"),
    [
        (
            op("quotient", RELU, op("ReduceSum", RELU)),
            [ROW_SUMS, DIVIDED_BY_THEM],
            [vec("Tanh", 50, "9", "9")],
        ),
        (op("product", RELU, RELU), [vec("Mul", 50, f"{X};{X}")], [vec("Mul", 50, f"{X};256")]),
    ],
)
def test_a_result_that_is_used_twice_is_found(tmp_path, form, kernels, others):
    entry = own(Motif("m", [form]))
    [item] = calls(analysed(tmp_path / "a", [vec("Relu", 50), *kernels], entry))
    assert item.members == ("Relu", *(kernel.op for kernel in kernels))
    assert calls(analysed(tmp_path / "b", [vec("Relu", 50), *kernels[:-1], *others], entry)) == []


@pytest.mark.parametrize("holds", [lambda number: number == 2, lambda number: number > 0])
def test_a_check_of_a_number_is_a_condition_without_a_recording(tmp_path, holds):
    need = Need(lambda m: holds(m["result"].argument("other")), "the factor must fit", "it does not")
    entry = own(Motif("m", [op("scale", RELU)]), need)
    [item] = calls(analysed(tmp_path, [vec("Relu", 50), vec("Muls", 50)], entry))
    assert item.conditions == ("the factor must fit",)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (own(SQUARE, Need(lambda m: m.width("X"), "")), "a Need asks for 'X', but the motif's names are r, "),
        (replace(SQUARE, where=lambda m: m.size("X")), "its `where` asks for 'X'"),
        (
            own(Motif("m", [*SQUARE.forms, op("Pow", RELU).named("p")]), Need(lambda m: m.width("p"), "")),
            "asks for 'p', which the form that matched lacks",
        ),
        (own(SQUARE, write=lambda m, s: s.give("y", m["reslt"])), "its `write` asks for 'reslt'"),
        (own(SQUARE, write=lambda m, s: None), "must return the code as text"),
        (own(SQUARE, write=lambda m: ""), "its `write` raised TypeError"),
        (own(SQUARE, Need("condition", "miss", bool)), "has a malformed Need"),
        (replace(SQUARE, becomes="Gelu", takes=["z"]), "takes 'z', but no value"),
    ],
)
def test_a_mistake_is_laid_at_the_extensions_door(tmp_path, entry, cause):
    with pytest.raises(FusionscopeError, match=f"fusionscope_patterns in .*pattern 'm'.*{re.escape(cause)}"):
        analysed(tmp_path, [vec("Relu", 50), vec("Square", 50)], entry)


@pytest.mark.parametrize("words", [["Square", "Pow"], "Square|Pow", RELU])
def test_words_are_one_string(tmp_path, words):
    with pytest.raises(FusionscopeError, match=r"fusionscope_patterns in .*in one string"):
        analyze(
            tmp_path, extensions=[SimpleNamespace(fusionscope_patterns=lambda: [Motif("m", [op(words)])])]
        )
