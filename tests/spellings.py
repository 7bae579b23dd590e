"""A small program for each ready-made operator. With `miss`, one thing differs and it is not named."""

from programs import SCALAR, t

X, WIDE = (64, 256), "FLOAT"
HEADS = (2, 8, 32, 64)
# By the operator that must be named, and what tells this spelling from its others.
SPELLINGS = {}


def spelling(*names):
    def register(write):
        SPELLINGS.update(dict.fromkeys(names, write))
        return write

    return register


def rms_norm(k, x, mean="ReduceMean"):
    inverse = k("Rsqrt", k("Add", k.reduce(mean, k("Pows", x, SCALAR)), SCALAR))
    return k("Mul", t(x.shape[-1], dtype=x.dtype), k("Mul", x, inverse))


def quantise(k, x, name, miss=False):
    """The quantiser that the operator's name asks for, or with `miss` another."""
    kind = "mx" if "Mx" in name else "dynamic" if "Dynamic" in name or "glu" in name.lower() else "static"
    kind = "dynamic" if name == "AdaLayerNormQuant" else kind
    if miss:
        return k("DynamicBlockQuant", x, dtype="INT8")
    if kind == "static":
        return k("AscendQuantV2", x, t(1), dtype="INT8")
    return k("DynamicMxQuant" if kind == "mx" else "DynamicQuant", x, dtype="INT8")


@spelling("RmsNorm")
def _(k, miss, name):
    x = k("Cast", t(*X), dtype=WIDE)
    k("Cast", rms_norm(k, x, "ReduceMax" if miss else "ReduceMean"), dtype="FLOAT16")


@spelling("RmsNorm by division")
def _(k, miss, name):
    x = t(*X)
    mean = k("Muls", k("ReduceSum", k("Mul", x, x), to=(1, 256) if miss else (64, 1)))
    k("RealDiv", x, k("Sqrt", k("Add", mean, SCALAR)))


@spelling("RmsNorm compiled")
def _(k, miss, name):
    x = k("Cast", t(*X), dtype=WIDE)
    mean = k("Square", x, to=(64, 1), name="Pow_7/SquareReduceMean_7")
    inverse = k("AutomaticBufferFusionOp", mean, SCALAR, name="Add_3Exp_3" if miss else "Add_3Rsqrt_3")
    k("Mul", t(256), k("Mul", x, inverse, dtype="FLOAT16", name="Mul_9Cast_2"))


@spelling("RmsNorm backward")
def _(k, miss, name):
    k.trains()
    incoming, x, inverse = t(*X), t(*X, dtype=WIDE), t(64, 1, dtype=WIDE)
    weighted = k("Mul", incoming, t(256))
    k("ReduceSum", k("Mul", incoming, t(*X)), to=(1, 256))
    weighted = k("Cast", weighted, dtype=WIDE)
    dotted, direct = k("Mul", weighted, x), k("Mul", weighted, inverse)
    total = k.reduce("ReduceSum", dotted)
    cubed = k("Exp" if miss else "Pows", inverse, SCALAR)
    spread = k("RealDiv", k("Mul", k("Muls", total), cubed), SCALAR, to=X)
    k("Cast", k("Add", direct, k("Mul", spread, k("Muls", k("Pows", x, SCALAR)))), dtype="FLOAT16")


@spelling("LayerNormV3")
def _(k, miss, name):
    x = t(*X)
    centred = k("Sub", x, k.reduce("ReduceMax" if miss else "ReduceMean", x))
    root = k("Sqrt", k("Add", k.reduce("ReduceMean", k("Square", centred)), SCALAR))
    k("Add", k("Mul", k("RealDiv", centred, root), t(256)), t(256))


@spelling("RotaryPositionEmbedding", "RotaryPositionEmbedding partial")
def _(k, miss, name):
    whole = t(*HEADS[:3], 128) if "partial" in name else t(*HEADS)
    x = k.half(whole) if "partial" in name else whole
    straight = k("Mul", x, t(1, 1, 32, 64))
    negated = k("Abs" if miss else "Neg", k("Slice", whole, to=(*HEADS[:3], 32)))
    turned = k("ConcatD", negated, k("Slice", whole, to=(*HEADS[:3], 32)), to=HEADS)
    k("Add", straight, k("Mul", turned, t(1, 1, 32, 64)))


@spelling("RotaryPositionEmbedding interleaved")
def _(k, miss, name):
    x = t(*HEADS[:3], 1024 if miss else 64)
    pairs = (*HEADS[:3], x.shape[-1] // 2, 2)
    turned = k("Pack", k("Neg", k.half(x)), k.half(x), to=pairs).view(*x.shape)
    k("Add", k("Mul", x, t(32, x.shape[-1])), k("Mul", turned, t(32, x.shape[-1])))


@spelling("RotaryPositionEmbedding pairwise")
def _(k, miss, name):
    x, cos, sin = t(*HEADS), t(32, 32), t(32, 32)
    real = k("Add" if miss else "Sub", k("Mul", k.half(x), cos), k("Mul", k.half(x), sin))
    k("ConcatD", real, k("Add", k("Mul", k.half(x), sin), k("Mul", k.half(x), cos)), to=HEADS)


@spelling("RotaryPositionEmbedding backward")
def _(k, miss, name):
    k.trains()
    incoming = t(*HEADS)
    by_sin = k("Mul", incoming, t(32, 64))
    halves = []
    for negated in (not miss, False):
        half = k("Neg", k.half(by_sin)) if negated else k.half(by_sin)
        halves.append(k("ViewCopy", k("ZerosLike", t(*HEADS)), half, to=HEADS))
    k("Add", k("Add", *halves), k("Mul", incoming, t(32, 64)))


@spelling("SwiGlu", "GeluMul")
def _(k, miss, name):
    packed = t(64, 768 if miss else 512)
    gate = k("Swish" if name == "SwiGlu" else "Gelu", k("Slice", packed, to=X))
    k("Mul", gate, t(64, 1) if miss else k("Slice", packed, to=X))


@spelling("SwiGlu from a Sigmoid")
def _(k, miss, name):
    gate = t(*X)
    k("Mul", k("Mul", k("Sigmoid", gate), t(64, 1) if miss else gate), t(*X))


@spelling("SwiGlu compiled")
def _(k, miss, name):
    k("AutomaticBufferFusionOp", t(*X), t(*X), name="Swish_4Add_4" if miss else "Swish_4Mul_4")


@spelling("SwiGlu backward")
def _(k, miss, name):
    k.trains()
    incoming = t(*X)
    k("Mul", incoming, t(*X))
    k("ReluGrad" if miss else "SwishGrad", k("Mul", incoming, t(*X)), t(*X))


@spelling("GeGluV2")
def _(k, miss, name):
    k("Mul", k("Gelu", t(*X)), t(256) if miss else t(*X))


@spelling("ClippedSwiglu")
def _(k, miss, name):
    packed = t(64, 512)
    gate = k("ClipByValue", k.half(packed), SCALAR)
    glu = k("Mul", gate, k("Sigmoid", k("Muls", gate)))
    k("Mul", k("Add", k("Abs" if miss else "ClipByValue", k.half(packed), SCALAR), SCALAR), glu)


@spelling("Gelu")
def _(k, miss, name):
    x = t(*X)
    k("Mul", k("Muls", x), k("Add", k("Exp" if miss else "Erf", k("RealDiv", x, SCALAR)), SCALAR))


@spelling("Gelu with a Tanh")
def _(k, miss, name):
    x = t(*X)
    inner = k("Muls", k("Sub" if miss else "Add", x, k("Muls", k("Pows", x, SCALAR))))
    k("Muls", k("Mul", x, k("Add", k("Tanh", inner), SCALAR)))


@spelling("Gelu backward")
def _(k, miss, name):
    k.trains()
    incoming = t(*X)
    gated, halved = k("Mul", incoming, t(*X)), k("Mul", incoming, t(*X))
    inner = k("Muls", k("SigmoidGrad" if miss else "TanhGrad", gated, t(*X)))
    cubic = k("Mul", k("Muls", inner), k("Muls", k("Pows", t(*X), SCALAR)))
    k("Add", k("Add", inner, cubic), k("Muls", halved))


@spelling("FastGelu")
def _(k, miss, name):
    x = t(*X)
    k("Mul", x, k("Sigmoid", x if miss else k("Muls", x)))


@spelling("AddRmsNorm", "AddLayerNorm", "AddRmsNormCast", "DeepNorm", "AddRmsNorm decomposed")
def _(k, miss, name):
    x = k("Muls", t(*X)) if name == "DeepNorm" else t(*X)
    total = k("Add", x, t(256) if miss else t(*X))
    y = (
        rms_norm(k, total)
        if "decomposed" in name
        else k.norm("RmsNorm" if "Rms" in name else "LayerNormV3", total)
    )
    if "Cast" in name:
        k("Cast", y, dtype=WIDE)


@spelling("GemmaRmsNorm")
def _(k, miss, name):
    k("RmsNorm", t(*X), k("Add", t(256), t(256) if miss else SCALAR))


@spelling("AdaLayerNorm", "AdaLayerNormQuant", "Modulate")
def _(k, miss, name):
    x, each = t(2, 64, 256), (2, 64 if miss else 1, 256)
    x = x if name == "Modulate" else k("LayerNormV3", x)
    y = k("Add", k("Mul", x, k("Add", t(*each), SCALAR)), t(*each))
    if "Quant" in name:
        quantise(k, y, name)


@spelling("GroupNormSilu", "GroupNormSwish")
def _(k, miss, name):
    k("Relu" if miss else "Swish", k("GroupNormV2", t(2, 32, 8, 8)))
    if "Swish" in name:
        k.trains()


@spelling("FusedMatMul")
def _(k, miss, name):
    k("Gelu", k.linear(t(64, 128), 256, "MatMulV2", *[t(256)] * miss))


@spelling("MatMulV3")
def _(k, miss, name):
    k("Add", k.linear(t(64, 128), 256, "GroupedMatmul" if miss else "MatMulV2"), t(256))


@spelling("MatMulV3 with alpha")
def _(k, miss, name):
    k("Add", t(*X), k("Muls", k.linear(t(64, 8), 256, "MatMulV2", *[t(256)] * miss)))


@spelling("MatMulV3 packed")
def _(k, miss, name):
    x = t(64, 128)
    k.linear(x, 256)
    k.linear(k("Exp", t(64, 128)) if miss else x, 512)


@spelling("FlashAttentionScore", "FusedInferAttentionScore")
def _(k, miss, name):
    scores = k("Muls", k("BatchMatMulV2", t(16, 32, 64), t(16, 64, 32), to=(16, 32, 32)))
    scores = k("Add", k("Muls", k("Tanh", scores)) if miss else scores, t(32, 32))
    weights = k("Cast", k("SoftmaxV2", k("Cast", scores, dtype=WIDE)), dtype="FLOAT16")
    k("BatchMatMulV2", weights, t(16, 32, 64), to=(16, 32, 64))
    if name == "FlashAttentionScore":
        k.trains()


@spelling("FlashAttentionScore backward")
def _(k, miss, name):
    k.trains()
    saved, incoming = t(16, 32, 32), t(16, 32, 64)
    k("BatchMatMulV2", saved, incoming, to=(16, 32, 64))
    weights = k("BatchMatMulV2", incoming, t(16, 32, 64), to=(16, 32, 32))
    scores = k("Muls", k("TanhGrad" if miss else "SoftmaxGrad", weights, saved))
    k("BatchMatMulV2", t(16, 32, 64), scores, to=(16, 64, 32))
    k("BatchMatMulV2", scores, t(16, 64, 32), to=(16, 32, 64))


@spelling("ScaledMaskedSoftmaxV2")
def _(k, miss, name):
    shape = (2, 4, 32, 40 if miss else 64)
    k("SoftmaxV2", k("MaskedFill", k("Muls", t(*shape)), t(*shape[2:], dtype="BOOL")))


@spelling("CrossEntropyLoss")
def _(k, miss, name):
    k("NLLLoss", k("SoftmaxV2" if miss else "LogSoftmaxV2", t(*X)), t(64, dtype="INT64"), to=())


@spelling("CrossEntropyLoss backward")
def _(k, miss, name):
    k("SoftmaxGrad" if miss else "LogSoftmaxGrad", k("NLLLossGrad", t(*X)), t(*X))


@spelling("ApplyAdamW")
def _(k, miss, name):
    gradient, weight = t(*X), k("Muls", t(*X))
    first = k("Lerp", t(*X), gradient)
    second = k("Addcmul", k("Muls", t(*X)), gradient, gradient)
    root = k("RealDiv", k("Abs" if miss else "Sqrt", second), SCALAR)
    k("Addcdiv", weight, first, k("Add", root, SCALAR))


@spelling("ForeachNorm")
def _(k, miss, name):
    k("Add", SCALAR, k("Pows", k("LpNormV2", t(*X), to=(64,) if miss else ()), SCALAR))
