"""Hypothesis strategies for made-up kernels."""

from hypothesis import strategies as st

from made_up import cube
from support import X, vec

SHAPES = st.sampled_from([X, "64,32"])
OPS = [
    "Add",
    "Mul",
    "Cast",
    "Relu",
    "Sigmoid",
    "RmsNorm",
    "RotaryMul",
    "Slice",
    "ReduceMean",
    "MatMul",
    "IncreFlashAttention",
]


@st.composite
def kernels(draw):
    op, inputs = draw(st.sampled_from(OPS)), ";".join(draw(st.lists(SHAPES, min_size=1, max_size=2)))
    maker = cube if op in ("MatMul", "IncreFlashAttention") else vec
    return maker(
        op, draw(st.integers(1, 90)), inputs, draw(SHAPES), load=draw(st.sampled_from([0.05, 0.5, 1.0]))
    )
