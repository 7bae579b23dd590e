"""Operator families, and how a kernel's name gives its operator."""

from __future__ import annotations

import re
from functools import lru_cache

from pytest_fusionscope.base.vocabulary import OpFamily

# Names are matched without case, version suffix or `Inplace` prefix. A `Grad` falls in its forward's family.
_OPERATORS = {
    OpFamily.ATTENTION: """FlashAttentionScore PromptFlashAttention IncreFlashAttention
        FusedInferAttentionScore RINGMLAPrefillBF16Kernel RecurrentGatedDeltaRule ChunkGatedDeltaRule""",
    OpFamily.MATMUL: """MatMul BatchMatMul TransposeBatchMatMul Gemm GroupedMatmul QuantBatchMatmul
        WeightQuantBatchMatmul FusedMatMul FFN GroupedMatmulSwigluQuant GroupedMatmulAdd
        GroupedMatmulFinalizeRouting Mm Addmm Bmm Baddbmm""",
    OpFamily.CONV: "Conv2D Conv3D DepthwiseConv2D QuantConv2D ExtendConv2D DeformableConv2d Convolution",
    OpFamily.NORM: """RmsNorm GemmaRmsNorm LayerNorm AdaLayerNorm GroupNorm BatchNorm InstanceNorm DeepNorm
        BNInfer BNInference BNTrainingReduce BNTrainingUpdate LayerNormXBackprop LayerNormBetaGammaBackprop
        AddRmsNorm AddRmsNormBias AddRmsNormCast AddRmsNormQuant AddRmsNormDynamicQuant
        AddRmsNormDynamicMxQuant RmsNormQuant AddLayerNorm AddLayerNormQuant GroupNormSilu GroupNormSwish""",
    OpFamily.ROPE: """RotaryMul RotaryPositionEmbedding ApplyRotaryPosEmb InterleaveRope RopeWithSinCosCache
        AtbRopeKernel _triton_rope Rope""",
    OpFamily.ACTIVATION: """Relu Relu6 LeakyRelu PRelu Elu Selu Celu Gelu FastGelu QuickGelu Swish Silu Mish
        Sigmoid HardSigmoid HardSwish Hardtanh Tanh Softplus Softsign LogSigmoid Threshold Glu SwiGlu GeGlu
        GeluMul SiluMul SwiGluQuant DequantSwigluQuant""",
    OpFamily.ELEMENTWISE: """Add Adds AddN BiasAdd Axpy Addcmul Addcdiv Sub Subs Rsub Mul Muls Div Divs
        RealDiv DivNoNan FloorDiv FloorMod Mod Neg Abs Sign Pow Pows Power Square SquaredDifference Sqrt Rsqrt
        Reciprocal Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Atan Floor Ceil Round Rint Trunc Maximum Minimum
        ClipByValue Clamp Lerp Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite IsNan IsInf
        NanToNum LogicalAnd LogicalOr LogicalNot BitwiseAnd BitwiseOr BitwiseXor Invert Select Where
        MaskedFill DropOutDoMask Tril Triu Cast""",
    OpFamily.QUANTISE: """AscendQuant AscendDequant AscendAntiQuant Quantize Dequantize DynamicQuant
        DynamicMxQuant DynamicBlockQuant""",
    OpFamily.LAYOUT: "TransData Transpose TensorMove Identity",
    OpFamily.SLICE: "Slice StridedSlice AsStrided Split SplitV Unpack",
    OpFamily.ASSEMBLE: "Concat Pack BroadcastTo Tile Pad Expand",
    OpFamily.FILL: "ZerosLike OnesLike Fill Fills Range",
    OpFamily.REDUCTION: """ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceAll ReduceAny ReduceStd
        ReduceStdWithMean ReduceVar ReduceMeanVariance SquareSum LpNorm LpNormReduce LpNormUpdate ArgMax
        ArgMin ArgMaxWithValue ArgMinWithValue""",
    OpFamily.SOFTMAX: "Softmax LogSoftmax ScaledMaskedSoftmax",
    OpFamily.POOL: "MaxPool AvgPool MaxPoolWithArgmax AdaptiveAvgPool2d AdaptiveAvgPool3d Pooling",
    OpFamily.GATHER: "Gather GatherElements GatherNd Index IndexSelect Embedding PagedCacheLoadNdKernel",
    OpFamily.SCATTER: """Scatter ScatterUpdate ScatterNdUpdate ScatterElements IndexPut IndexAdd ViewCopy
        ScatterPaKvCache ReshapeAndCacheNdKernel""",
    OpFamily.FUSED_COMMUNICATION: """MatmulAllReduce MatmulAllReduceAddRmsNorm AllGatherMatmul
        MatmulReduceScatter AlltoAllvGroupedMatMul GroupedMatMulAlltoAllv AlltoAllAllGatherBatchMatMul
        BatchMatMulReduceScatterAlltoAll MoeDistributeDispatch MoeDistributeCombine
        MoeDistributeCombineAddRmsNorm DispatchFFNCombine""",
    OpFamily.FUSED: """KvRmsNormRopeCache RopeQuantKvcache DequantRopeQuantKvcache MlaProlog ApplyAdamW
        ApplyAdam""",
    OpFamily.OTHER: """AttentionUpdate RingAttentionUpdate AttentionToFFN FFNToAttention LightningIndexer
        MemSet AtomicAddrClean TopK TopKD Sort NonZero Cumsum NLLLoss EmbeddingDense OneHot""",
}
# The families that an extension may name.
FAMILY_NAMES = tuple(family for family in OpFamily if family is not OpFamily.UNKNOWN)

CUBE_FAMILIES = frozenset({OpFamily.MATMUL, OpFamily.CONV})
SOFT_ANCHORS = frozenset({OpFamily.NORM, OpFamily.ROPE})
# No unit holds or crosses these.
HARD_ANCHORS = frozenset({OpFamily.ATTENTION, OpFamily.FUSED_COMMUNICATION})
# What a Cube may take without a catalogue pattern (rule 4c).
EPILOGUE_FAMILIES = frozenset({OpFamily.ELEMENTWISE, OpFamily.ACTIVATION, OpFamily.LAYOUT, OpFamily.QUANTISE})
VECTOR_FAMILIES = (
    EPILOGUE_FAMILIES
    | SOFT_ANCHORS
    | {OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL, OpFamily.REDUCTION, OpFamily.SOFTMAX}
)

_ALREADY_FUSED = re.compile(
    r"add(rms|layer)norm|rmsnormquant|groupnorms|swiglu|geglu|gelumul|silumul|ffn$|fusedmatmul|groupedmatmul."
)
# Tried in order on names that the table lacks.
_FAMILY_HINTS = tuple(
    (family, re.compile(expression))
    for family, expression in (
        (OpFamily.COMMUNICATION, r"^hcom|^hccl|aicpukernel$|aivkernel$"),
        (OpFamily.OTHER, r"attention_?update|(attention|attn)_(mask|states)|^moe|^dsa|genmask|memset"),
        (
            OpFamily.ATTENTION,
            r"attention|(^|_|flash|paged)attn|gated_?delta_?rule|^ringmla|(^|_)(fmha|sdpa)(_|$)",
        ),
        (OpFamily.FUSED_COMMUNICATION, r"(matmul|gemm).*(all_?reduce|reduce_?scatter|all_?to_?all)"),
        (OpFamily.FUSED_COMMUNICATION, r"(all_?gather|all_?to_?all).*(matmul|gemm)"),
        (OpFamily.MATMUL, r"matmul|gemm(?!a)|mmad"),
        (OpFamily.CONV, r"conv[23]d"),
        (OpFamily.POOL, r"(max|avg)pool"),
        (OpFamily.FUSED, r"fused|triton|^foreach|_kernel(_\d+)?$|^mla_preprocess"),
    )
)
_VERSION = re.compile(r"(?<=[a-z0-9])(?:V\d+)?(?:(?<![123])D|(?<=V\d)D)?$")
_TACTIC = re.compile(r"(?:BF16|F16|F32)?Tactic$")
_BINARY_NAME = re.compile(r"([A-Z][A-Za-z0-9]*)_(?:[0-9a-f]{32}|(?:ND|NZ)_)")
_TILING_KEY = re.compile(r"(?:_\d+)?_mix_ai[cv]$")
_COUNTED = re.compile(r"(?:trans_)?([A-Za-z][A-Za-z0-9]*?)_?\d+")
_COLLECTIVE = re.compile(r"hcom_[A-Za-z]+_?")
_MISSING = frozenset({"", "N/A", "NULL"})


@lru_cache(maxsize=4096)
def stem(op: str) -> str:
    """`InplaceAddRmsNorm` gives `addrmsnorm`; `ConcatD` and `ConcatV2D` give `concat`."""
    return _VERSION.sub("", _TACTIC.sub("", op)).lower().removeprefix("inplace")


_FAMILY_BY_STEM = {stem(op): family for family, names in _OPERATORS.items() for op in names.split()}


def _listed_family(op: str) -> OpFamily | None:
    name = stem(op)
    # The second form covers names whose case hides the version from `stem`, such as `matmulv2`.
    for form in (name, re.sub(r"(v\d+)?(grad|backward)?(v\d+)?$", "", name)):
        if form in _FAMILY_BY_STEM:
            return _FAMILY_BY_STEM[form]
    return None


@lru_cache(maxsize=4096)
def family_of(op: str) -> OpFamily:
    """The family that the built-in table or a naming rule gives the operator."""
    lowered = op.lower()
    hinted = (family for family, hint in _FAMILY_HINTS if hint.search(lowered))
    return _listed_family(op) or next(hinted, OpFamily.UNKNOWN)


def is_already_fused(op: str, family: OpFamily) -> bool:
    return family in (OpFamily.FUSED, OpFamily.FUSED_COMMUNICATION) or bool(_ALREADY_FUSED.match(stem(op)))


def is_backward(op: str) -> bool:
    return bool(re.search(r"Grad|Backprop|Backward", op))


def operator_of(name: str, recorded_type: str = "") -> str:
    """The operator that a kernel runs: its recorded type, or else what its name says."""
    if recorded_type not in _MISSING and recorded_type != name and not recorded_type.isdigit():
        return recorded_type
    if name != recorded_type:  # MindSpore puts the launching operator before a slash
        name = name.rsplit("/", 1)[-1] or name
    if name.startswith("aclnn") and "_" in name:
        return name.rsplit("_", 1)[-1] or name
    if match := _BINARY_NAME.match(name):
        return match[1]
    if match := _COLLECTIVE.match(name):
        return match[0]
    if name.startswith("atomic_memset"):
        return "MemSet"
    if recorded_type == name or (_listed_family(name) and not re.search(r"V\d\d+$", name)):
        return _TILING_KEY.sub("", name)
    return _without_counter(name) or _TILING_KEY.sub("", name)


def _without_counter(name: str) -> str | None:
    """`Cast66` gives `Cast`, `GatherV282` gives `GatherV2`, `trans_Cast_5` gives `Cast`."""
    match = _COUNTED.fullmatch(name)
    if not match:
        return None
    op = match[1]
    if op.endswith("V") and (versioned := re.search(re.escape(op) + r"\d", name)):
        op = versioned[0]
    # Digits may belong to a custom kernel's name, so only a CamelCase or known operator loses them.
    return op if op[0].isupper() or _listed_family(op) else None
