"""Each fault from a public bug report is caught and named, and the mended kernel passes."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_fusionscope.contracts import assert_close

pytest.importorskip("torch")

from reported_kernels import PAIRS


@pytest.mark.parametrize("name", PAIRS)
def test_the_right_kernel_passes(one_thread, name):
    pair = PAIRS[name]
    assert not assert_close(pair.right, pair.reference, inputs=pair.inputs).refused


@pytest.mark.parametrize("name", PAIRS)
def test_the_wrong_kernel_fails(one_thread, name):
    pair = PAIRS[name]
    with pytest.raises(AssertionError, match=pair.says):
        assert_close(pair.wrong, pair.reference, inputs=pair.inputs)


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton: pip install '.[triton]'")
def test_triton_kernels():
    # The interpreter must be chosen before anything imports triton.
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("reported_triton.py")],
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    found = json.loads(printed)
    assert len(found) == 4
    for name, (right, wrong, says) in found.items():
        assert right == "", name
        assert says in wrong, name
