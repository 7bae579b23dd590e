import pytest

from pytest_fusionscope.base.tensors import loses_values, parse_tensors


@pytest.mark.parametrize(("axes", "elements"), [(2, 10**18), (3, None), (60, None)])
def test_a_shape_too_large_for_any_tensor_is_unknown(axes, elements):
    [tensor] = parse_tensors(",".join(["1000000000"] * axes), "FLOAT16", "ND")
    assert tensor.elements == elements


@pytest.mark.parametrize(
    ("before", "after", "loses"),
    [
        ("FLOAT", "BF16", False),
        ("INT64", "INT32", False),
        ("INT8", "FLOAT16", False),
        ("BOOL", "INT8", False),
        ("FLOAT", "INT32", True),
        ("BF16", "FLOAT8_E4M3FN", True),
        ("INT8", "UINT8", True),
        ("FLOAT", "BOOL", True),
    ],
)
def test_a_cast_that_does_more_than_round(before, after, loses):
    assert loses_values(before, after) == loses
