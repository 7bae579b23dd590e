"""Patterns, guards, recordings and loops know an operator by one entry."""

from collections import Counter

import pytest

from pytest_fusionscope.analysis.foreach import FOREACH
from pytest_fusionscope.catalogue.operators import ENTRIES, stem
from pytest_fusionscope.catalogue.words import words_of
from pytest_fusionscope.dataflow.recording.tokens import kind_of
from pytest_fusionscope.review.chain_names import names_for


def test_no_name_stands_twice():
    names = Counter(name for each in ENTRIES for name in (*map(stem, each.kernel_types), *each.calls.split()))
    assert [name for name, count in names.items() if count > 1] == []


def test_an_entry_refers_only_to_another():
    named = {name for each in ENTRIES for name in (each.counts_as, each.special_case_of) if name}
    assert named and named <= {each.name for each in ENTRIES}


@pytest.mark.parametrize(
    ("op", "is_a_div"),
    [("Div", True), ("RealDiv", True), ("Divs", True), ("FloorDiv", False), ("Mul", False)],
)
def test_all_agree_on_what_is_a_div(op, is_a_div):
    function = FOREACH.get(stem(op))
    answers = "div" in words_of(op), "div" in names_for(op), kind_of(op) == "div", function is FOREACH["div"]
    assert answers == (is_a_div,) * 4


def test_a_square_is_a_pow_to_a_guard_but_no_cube_to_a_pattern():
    assert ("pow" in names_for("Square"), "square" in names_for("Pow")) == (True, False)
    assert "pow" not in words_of("Square")


@pytest.mark.parametrize(
    ("op", "words"), [("Muls", {"scale"}), ("Mul", {"scale", "product"}), ("Relu", set())]
)
def test_without_shapes_only_the_name_tells_a_number_from_a_tensor(op, words):
    assert words_of(op) & {"scale", "product"} == words
