"""What a capture with no recording shows of a call's conditions."""

import pytest

from programs import Program, operators_in, t


@pytest.mark.parametrize(("call", "is_said"), [("aclnnInplaceAdd", True), ("aclnnAdd", False)])
def test_an_add_in_place_is_a_condition(call, is_said):
    k = Program()
    k.norm("RmsNorm", k("Add", t(64, 128), t(64, 128), name=f"{call}_AddAiCore_Add"))
    [found] = operators_in(k.kernels)
    assert ("your code works in place" in " ".join(found.conditions)) == is_said


def test_the_next_norm_is_taken_to_read_the_sum_that_the_call_returns():
    k, rows = Program(), t(64, 128)
    normed, _, total = k("AddRmsNorm", rows, rows, t(128), also=(t(64, 1, dtype="FLOAT"), rows))
    k("DynamicQuant", normed, dtype="INT8", also=(t(64, dtype="FLOAT"),))
    k("AddRmsNorm", rows, total, t(128), also=(t(64, 1, dtype="FLOAT"), rows))
    [found] = [each for each in operators_in(k.kernels) if each.fits]
    assert found.kernel == "AddRmsNormDynamicQuant"
    assert not [each for each in found.conditions if "does not return" in each]
