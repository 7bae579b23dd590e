"""The pattern catalogue. Within a kind, an earlier pattern wins.

Beside operators and families, two words describe operands: `Muls` is a Mul by a scalar, and `BiasAdd`
is an Add of one vector along the last axis.
"""

from __future__ import annotations

from pytest_fusionscope.catalogue.extension_types import Pattern

MIXED_ADD = "an Add takes mixed dtypes: promote both operands as the unfused Add does"
ROUNDING_CAST = "a Cast may be where rounding is meant to happen: keep it, or accept a tolerance"
ON_CHIP = "on-chip capacity is unchecked"
WHOLE_ROW = "a reduction needs its whole row before the next member can start"
SAVED_FOR_BACKWARD = "the backward pass may need an intermediate, whose store then stays"
_RUNNING_MAX = "a softmax needs its running max, or large logits overflow"
_GELU_CONSTANTS = "GELU constants stay fp32"
_VARIANCE = "take the variance about the mean, in fp32: E[x^2]-E[x]^2 cancels"
_BRANCH_DTYPES = "the two branches may bring mixed dtypes into the Add"
_FOLD = "fold BatchNorm into the convolution's weights; at inference that removes it with no new kernel"

_VIEW = "(@slice|@layout|Cast)"
_COPY = "(@layout|Cast)"
_ROOT = "(Rsqrt | Sqrt Reciprocal?)"
_RELU = "(Relu|LeakyRelu|PRelu)"
_QUANTISED = "Cast? @quantise"

PATTERNS = (
    Pattern(
        "LayerNorm",
        f"""Cast? ReduceMean (Sub (Pow|Square|Mul) ReduceMean | SquaredDifference ReduceMean | ReduceVar
            | ReduceStd) Sub? Add {_ROOT} Sub? (Mul|Div) (Cast? Mul (Cast? Add)?)? Cast?""",
        "rejoin",
        "LayerNormV3",
        (_VARIANCE,),
        becomes="LayerNorm",
    ),
    Pattern(
        "RMSNorm",
        f"""Cast? (Pow|Square|Mul) Cast? (ReduceMean | ReduceSum (Mul|Div)) Add {_ROOT} Cast? (Mul|Div)
            Cast{{0,2}} (Add? Cast? Mul Cast?)?""",
        "rejoin",
        "RmsNorm (torch_npu.npu_rms_norm)",
        ("accumulate the mean square in fp32",),
        becomes="RmsNorm",
    ),
    Pattern(
        "BatchNorm",
        f"""Add {_ROOT} (Mul|Div) Mul Sub {_COPY}* Mul {_COPY}* Add
            | Sub Add {_ROOT} (Mul|Div) Mul Add""",
        "rejoin",
        hazards=("a tiny variance magnifies rounding in the scale",),
        becomes="BatchNorm",
    ),
    Pattern(
        "RoPE",
        f"""Mul {_VIEW}{{0,3}} Neg {_VIEW}{{0,2}} Concat {_COPY}? Mul Add Cast?
            | @slice{{0,2}} Neg @slice? Concat {_COPY}? Mul {_COPY}? Mul Add Cast?
            | @slice{{0,2}} Mul @slice? Mul Sub @slice? Mul @slice? Mul Add (Concat|Pack)""",
        "rejoin",
        "RotaryPositionEmbedding (torch_npu.npu_rotary_mul)",
        ("half-split and interleaved rotation are different operators",),
        becomes="RotaryPositionEmbedding",
    ),
    Pattern(
        "SwiGLU",
        f"(Cast|@slice){{0,4}} (Sigmoid Mul | Silu) {_VIEW}{{0,2}} (?!Muls) Mul Cast?",
        "rejoin",
        "SwiGlu (torch_npu.npu_swiglu)",
        ("the ready-made operator wants gate and up packed in one tensor",),
        becomes="SwiGlu",
    ),
    Pattern(
        "GELU",
        """Cast? ((Mul|Div){1,2} Erf Add Mul{1,2}
            | Mul{0,4} (Pow|Mul) Mul{0,2} Add Mul{1,2} Tanh Add Mul{1,2}
            | Muls Sigmoid Mul) Cast?""",
        "rejoin",
        "Gelu or FastGelu",
        (_GELU_CONSTANTS, "the erf, tanh and sigmoid forms give different values"),
        becomes="Gelu",
    ),
    Pattern("Add+norm+quantise", f"Add RmsNorm {_QUANTISED}", operator="AddRmsNormQuant"),
    Pattern("Add+norm+quantise", f"Add LayerNorm {_QUANTISED}", operator="AddLayerNormQuant"),
    Pattern("Add+norm", "Add RmsNorm", operator="AddRmsNorm (torch_npu.npu_add_rms_norm)"),
    Pattern("Add+norm", "Add LayerNorm", operator="AddLayerNorm", hazards=(_VARIANCE,)),
    Pattern("norm+scale+shift", "LayerNorm Add? Mul Add", operator="AdaLayerNorm"),
    Pattern("norm+scale+shift", "(RmsNorm|GroupNorm) Add? Mul Add"),
    Pattern("norm+activation", "GroupNorm Silu", operator="GroupNormSilu"),
    Pattern("norm+quantise", f"AddRmsNorm {_QUANTISED}", operator="AddRmsNormQuant"),
    Pattern("norm+quantise", f"RmsNorm {_QUANTISED}", operator="RmsNormQuant"),
    Pattern("norm+quantise", f"@norm {_QUANTISED}"),
    Pattern("activation+quantise", f"SwiGlu {_QUANTISED}", operator="SwiGluQuant"),
    Pattern("activation+quantise", f"@activation {_QUANTISED}"),
    Pattern(
        "Conv+Add+ReLU",
        f"@conv {_COPY}* BatchNorm {_COPY}* Add {_COPY}* {_RELU}",
        "cube",
        hazards=(_BRANCH_DTYPES,),
        action="fold",
        advice=_FOLD,
    ),
    Pattern(
        "Conv+BN+ReLU",
        f"@conv {_COPY}* BatchNorm {_COPY}* {_RELU}",
        "cube",
        hazards=("a tiny variance makes the folded weights overflow fp16",),
        action="fold",
        advice=_FOLD,
    ),
    Pattern("Conv+BN", f"@conv {_COPY}* BatchNorm", "cube", action="fold", advice=_FOLD),
    Pattern("Conv+Add+ReLU", f"@conv {_COPY}* Add {_COPY}* {_RELU}", "cube", hazards=(_BRANCH_DTYPES,)),
    Pattern("Conv+ReLU", f"@conv {_COPY}* {_RELU}", "cube"),
    Pattern(
        "MatMul+Softmax",
        "@matmul (Mul|Div|Add|Cast|MaskedFill|Select){0,5} @softmax",
        "cube",
        hazards=(_RUNNING_MAX, "if a second MatMul follows, an attention operator replaces all of it"),
    ),
    Pattern("MatMul+LayerNorm", "@matmul (Add|Cast){0,3} LayerNorm", "cube", hazards=(_VARIANCE,)),
    Pattern("MatMul+Add+GELU", "@matmul Add Gelu", "cube", "FusedMatMul", (_GELU_CONSTANTS,)),
    Pattern("MatMul+GELU", "@matmul Gelu", "cube", "FusedMatMul", (_GELU_CONSTANTS,)),
    Pattern("MatMul+SwiGLU", "@matmul SwiGlu", "cube", hazards=("one tile must hold both gate and up",)),
    Pattern("MatMul+Add", "@matmul BiasAdd", "cube", "MatMul with its bias input (torch.addmm)"),
    Pattern("MatMul+Add", "@matmul Add", "cube"),
    Pattern(
        "RoPE table",
        "((Cos|Sin) Mul? Cast?)+",
        "advice",
        action="hoist",
        advice="hoist the Cos and Sin table out of the layer, if positions are the same in every layer",
    ),
    Pattern(
        "layout chain",
        "TransData (@activation|Cast)* TransData | Transpose Transpose",
        "advice",
        action="delete",
        advice="delete the conversion there and back: keep the tensor in one layout",
    ),
)

# Labels a unit that only moves data, whichever rule drew it.
LAYOUT_CHAIN = Pattern("layout chain", f"{_VIEW}{{2,}}")
