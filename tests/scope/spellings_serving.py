"""Programs for the caches, the collectives and chained MatMuls, as in spellings.py."""

from made_up import collective
from programs import t
from spellings import HEADS, WIDE, X, spelling


@spelling("TransposeBatchMatMul")
def _(k, miss, name):
    x = k("Transpose", t(64, 8, 32), to=(8, 64, 32))
    k(
        "Transpose",
        k("BatchMatMulV2", x, t(8, 32, 16), to=(8, 64, 16)),
        to=(8, 16, 64) if miss else (64, 8, 16),
    )


@spelling("FFN")
def _(k, miss, name):
    k.linear(k("Relu", k.linear(t(64, 128, dtype=WIDE if miss else "FLOAT16"), 512)), 128)


@spelling("ApplyRotaryPosEmb")
def _(k, miss, name):
    for heads, length in ((8, 32), (2, 16 if miss else 32)):
        k("RotaryMul", t(2, heads, length, 64), t(1, 1, length, 64), t(1, 1, length, 64))


@spelling("InterleaveRope")
def _(k, miss, name):
    before, after = ((2, 32, 8, 64), HEADS) if miss else ((*HEADS[:3], 32, 2), (*HEADS[:3], 2, 32))
    k("RotaryMul", k("Transpose", t(*before), to=after).view(*HEADS), t(32, 64), t(32, 64))


@spelling("RopeWithSinCosCache")
def _(k, miss, name):
    rows = k("Exp", t(32, 128)) if miss else k("GatherV2", t(4096, 128), t(32, dtype="INT64"), to=(32, 128))
    cos, sin = k("SplitVD", rows, to=(32, 64), also=[t(32, 64)])
    for heads in (8, 2):
        k("RotaryMul", t(1, 32, heads, 64), cos.view(1, 32, 1, 64), sin.view(1, 32, 1, 64))


def cached(k, x):
    k("ScatterUpdate", t(4096, *x.shape[1:], dtype=x.dtype), t(16, dtype="INT64"), x, to=(4096, *x.shape[1:]))


@spelling("ScatterPaKvCache")
def _(k, miss, name):
    cached(k, t(16, 2, 128))
    cached(k, t(16, 4 if miss else 2, 128))


@spelling("KvRmsNormRopeCache", "MlaPrologV3")
def _(k, miss, name):
    dtype = "BF16" if "Mla" in name else "FLOAT16"
    table = t(16, 1, 1, 64, dtype=dtype)
    packed = t(16, 576)
    if "Mla" in name:
        packed = k.linear(t(16, 7168, dtype=dtype), 1536 + 576)
        query = k.linear(k.norm("RmsNorm", k("Slice", packed, to=(16, 1536))), 4 * 192)
        k("InterleaveRope", k("Slice", query, to=(16, 4, 1, 64)), table, table)
        k(
            "BatchMatMulV2",
            k("AsStrided", query, to=(4, 16, 128)),
            t(4, 128, 512, dtype=dtype),
            to=(4, 16, 512),
        )
    cached(k, k.norm("LayerNormV3" if miss else "RmsNorm", k("Slice", packed, to=(16, 512))))
    cached(k, k("InterleaveRope", k("Slice", packed, to=(16, 1, 1, 64)), table, table).view(16, 64))


@spelling("QkvRmsNormRopeCache")
def _(k, miss, name):
    packed = t(16, 1536)
    for heads in (8, 2):
        part = k("Slice", packed, to=(16, heads, 128))
        normed = part if miss and heads == 8 else k.norm("RmsNorm", part)
        rotated = k("RotaryMul", normed, t(16, 1, 128), t(16, 1, 128))
    cached(k, rotated)
    cached(k, k("Slice", packed, to=(16, 2, 128)))


@spelling("MatmulAllReduce", "MatmulReduceScatter")
def _(k, miss, name):
    k.linear(t(64, 512), 256)
    k.kernels.append(collective(100).but(op="hcom_allReduce_" if "All" in name else "hcom_reduceScatter_"))
    k("Relu", t(7) if miss else t(*X) if "All" in name else t(16, 256))


@spelling("AllGatherMatmul")
def _(k, miss, name):
    k("Relu", t(64 if miss else 16, 512))
    k.kernels.append(collective(100).but(op="hcom_allGather_"))
    k.linear(t(64, 512), 256)
