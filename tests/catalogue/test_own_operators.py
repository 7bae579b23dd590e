"""A team's own fused operator, as docs/extending.md shows it."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_fusionscope import FusionscopeError, Motif, ReadyMade, Value, op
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
