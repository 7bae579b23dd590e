"""Each kind of `Pattern(sequence=...)`, on made-up captures."""

from types import SimpleNamespace

import pytest

from pytest_fusionscope import Pattern
from pytest_fusionscope.api import analyze

from made_up import cube, write_capture
from support import X, vec

MATMUL = cube("MatMulV2", 30, "64,512;512,256", X)


def analysed(folder, kernels, *patterns):
    write_capture(folder, [[vec("Sort", outputs="7"), *kernels]] * 3)
    [capture] = analyze(folder, extensions=[SimpleNamespace(fusionscope_patterns=lambda: patterns)]).captures
    return capture


def operators(capture):
    return {unit.chain: unit.operator for unit in capture.units if unit.operator}


@pytest.mark.parametrize(
    ("ops", "chain"),
    [
        ("Erfc Tan", "Erfc+Tan"),
        ("Cast Erfc Tan", "Cast+Erfc+Tan"),
        ("Neg Erfc Atan Tan Abs", "Erfc+Atan+Tan"),
        ("Erfc Neg Tan", None),
        ("Tan Erfc", None),
    ],
)
def test_a_vector_pattern_takes_just_its_kernels(tmp_path, ops, chain):
    pattern = Pattern("mine", "Cast? Erfc (Tan|Atan)+", operator="my_ops.mine", hazards=["rounds"])
    capture = analysed(tmp_path, [vec(op, 50) for op in ops.split()], pattern)
    assert operators(capture) == ({chain: "my_ops.mine"} if chain else {})
    calls = [item for item in capture.plan if item.kind == "call"]
    assert [item.title for item in calls] == (["Call my_ops.mine for the mine"] if chain else [])
    assert all("rounds" in item.conditions for item in calls)


def test_kernels_that_do_not_feed_each_other_are_no_match(tmp_path):
    kernels = [vec("Erfc", 50), vec("Tan", 50, "8,8", "8,8")]
    assert operators(analysed(tmp_path, kernels, Pattern("mine", "Erfc Tan", operator="mine"))) == {}


def test_the_earlier_of_two_patterns_wins(tmp_path):
    first, second = Pattern("a", "Tan Neg", operator="a"), Pattern("b", "Erfc Tan", operator="b")
    kernels = [vec(op, 50) for op in ("Erfc", "Tan", "Neg")]
    assert operators(analysed(tmp_path, kernels, first, second)) == {"Tan+Neg": "a"}


def test_it_comes_before_a_built_in_pattern(tmp_path):
    kernels = [vec("Add", 50, f"{X};{X}"), vec("RmsNorm", 50, f"{X};256")]
    capture = analysed(tmp_path, kernels, Pattern("mine", "Add RmsNorm", operator="mine"))
    assert operators(capture) == {"Add+RmsNorm": "mine"}


@pytest.mark.parametrize(("first", "chain"), [("Erfc", "MatMulV2+Erfc"), ("Neg", None)])
def test_a_cube_pattern_starts_at_its_cube(tmp_path, first, chain):
    pattern = Pattern("mine", "@matmul Erfc", "cube", operator="mine")
    kernels = [MATMUL, vec(first, 20), *([vec("Erfc", 20)] if first != "Erfc" else [])]
    assert operators(analysed(tmp_path, kernels, pattern)) == ({chain: "mine"} if chain else {})


def test_a_cube_pattern_with_no_operator_names_the_unit_and_gives_its_advice(tmp_path):
    pattern = Pattern("mine", "@matmul Erfc", "cube", action="fold", advice="fold it")
    [unit] = analysed(tmp_path, [MATMUL, vec("Erfc", 20)], pattern).units
    assert (unit.pattern, [advice.text for advice in unit.advice]) == ("mine", ["fold it"])


@pytest.mark.parametrize(("sequence", "advised"), [("Tan Neg", True), ("Tan", True), ("Neg Tan", False)])
def test_advice_is_given_for_a_stretch_inside_a_unit(tmp_path, sequence, advised):
    pattern = Pattern("mine", sequence, "advice", action="fold", advice="fold it")
    [unit] = analysed(tmp_path, [vec(op, 50) for op in ("Erfc", "Tan", "Neg", "Abs")], pattern).units
    assert unit.chain == "Erfc+Tan+Neg+Abs"
    assert [advice.text for advice in unit.advice] == (["fold it"] if advised else [])
