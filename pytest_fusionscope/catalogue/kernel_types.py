"""The vocabulary of operators. Each name stands here once, with all that other modules know it by."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily


class Entry(NamedTuple):
    """Lists of names are separated by spaces."""

    # A kernel type. It is matched without case, version suffix or `Inplace` prefix.
    name: str
    # Other kernel types for the same operator, and those that take a number for its second operand.
    spellings: str = ""
    with_a_number: str = ""
    # The operator that the device turns into this one for certain arguments.
    special_case_of: str | None = None
    # The operator that every pattern takes it for, as it differs only in a detail.
    counts_as: str | None = None
    # The operator that it is with one more, optional, stage. So it also replaces what that one does.
    extends: str | None = None
    # The operators that it computes, in order, where its name does not list them.
    parts: str = ""
    # A word that it shares with its like in the built-in patterns.
    group: str | None = None
    # For arithmetic, the patterns' word for it with two tensors, and with a tensor and a number.
    arithmetic: tuple[str, str] | None = None
    # What a recording is aligned by, if not its name, and the names of calls that are aligned with it.
    kind: str | None = None
    calls: str = ""

    @property
    def kernel_types(self) -> list[str]:
        return [self.name, *self.spellings.split(), *self.with_a_number.split()]


def _each(names: str, *, group: str | None = None, kind: str | None = None) -> list[Entry]:
    return [Entry(name, group=group, kind=kind) for name in names.split()]


_SUM, _DIFFERENCE = ("sum", "shift"), ("difference", "offset")

# A `Grad` falls in its forward's family.
LISTED = {
    OpFamily.ATTENTION: _each(
        """FlashAttentionScore PromptFlashAttention IncreFlashAttention FusedInferAttentionScore
        RINGMLAPrefillBF16Kernel RecurrentGatedDeltaRule ChunkGatedDeltaRule"""
    ),
    OpFamily.MATMUL: [
        Entry("MatMul", "Mm Addmm", group="plain_matmul", calls="linear groupedmm"),
        Entry("Gemm", group="plain_matmul"),
        Entry("BatchMatMul", "Bmm", group="batch_matmul"),
        Entry("Baddbmm", group="batch_matmul"),
        Entry("QuantBatchMatmul", extends="MatMul"),
        *_each(
            """TransposeBatchMatMul GroupedMatmul WeightQuantBatchMatmul FusedMatMul FFN
            GroupedMatmulSwigluQuant GroupedMatmulAdd GroupedMatmulFinalizeRouting"""
        ),
    ],
    OpFamily.CONV: _each(
        "Conv2D Conv3D DepthwiseConv2D QuantConv2D ExtendConv2D DeformableConv2d Convolution"
    ),
    OpFamily.NORM: [
        Entry("GemmaRmsNorm", counts_as="RmsNorm"),
        Entry("AddRmsNormBias", extends="AddRmsNorm"),
        Entry("BatchNorm", calls="batchnormlegit batchnormlegitnotraining"),
        Entry("BNInfer", "BNInference", counts_as="BatchNorm", kind="batchnorm"),
        Entry("BNTrainingUpdate", kind="batchnorm"),
        Entry("LayerNormXBackprop", kind="layernormgrad", calls="layernormxgrad"),
        *_each(
            """RmsNorm LayerNorm AdaLayerNorm GroupNorm InstanceNorm DeepNorm BNTrainingReduce
            LayerNormBetaGammaBackprop AddRmsNorm AddRmsNormCast AddRmsNormQuant
            AddRmsNormDynamicQuant AddRmsNormDynamicMxQuant RmsNormQuant AddLayerNorm AddLayerNormQuant
            GroupNormSilu GroupNormSwish"""
        ),
    ],
    OpFamily.ROPE: [
        Entry("Rope", "Rotary RotaryMul RotaryPositionEmbedding"),
        Entry("RopeWithSinCosCache", kind="mrope"),
        *_each("ApplyRotaryPosEmb InterleaveRope _triton_rope"),
    ],
    OpFamily.ACTIVATION: [
        *_each("Relu LeakyRelu PRelu", group="any_relu"),
        Entry("Relu6", counts_as="Relu"),
        Entry("Silu", "Swish"),
        Entry("SwiGlu", parts="Silu Mul"),
        Entry("GeGlu", parts="Gelu Mul"),
        Entry("DequantSwigluQuant", extends="SwiGluQuant"),
        Entry("FastGelu", counts_as="Gelu", parts="Gelu"),
        Entry("QuickGelu", counts_as="Gelu"),
        Entry("Hardtanh", group="clip", kind="clamp"),
        *_each(
            """Elu Selu Celu Gelu Mish Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign LogSigmoid
            Threshold Glu GeluMul SiluMul SwiGluQuant GeluQuant GeluApprox FasterGelu ClippedSwiglu"""
        ),
    ],
    OpFamily.ELEMENTWISE: [
        Entry("Add", with_a_number="Adds", arithmetic=_SUM),
        Entry("BiasAdd", "Bias", counts_as="Add", parts="Add"),
        Entry("Axpy", arithmetic=_SUM, kind="add"),
        Entry("AssignAdd", arithmetic=_SUM, kind="add"),
        Entry("Sub", with_a_number="Subs", arithmetic=_DIFFERENCE),
        Entry("Rsub", arithmetic=_DIFFERENCE, kind="sub", calls="rsubs"),
        Entry("Mul", with_a_number="Muls", arithmetic=("product", "scale")),
        Entry("Div", "RealDiv", "Divs", arithmetic=("quotient", "scale"), calls="truedivide"),
        Entry("FloorDivide", "FloorDiv", calls="floordivides"),
        Entry("Pow", "Power", "Pows"),
        Entry("Square", special_case_of="Pow", kind="pow"),
        *_each("Maximum Minimum", group="clip"),
        Entry("Clamp", "Clip ClipByValue", group="clip"),
        *_each("ClampMin ClampMax", group="clip", kind="clamp"),
        Entry("Equal", kind="eq"),
        Entry("NotEqual", kind="ne"),
        Entry("Less", group="compare", kind="lt"),
        Entry("LessEqual", group="compare", kind="le"),
        Entry("Greater", group="compare", kind="gt"),
        Entry("GreaterEqual", group="compare", kind="ge"),
        *_each("LogicalAnd BitwiseAnd", kind="and"),
        *_each("LogicalOr BitwiseOr", kind="or"),
        *_each("LogicalNot BitwiseNot Invert", kind="not"),
        Entry("Select", "Where", kind="where", calls="swhere"),
        Entry("MaskedFill", group="select"),
        Entry("DropOut", calls="dropoutgrad"),
        Entry("DropOutDoMask", group="dropout", kind="dropout"),
        Entry("Cast", calls="dtypecast dtypecastgrad"),
        *_each(
            """AddN Addcmul Addcdiv DivNoNan FloorMod Mod Neg Abs Sign SquaredDifference Sqrt Rsqrt
            Reciprocal Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Atan Floor Ceil Round Rint Trunc Lerp
            IsFinite IsNan IsInf NanToNum BitwiseXor Tril Triu Trilu Atan2 MulNoNan Assign Modulate Sinh
            Cosh Asin Acos Log2 Log10 Exp2 Xlogy TruncateDiv LogicalXor"""
        ),
    ],
    OpFamily.QUANTISE: [
        Entry("Quantize", "Quant", group="static_quant", kind="quantize"),
        Entry("AscendQuant", parts="Quantize", group="static_quant", kind="quantize"),
        Entry("Dequantize", "Dequant"),
        Entry("AscendDequant", parts="Dequantize"),
        Entry("AscendAntiQuant", kind="antiquant"),
        *_each("DynamicQuant DynamicMxQuant DynamicBlockQuant"),
    ],
    OpFamily.LAYOUT: [
        Entry("Reverse", kind="flip"),
        Entry("Copy", counts_as="TensorMove", calls="contiguous clone tocopy"),
        *_each("TransData Transpose TensorMove Identity DepthToSpace SpaceToDepth"),
    ],
    OpFamily.SLICE: _each("Slice StridedSlice AsStrided Split SplitV SplitVD Unpack"),
    OpFamily.ASSEMBLE: [
        Entry("Concat", kind="cat"),
        Entry("ConcatDV2", group="concat"),
        Entry("Pack", group="concat", kind="cat", calls="stack"),
        Entry("Tile", kind="repeat"),
        Entry("Pad", calls="constantpadnd"),
        *_each("BroadcastTo MirrorPad Expand ChunkCat"),
    ],
    OpFamily.FILL: [
        Entry("ZerosLike", kind="zeros", calls="zero newzeros"),
        Entry("OnesLike", kind="fill", calls="one ones newones"),
        Entry("Fill", "Fills", calls="full fulllike newfull"),
        Entry("Range", kind="arange"),
    ],
    OpFamily.REDUCTION: [
        Entry("ReduceMean", kind="mean"),
        Entry("ReduceSum", kind="sum"),
        Entry("ReduceMax", kind="max", calls="amax"),
        Entry("ReduceMin", kind="min", calls="amin"),
        Entry("ArgMaxWithValue", kind="max", calls="maxdim"),
        Entry("ArgMinWithValue", kind="min", calls="mindim"),
        Entry("ReduceVar", kind="var", calls="varmean varcorrection"),
        Entry("ReduceStd", kind="var", calls="std"),
        Entry("ReduceStdWithMean", kind="var"),
        Entry("LpNorm", kind="norm", calls="linalgvectornorm"),
        Entry("ReduceAny", kind="any"),
        Entry("ReduceAll", kind="all"),
        *_each(
            """ReduceProd ReduceMeanVariance SquareSum LpNormReduce LpNormUpdate ArgMax ArgMin SquareSumAll
            GroupedBiasAddGrad"""
        ),
    ],
    OpFamily.SOFTMAX: [Entry("Softmax", calls="safesoftmax"), *_each("LogSoftmax ScaledMaskedSoftmax")],
    OpFamily.POOL: _each("MaxPool AvgPool MaxPoolWithArgmax AdaptiveAvgPool2d AdaptiveAvgPool3d Pooling"),
    OpFamily.GATHER: [
        *_each("Gather GatherElements IndexSelect Embedding", kind="gather"),
        *_each("GatherNd Index EmbeddingBag RepeatInterleave PagedCacheLoadNdKernel"),
    ],
    OpFamily.SCATTER: [
        Entry("Scatter", calls="scatteradd indexcopy"),
        *_each("ScatterUpdate ScatterElements", kind="scatter"),
        Entry("IndexPut", calls="indexputimpl"),
        Entry("ReshapeAndCacheNdKernel", kind="reshapeandcache"),
        *_each("ScatterNdUpdate IndexAdd ViewCopy ScatterPaKvCache"),
    ],
    OpFamily.FUSED_COMMUNICATION: [
        Entry("MatmulAllReduce", calls="mmallreducebase quantmatmulallreduce weightquantmatmulallreduce"),
        Entry("MegaMoe", parts="GroupedMatmul"),
        Entry("AllGatherMatmul", calls="allgatherbasemm allgatherquantmm"),
        Entry("MatmulReduceScatter", calls="mmreducescatterbase quantmmreducescatter"),
        *_each(
            """MatmulAllReduceAddRmsNorm AlltoAllvGroupedMatMul GroupedMatMulAlltoAllv
            AlltoAllAllGatherBatchMatMul BatchMatMulReduceScatterAlltoAll MoeDistributeDispatch
            MoeDistributeCombine MoeDistributeCombineAddRmsNorm DispatchFFNCombine AttentionToFFN
            FFNToAttention"""
        ),
    ],
    OpFamily.FUSED: [
        *_each("RopeQuantKvcache DequantRopeQuantKvcache", kind="ropequantkvcache"),
        *_each(
            """KvRmsNormRopeCache MlaProlog ApplyAdamW ApplyAdam AutomaticBufferFusionOp AscBackend
            FusedAscBackend"""
        ),
    ],
    OpFamily.OTHER: [
        # The capital K hides their versions from `stem`.
        Entry("TopK", "TopKD TopKV2 TopKV3"),
        Entry("NLLLoss", calls="nlllossforward"),
        *_each(
            """AttentionUpdate RingAttentionUpdate LightningIndexer Multinomial Im2col DynamicRNN
            DispatchLayout TransQuantParam NewEmptyStrided MemSet AtomicAddrClean Sort NonZero Cumsum
            EmbeddingDense OneHot"""
        ),
    ],
}
# Their family is their forward's, or that which a naming rule gives.
UNLISTED = (
    Entry("ReluGrad", calls="thresholdgrad"),
    Entry("SiluGrad", "SwishGrad"),
    Entry("SoftmaxGrad", calls="softmaxgraddata"),
    Entry("LogSoftmaxGrad", calls="logsoftmaxgraddata"),
    Entry("RopeGrad", "RotaryMulGrad RotaryPositionEmbeddingGrad"),
    *_each("QuantPerChannel QuantPerTensor", group="static_quant"),
    Entry("ApplyTopKTopP", kind="topktopp"),
)
