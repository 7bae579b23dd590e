"""An operator's needs are judged at the shapes of every site, and sites that it fits alike stay one block."""

import pytest

from pytest_fusionscope.api import analyze
from pytest_fusionscope.capture import blocks

from made_up import write_capture
from support import analysis_of, made, vec

CALL = "Call npu_swiglu_quant for the activation+quantise"
BUILD = "Write one kernel for SwiGlu + DynamicQuant"
TOO_WIDE = "SwiGluQuant, but gate and up together are wider than 8,192"
# In no even steps, so that they do not count as one growing length.
ROWS = (11, 43, 17, 59, 13, 31, 23, 71)
EXTENSION = """
from pytest_fusionscope import Motif, Need, ReadyMade, Value, op

def fusionscope_patterns():
    motif = Motif("squared ReLU", [op("Square", op("Relu", Value("x")))])
    aligned = Need(lambda m: m.width("x") % 32 == 0, "rows must be aligned", "its rows are not aligned")
    return [ReadyMade("SquaredRelu", motif, [aligned], "my_ops.squared_relu", write=write)]

def write(m, s):
    return f"y = my_ops.squared_relu(x, tile={min(m.width('x'), 1056)})"
"""


def quantised(rows, width):
    half = f"{rows},{width // 2}"
    return [
        vec("SwiGlu", 10, f"{rows},{width}", half),
        vec("DynamicQuant", 10, half, f"{half};{rows}", out_dtype="INT8;FLOAT"),
    ]


def step(width, chain):
    return [vec("GatherV2", 30, "99999,77;64", f"64,{width}"), *chain] * 3


def sites(analysis, kernels):
    """For each item, the first input of each of its sites."""
    return {item.title: [kernels[site[0]].inputs for site in item.rows] for item in analysis.plan}


@pytest.mark.parametrize(("first", "fitting"), [(1, 8), (6, 3)], ids=["most fit", "most are too wide"])
def test_a_growing_width_is_offered_the_call_up_to_its_limit(first, fitting):
    widths = [1024 * (first + at) for at in range(12)]
    steps = [step(width, quantised(64, width)) for width in widths]
    analysis = analysis_of(made(steps))
    inputs = [f"64,{width}" for width in widths for _ in range(3)]
    found = sites(analysis, [kernel for each in steps for kernel in each])
    assert found == {CALL: inputs[: 3 * fitting], BUILD: inputs[3 * fitting :]}
    assert [(block.name, block.count) for block in analysis.blocks] == [
        ("block1", 3 * fitting),
        ("block2", 36 - 3 * fitting),
    ]
    assert [[each.nearest_miss for each in block.operators] for block in analysis.blocks] == [
        [None],
        [TOO_WIDE],
    ]
    assert analysis.problems == ()


def test_widths_that_all_fit_stay_one_block():
    analysis = analysis_of(made([step(width, quantised(64, width)) for width in range(1024, 8193, 1024)]))
    assert [block.count for block in analysis.blocks] == [24]
    assert [(item.title, item.sites) for item in analysis.plan] == [(CALL, 24)]


def test_a_users_need_and_code_are_judged_between_the_extremes_too(tmp_path):
    (tmp_path / "aligned.py").write_text(EXTENSION)
    steps = [
        step(width, [vec(op, 10, f"64,{width}", f"64,{width}") for op in ("Relu", "Square")])
        for width in range(1024, 1089, 16)
    ]
    path = write_capture(tmp_path / "run", steps)
    [analysis] = analyze(path, extensions=[str(tmp_path / "aligned.py")]).captures
    found = sites(analysis, [kernel for each in steps for kernel in each])
    assert {title: set(inputs) for title, inputs in found.items()} == {
        "Call my_ops.squared_relu for the squared ReLU": {"64,1024", "64,1056", "64,1088"},
        "Write one kernel for Relu + Square": {"64,1040", "64,1072"},
    }
    [call] = [item for item in analysis.plan if item.call]
    assert call.snippet.split("\n\n") == [
        "# For 3 of 9 sites, the first from row 1:\ny = my_ops.squared_relu(x, tile=1024)",
        "# For 6 of 9 sites, the first from row 19:\ny = my_ops.squared_relu(x, tile=1056)",
    ]


@pytest.mark.parametrize(("width", "repeats"), [(8192, [4]), (8194, [4, 1])])
def test_one_piece_past_the_limit_leaves_its_group(monkeypatch, width, repeats):
    monkeypatch.setattr(blocks, "MAX_REMAINDER_KERNELS", 10)
    widths = [4096, 4096, width, *[4096] * 5]
    kernels = [kernel for shape in zip(ROWS, widths, strict=True) for kernel in quantised(*shape)]
    analysis = analysis_of(made([kernels]))
    assert [block.count for block in analysis.blocks] == repeats
    inputs, wide = [kernel.inputs for kernel in kernels[::2]], ["17,8194"] * (width > 8192)
    found = sites(analysis, kernels)
    assert (found[CALL], found.get(BUILD, [])) == ([each for each in inputs if each not in wide], wide)
