"""Programs for the quantising operators, as in spellings.py."""

from programs import t
from spellings import WIDE, X, quantise, spelling


@spelling(*(f"{add}RmsNorm{kind}Quant" for add in ("Add", "") for kind in ("", "Dynamic", "DynamicMx")))
@spelling("AddLayerNormQuant", "LayerNormQuant")
def _(k, miss, name):
    x = k("Add", t(*X), t(*X)) if name.startswith("Add") else t(*X)
    quantise(k, k.norm("RmsNorm" if "Rms" in name else "LayerNormV3", x), name, miss)


@spelling("SwiGluQuant")
def _(k, miss, name):
    width = 8192 if miss else 4096
    quantise(k, k("SwiGlu", t(4, 2 * width), to=(4, width)), name)


@spelling("SwigluMxQuant", "GeluQuant")
def _(k, miss, name):
    quantise(k, k("Gelu", t(*X)) if "Gelu" in name else k("SwiGlu", t(64, 512), to=X), name, miss)


@spelling("DequantSwigluQuant")
def _(k, miss, name):
    width = 200
    x = k("Cast", t(64, 2 * width, dtype="INT32"), dtype=WIDE)
    x = k(
        "Mul",
        k("Mul", x, t(2 * width, dtype=WIDE)),
        t(2 * width, dtype=WIDE) if miss else t(64, 1, dtype=WIDE),
    )
    quantise(k, k("SwiGlu", x, to=(64, width)), name)


@spelling("GroupedMatmulSwigluQuant")
def _(k, miss, name):
    packed = k.linear(t(64, 128, dtype="FLOAT16" if miss else "INT8"), 512, "GroupedMatmul", dtype="FLOAT16")
    quantise(k, k("SwiGlu", packed, to=X), name)


@spelling("FusedQuantMatMul")
def _(k, miss, name):
    scales = [t(256, dtype=WIDE), *[t(64, dtype=WIDE)] * (not miss)]
    k("Gelu", k.linear(t(64, 128, dtype="INT8"), 256, "QuantBatchMatmulV3", *scales, dtype="FLOAT16"))


@spelling("QuantBatchMatmulV3")
def _(k, miss, name):
    scales = t(256, dtype=WIDE), t(64, dtype=WIDE)
    y = k.linear(t(64, 128, dtype="INT8"), 256, "QuantBatchMatmulV3", *scales, dtype="FLOAT16")
    k("Add", y, t(*X) if miss else t(256))


@spelling("WeightQuantBatchMatmulV2")
def _(k, miss, name):
    weight = k("Sub", k("Cast", t(256, 128, dtype="INT8"), dtype="FLOAT16"), t(128) if miss else t(256, 1))
    k("MatMulV2", t(64, 128), k("Mul", weight, t(128) if miss else t(256, 1)), to=X)


@spelling("WeightQuantBatchMatmulV2 after AscendAntiQuant")
def _(k, miss, name):
    weight = k("AscendAntiQuantV2", t(128, 256, dtype="INT8"), t(256, dtype=WIDE), dtype="FLOAT16")
    k("MatMulV2", t(64, 256 if miss else 128), weight, to=(64, 128) if miss else X)
