from pytest_fusionscope.report.operator_picture import operator_parts
from pytest_fusionscope.review.results import OperatorDiff


def quicker(count):
    return [OperatorDiff(op=f"Op{n}", calls=(2, 1), time_us=(10, 4), moved=True) for n in range(count)]


def test_20_changes_are_all_named():
    assert operator_parts(quicker(20))[-1] == ("Op19", "less", (2, 1), (10, 4))


def test_further_changes_are_summed_so_that_the_bar_is_still_the_step():
    assert operator_parts(quicker(23))[20:] == [("3 smaller changes", "less", (6, 3), (30, 12))]
