"""Each rule of equal work at its threshold, with its message, on made-up amounts."""

import pytest

from pytest_fusionscope.capture.boundary import Work
from pytest_fusionscope.review.equal_work import compare_work, removed_work, works_of

from review_kernels import amounts, kernel


def takes(inputs="", results="", possible="", inner="", **counts):
    return Work(*map(amounts, (inputs, inputs, results, possible, inner)), **counts)


def gives(results, **others):
    return takes("", results, **others)


def cubes(count, macs, inputs="", **others):
    return takes(inputs, cubes=count, macs=macs, **others)


def lost(status, role, elements):
    return status, f"the {role} float16 x {elements:,} has no match after"


EQUAL, AVERAGED = ("equal", ""), {"averaged": True}
NO_CUBE = "Cube work is gone, and no Cube work stands in its place"
NO_COLLECTIVE = "a collective is gone, and no kernel is known to communicate in its place"
MACS, RESIZES = "the MACs differ", {"collectives": 1, "resizing_collectives": 1}
CASES = {
    "2% of the inputs": (takes("980 20"), takes("980"), lost("unverified", "input", 20)),
    "over 2% of the inputs": (takes("979 21"), takes("979"), lost("unequal", "input", 21)),
    "two small inputs": (takes("970 2x15"), takes("970"), lost("unequal", "input", 15)),
    "a retyped input": (takes("100f"), takes("7q 100"), ("unequal", "the input float x 100 became float16")),
    "a mask": (takes("100"), takes("100b"), ("unverified", "the input float16 x 100 became bool")),
    "a longer input": (takes("100 900f"), takes("101 900f"), lost("unverified", "input", 100)),
    "another dtype is no substitute": (takes("100"), takes("900f"), lost("unequal", "input", 100)),
    "a second read may be it": (takes("2x100"), takes("100", inner="100"), lost("unverified", "input", 100)),
    "but not of another size": (takes("2x100"), takes("100", inner="300"), lost("unequal", "input", 100)),
    "one read for four": (takes("4x100"), takes("100"), lost("unverified", "input", 100), {"calls": (4, 1)}),
    "one read in two calls": (takes("4x100"), takes("100"), lost("unequal", "input", 100), {"calls": (4, 2)}),
    "two reads for four": (
        takes("4x100"),
        takes("2x100"),
        lost("unverified", "input", 100),
        {"calls": (4, 2)},
    ),
    "more calls need no more": (
        takes("100"),
        takes("101"),
        lost("unverified", "input", 100),
        {"calls": (1, 2)},
    ),
    "a new input of 2%": (takes("1000"), takes("1000 20"), EQUAL),
    "new inputs of more": (
        takes("1000"),
        takes("1000 11f 10q"),
        ("unverified", "the after side takes a new input, float x 11"),
    ),
    "an intermediate, once tiled": (takes("100", inner="256z"), takes("100 256"), EQUAL),
    "an intermediate, now tiled": (takes("100", inner="256"), takes("100 256z"), EQUAL),
    "no indices": (takes(indexed=1), takes(), ("unverified", "the after side takes none of the indices")),
    "a result before an input": (takes("100", "1000"), takes(), lost("unequal", "result", 1000)),
    "a result on the way": (gives("100"), gives("", inner="100"), lost("unverified", "result", 100)),
    "a possible result": (
        gives("100", possible="50"),
        gives("100"),
        ("unverified", "float16 x 50 is no longer written, and may be read elsewhere"),
    ),
    "a new result of half": (gives("100"), gives("100 50"), EQUAL),
    "new results of more": (
        gives("100"),
        gives("100 30f 21q"),
        ("unverified", "the after side gives a new result, float x 30"),
    ),
    "packed": (gives("600 2x200"), gives("1000"), EQUAL),
    "packed but for one": (gives("600 400"), gives("999"), lost("unequal", "result", 600)),
    "packed beside a small one": (gives("600 400 7"), gives("1000 9"), lost("unequal", "result", 7)),
    "the large ones pack first": (gives("600 400 7"), gives("1000"), lost("unequal", "result", 7)),
    "split twice": (gives("1000 30"), gives("600 400 20 10"), EQUAL),
    "padded by 2%": (gives("1000"), gives("1020z"), EQUAL),
    "padded by more": (gives("1000"), gives("1021z"), lost("unequal", "result", 1000)),
    "padding is no other result": (gives("1000 30"), gives("1015z 15"), lost("unequal", "result", 30)),
    "2% less on average": (gives("970 30"), gives("975 5"), EQUAL, AVERAGED),
    "less still": (gives("970 30"), gives("975 4"), lost("unequal", "result", 30), AVERAGED),
    "2% fewer on average": (gives("50x100"), gives("49x100"), EQUAL, AVERAGED),
    "fewer still": (gives("50x100"), gives("48x100"), lost("unequal", "result", 100), AVERAGED),
    "no Cube": (cubes(1, 1000, "100"), takes(), ("unequal", NO_CUBE)),
    "no Cube, but its operands": (cubes(1, 1000, "100"), takes("100"), ("unverified", NO_CUBE)),
    "unread before": (
        cubes(1, 0, unread_cubes=1),
        cubes(1, 1000),
        ("unverified", "the operands of the before side do not give its MACs"),
    ),
    "unread after": (
        cubes(1, 1000),
        cubes(1, 0, unread_cubes=1),
        ("unverified", "the operands of the after side do not give its MACs"),
    ),
    "2% fewer MACs": (cubes(1, 1000), cubes(1, 980), EQUAL),
    "fewer MACs still": (cubes(1, 1000), cubes(1, 979), ("unequal", MACS)),
    "MACs from nowhere": (takes(), cubes(1, 1000), ("unverified", MACS)),
    "fewer MACs, unconfirmed": (cubes(1, 1000), cubes(0, 500, unconfirmed_cubes=1), ("unverified", MACS)),
    "fewer MACs and operands": (
        cubes(1, 1000, "990 10"),
        cubes(1, 500, "990", unconfirmed_cubes=1),
        ("unequal", MACS),
    ),
    "more MACs, fewer operands": (
        cubes(1, 1000, "990 10"),
        cubes(1, 2000, "990", unconfirmed_cubes=1),
        ("unverified", MACS),
    ),
    "a small product": (
        cubes(2, 1000, "990 10"),
        cubes(1, 990, "990"),
        ("unequal", "a small product is gone with its operands"),
    ),
    "its operands stay": (cubes(2, 1000, "990 10"), cubes(1, 990, "990 10"), EQUAL),
    "its MACs stay": (cubes(2, 1000, "990 10"), cubes(1, 1000, "990"), lost("unverified", "input", 10)),
    "its launch stays": (cubes(2, 1000, "990 10"), cubes(2, 990, "990"), lost("unverified", "input", 10)),
    "no collective": (takes(collectives=1), takes(), ("unequal", NO_COLLECTIVE)),
    "perhaps a collective": (takes(collectives=1), takes(custom=1), ("unverified", NO_COLLECTIVE)),
    "a scatter on both sides": (
        cubes(2, 1000, **RESIZES),
        cubes(1, 500, **RESIZES),
        ("unverified", f"{MACS}, which a gather or a scatter may explain"),
    ),
    "a scatter on one side": (cubes(1, 1000), cubes(1, 500, **RESIZES), ("unequal", MACS)),
    "a scatter explains no lost Cube": (
        cubes(1, 1000, "100", **RESIZES),
        takes(**RESIZES),
        ("unequal", NO_CUBE),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_status_and_why(name):
    before, after, expected, *options = CASES[name]
    assert compare_work(before, after, **dict(*options))[:2] == expected


@pytest.mark.parametrize(
    ("before", "after", "surplus", "operands_gone"),
    [
        (takes("100", "100"), takes("100", "100"), 0, False),
        (takes("1000", "100"), takes("1000 2x3", "100 3x5"), 2 + 3, False),
        (takes("600 400 7"), takes("1000 9"), 1, True),
    ],
)
def test_what_is_left_over(before, after, surplus, operands_gone):
    check = compare_work(before, after)
    assert (check.surplus, check.operands_gone, check.shapeless) == (surplus, operands_gone, ())


@pytest.mark.parametrize(
    ("work", "two_calls", "one_call"),
    [
        (cubes(1, 3000), "2 calls x 1,500 MACs = 3,000", "1 call x 3,000 MACs = 3,000"),
        (gives("2x100"), "2 calls x 100 output elements = 200", "1 call x 200 output elements = 200"),
        (cubes(1, 0, unread_cubes=1), "2 calls of unknown MACs", "1 call of unknown MACs"),
    ],
)
def test_the_arithmetic(work, two_calls, one_call):
    assert compare_work(work, work, (2, 1)).sums == f"before {two_calls}; after {one_call}"


@pytest.mark.parametrize(
    ("before", "calls", "status", "why"),
    [
        (cubes(1, 9), (1, 1), "unequal", "Cube work is gone: no kernel of the after side uses the Cube"),
        (takes(collectives=1), (1, 1), "unequal", NO_COLLECTIVE),
        (takes(), (3, 2), "unequal", "calls a step: 3 before, 2 after"),
        (takes(), (2, 3), "unverified", "calls a step: 2 before, 3 after; shapes are not recorded after"),
    ],
)
def test_without_shapes_after(before, calls, status, why):
    assert compare_work(before, Work(shapeless=1), calls)[:4] == (status, why, "", ("after",))


def test_without_shapes_at_all():
    check = compare_work(Work(shapeless=1), Work(shapeless=1))
    assert check.arithmetic == "calls a step: 1 before, 1 after; shapes are not recorded before and after"


def test_a_removal():
    assert removed_work(cubes(1, 9))[:2] == (
        "unequal",
        "Cube work is gone, and no kernel does it in its place",
    )
    assert removed_work(takes("100"))[:2] == (
        "unverified",
        "a capture cannot show that the removed kernels changed no value",
    )


def test_each_side_is_read_as_the_function_that_the_other_names():
    silu, swish = [kernel("Sigmoid 100 > 100"), kernel("Mul 100 100 > 100")], [kernel("Swish 100 > 100")]
    assert works_of(silu, swish)[0].inputs == works_of(swish, silu)[1].inputs == amounts("100")
