"""A fused operator's name is read as the operators that it lists."""

import pytest

from pytest_fusionscope.catalogue.name_parts import mentions, operators_in, parts_of
from pytest_fusionscope.catalogue.operators import ENTRIES, stem


@pytest.mark.parametrize(
    ("op", "parts"),
    [
        ("InplaceAddRmsNorm", "add rmsnorm"),
        ("GeGluV2", "gelu mul"),
        ("GroupNormSwish", "groupnorm silu"),
        ("DequantSwigluQuant", "dequantize silu mul quantize"),
        ("GroupedMatmulSwigluQuant", "groupedmatmul silu mul quantize"),
        ("MatmulAllReduce", "matmul allreduce"),
        ("RotaryMul", "rope"),
        ("AddSilu", "add silu"),
        ("ScaledMaskedSoftmax", ""),
        ("GemmaRmsNorm", ""),
        ("SwiGluGrad", ""),
    ],
)
def test_a_name_has_parts_only_if_it_holds_no_other_word(op, parts):
    assert parts_of(stem(op)) == tuple(parts.split())


def test_any_text_may_mention_an_operator():
    assert operators_in("my_swiglu_kernel") == ("silu", "mul")
    assert operators_in("summary_gamma") == ()
    assert (mentions("apply_rotary_emb", "rope"), mentions("apply_top_k", "rope")) == (True, False)


def test_an_entrys_parts_are_basic_operators():
    listed = {stem(name) for entry in ENTRIES for name in entry.parts.split()}
    assert listed and all(parts_of(name) == (name,) for name in listed)
    assert all(parts_of(stem(entry.extends)) for entry in ENTRIES if entry.extends)
