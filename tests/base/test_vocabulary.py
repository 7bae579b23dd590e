import json

import pytest

from pytest_fusionscope.base.verdicts import Verdict
from pytest_fusionscope.base.vocabulary import OpFamily, RefusalCode, Rule


@pytest.mark.parametrize(
    ("member", "text"),
    [
        (OpFamily.NORM, "norm"),
        (Verdict.KERNEL_DEFECT, "kernel-defect"),
        (RefusalCode.RIVAL, "rival"),
        (Rule.MERGE, "5"),
    ],
)
def test_an_enum_stands_in_for_its_text(member, text):
    shown = [str(member), f"{member:>20}", repr(member), json.dumps(member)]
    assert shown == [text, f"{text:>20}", repr(text), json.dumps(text)]
    assert member in {text}
