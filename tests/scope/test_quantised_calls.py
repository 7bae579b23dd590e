"""The quantising calls on captures that no torch code made, and on those that tell little."""

import ast

import pytest

from calling import HALF, constant, npu, torch  # isort: skip

import spellings_quantised

from pytest_fusionscope.api import analyze

from programs import Program, operators_in, t, written
from spellings import SPELLINGS, X

OURS = [name for name, write in SPELLINGS.items() if write.__module__ == spellings_quantised.__name__]


def item_for(call, folder):
    [item] = [each for each in analyze(folder).captures[0].plan if each.call == f"torch_npu.{call}"]
    return item


def test_ascend_quant_multiplies_and_the_norm_keeps_its_epsilon(outside_data):
    item = item_for("npu_add_rms_norm_quant", outside_data("cases/calls/norm-then-static-quant"))
    assert "eps is the norm's own epsilon" in item.conditions
    torch.manual_seed(0)
    x, residual = (constant(8, 4096, dtype=HALF, size=0.01) for _ in range(2))
    weight, scale, zero_point = (constant(4096, dtype=HALF, size=size) for size in (1, 20, 5))
    normed, _, total = npu().npu_add_rms_norm(x, residual, weight, 1e-4)
    wanted = npu().npu_quantize(normed, scale, zero_point, torch.qint8, -1, False)

    names = {"x": x, "residual": residual, "weight": weight, "scale": scale, "zero_point": zero_point}
    names |= {"eps": 1e-4, "torch": torch, "torch_npu": npu()}
    exec(item.snippet, names)
    assert (names["y"].int() - wanted.int()).abs().max() <= 1
    assert torch.equal(names["residual"], total)


def test_a_quantiser_whose_name_does_not_say_that_it_divides_is_asked_about(outside_data):
    item = item_for("npu_add_rms_norm_quant", outside_data("cases/plan/atb-names"))
    assert "div_mode=div_mode" in item.snippet
    assert any(text.startswith("div_mode is True if") for text in item.conditions)


@pytest.mark.parametrize("name", OURS)
def test_without_shapes_the_call_is_still_written(name):
    kernels = written(SPELLINGS[name], miss=False, name=name).kernels
    found = operators_in([kernel.but(inputs=None, outputs=None) for kernel in kernels])
    named = [each for each in found if each.fits and each.kernel == name.split()[0]]
    # Only its int8 weight tells a dequantiser from the Cast and the Mul that end a norm.
    assert bool(named) != name.startswith("WeightQuant")
    for each in named:
        assert each.conditions
        ast.parse(each.snippet)


def test_gate_and_up_from_quantised_matmuls_are_not_packed_for_linear():
    k, x = Program(), t(64, 128, dtype="INT8")
    gate = k("Swish", k.linear(x, 256, "QuantBatchMatmulV3", t(256, dtype="FLOAT"), dtype="FLOAT16"))
    up = k.linear(x, 256, "QuantBatchMatmulV3", t(256, dtype="FLOAT"), dtype="FLOAT16")
    k("DynamicQuant", k("Mul", gate, up, to=X), dtype="INT8")
    [found] = [each for each in operators_in(k.kernels) if each.kernel == "SwiGluQuant"]
    assert "torch.cat([gate, up], dim=-1)" in found.snippet
