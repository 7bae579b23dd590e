"""The family of each kernel type: a table of the common ones, and naming rules for the rest."""

from __future__ import annotations

from pytest_fusionscope.base.vocabulary import OpFamily

# Names are matched without case, version suffix or `Inplace` prefix. A `Grad` falls in its forward's family.
LISTED = {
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
        GeluMul SiluMul SwiGluQuant DequantSwigluQuant GeluQuant GeluApprox FasterGelu ClippedSwiglu""",
    OpFamily.ELEMENTWISE: """Add Adds AddN BiasAdd Axpy Addcmul Addcdiv Sub Subs Rsub Mul Muls Div Divs
        RealDiv DivNoNan FloorDiv FloorMod Mod Neg Abs Sign Pow Pows Power Square SquaredDifference Sqrt Rsqrt
        Reciprocal Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Atan Floor Ceil Round Rint Trunc Maximum Minimum
        ClipByValue Clamp Lerp Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite IsNan IsInf
        NanToNum LogicalAnd LogicalOr LogicalNot BitwiseAnd BitwiseOr BitwiseXor Invert Select Where
        MaskedFill DropOutDoMask DropOut Tril Triu Trilu Cast Atan2 MulNoNan Assign AssignAdd Modulate
        Sinh Cosh Asin Acos Log2 Log10 Exp2 Xlogy TruncateDiv LogicalXor ClampMin ClampMax
        FloorDivide BitwiseNot""",
    OpFamily.QUANTISE: """AscendQuant AscendDequant AscendAntiQuant Quantize Dequantize DynamicQuant
        DynamicMxQuant DynamicBlockQuant""",
    OpFamily.LAYOUT: "TransData Transpose TensorMove Identity Reverse DepthToSpace SpaceToDepth",
    OpFamily.SLICE: "Slice StridedSlice AsStrided Split SplitV SplitVD Unpack",
    OpFamily.ASSEMBLE: "Concat ConcatDV2 Pack BroadcastTo Tile Pad MirrorPad Expand ChunkCat",
    OpFamily.FILL: "ZerosLike OnesLike Fill Fills Range",
    OpFamily.REDUCTION: """ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceAll ReduceAny ReduceStd
        ReduceStdWithMean ReduceVar ReduceMeanVariance SquareSum LpNorm LpNormReduce LpNormUpdate ArgMax
        ArgMin SquareSumAll GroupedBiasAddGrad ArgMaxWithValue ArgMinWithValue""",
    OpFamily.SOFTMAX: "Softmax LogSoftmax ScaledMaskedSoftmax",
    OpFamily.POOL: "MaxPool AvgPool MaxPoolWithArgmax AdaptiveAvgPool2d AdaptiveAvgPool3d Pooling",
    OpFamily.GATHER: """Gather GatherElements GatherNd Index IndexSelect Embedding EmbeddingBag
        RepeatInterleave PagedCacheLoadNdKernel""",
    OpFamily.SCATTER: """Scatter ScatterUpdate ScatterNdUpdate ScatterElements IndexPut IndexAdd ViewCopy
        ScatterPaKvCache ReshapeAndCacheNdKernel""",
    OpFamily.FUSED_COMMUNICATION: """MatmulAllReduce MatmulAllReduceAddRmsNorm AllGatherMatmul
        MatmulReduceScatter AlltoAllvGroupedMatMul GroupedMatMulAlltoAllv AlltoAllAllGatherBatchMatMul
        BatchMatMulReduceScatterAlltoAll MoeDistributeDispatch MoeDistributeCombine
        MoeDistributeCombineAddRmsNorm DispatchFFNCombine AttentionToFFN FFNToAttention""",
    OpFamily.FUSED: """KvRmsNormRopeCache RopeQuantKvcache DequantRopeQuantKvcache MlaProlog ApplyAdamW
        ApplyAdam AutomaticBufferFusionOp AscBackend FusedAscBackend""",
    OpFamily.OTHER: """AttentionUpdate RingAttentionUpdate LightningIndexer Multinomial Im2col DynamicRNN
        DispatchLayout TransQuantParam NewEmptyStrided
        MemSet AtomicAddrClean TopK TopKD Sort NonZero Cumsum NLLLoss EmbeddingDense OneHot""",
}

# Triton and Ascend C kernels keep the name of their function.
CUSTOM_NAME = r"triton|_kernel|^_|^[a-z0-9]+(_[a-z0-9]+)+$"
_COLLECTIVE = r"all_?reduce|reduce_?scatter|all_?gather|all_?to_?all|all2all|(^|_)a2a(_|$)"
# Linear attention: the delta rule and its kin, which run in chunks or as a recurrence.
_LINEAR_ATTENTION = (
    r"delta_?(rule|net)|(^|_)(kda|gla|gdn|rwkv\d?|retention)_.*(verify|_o$|recurrent)|recurrent|chunk_?fwd"
    r"|^_?fwd_(none_)?(diag|kv)|selective_?scan"
)

# Tried in order, on the lower-case name of a type that the table lacks. The walls come first, since
# it is worse to fuse across one than to miss a unit. They stay text, so a gate compiles only what it uses.
NAMING_RULES = (
    (OpFamily.COMMUNICATION, r"^hcom|^hccl|aicpukernel$|aivkernel$"),
    (
        OpFamily.FUSED_COMMUNICATION,
        rf"{_COLLECTIVE}|distribute|deep_?(ep|moe)|mega_?moe|barrier|(^|_)(mc2|lcal|lccl|shmem)"
        r"|(moe|notify|latency|cam).*(dispatch|combine)|dispatch.*(combine|normal)|(send|recv)(v\d)?$",
    ),
    (OpFamily.OTHER, r"attention_?update|(attention|attn)_(mask|states)|merge.*attn|^gen.*mask|metadata$"),
    (
        OpFamily.ATTENTION,
        rf"attention|attn|flash_?(mla|decod)|(^|_)(fmha|mha|sdpa|fa\d?)(_|$)|{_LINEAR_ATTENTION}"
        r"|(^|_|ring|paged|sparse)mla(?!_?(prolog|preproc|po))",
    ),
    (OpFamily.MATMUL, r"matmul|gemm(?!a)|mmad|^(moe)?g?mm(?=[a-z])|moegmm"),
    (OpFamily.CONV, r"conv[23]d|convtranspose"),
    (OpFamily.OTHER, r"^moe|^dsa|genmask|memset|loss(grad)?(v\d)?$"),
    (OpFamily.ROPE, r"^_triton_rope"),
    (
        OpFamily.FUSED,
        rf"{CUSTOM_NAME}|(?<!con)fus(ed|ion)|^foreach|^apply(?!rotary|top)|prolog|preprocess|epilog|compress(?!kernel)"
        r"|indexer|^m?hc(pre|post|sink)|conv1d|norm.*rope|rope.*cache",
    ),
    (OpFamily.POOL, r"(max|avg)pool"),
    (
        OpFamily.OTHER,
        r"top_?[kp]|(?<!with)sort|sample|cumsum|nonzero|random|unique|gating|csr|^embedding.*grad",
    ),
    (OpFamily.GATHER, r"^gather|^unpad"),
    (OpFamily.SCATTER, r"scatter|cache|^store|index(add|put|copy|fill)|viewcopy"),
    (OpFamily.NORM, r"(rms|layer|group|batch|instance|deep)(pre|post)?norm"),
    (OpFamily.ROPE, r"rotary|rope"),
    (OpFamily.SOFTMAX, r"softmax"),
    (OpFamily.ACTIVATION, r"gelu|relu|silu|swish|glu"),
    (OpFamily.QUANTISE, r"quant"),
    (OpFamily.REDUCTION, r"^reduce"),
    (OpFamily.LAYOUT, r"transdata|transpose"),
    (OpFamily.ASSEMBLE, r"^concat"),
)
