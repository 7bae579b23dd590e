"""Programs for the routers, the experts and the sampler, as in spellings.py."""

from programs import SCALAR, t
from spellings import WIDE, X, spelling


@spelling("GroupedMatmulFinalizeRouting")
def _(k, miss, name):
    dtype = "FLOAT16" if miss else "INT8"
    x, weight = t(64, 128, dtype=dtype), t(4, 128, 256, dtype=dtype)
    rows = k("GroupedMatmul", x, weight, to=(64, 256), dtype="FLOAT16")
    k("MoeFinalizeRoutingV2", rows, t(64, dtype="INT32"), to=(8, 256))


@spelling("GroupedMatmulAdd", "MatmulAddFp32")
def _(k, miss, name):
    k.trains()
    if "Grouped" in name:
        gradient = k("GroupedMatmul", t(64, 128), t(128, 256), to=(4, *X))
    else:
        gradient = k.linear(t(64, 128), 256, "MatMulV3")
    k("Add", t(*gradient.shape, dtype="FLOAT16" if miss else WIDE), gradient)


@spelling("GroupedMatmul")
def _(k, miss, name):
    parts = [k.linear(t(rows, rows * 8 if miss else 128), 256) for rows in (10, 30, 24)]
    k("ConcatD", *parts, to=X)


@spelling("MoeGatingTopKSoftmax")
def _(k, miss, name):
    k("TopKV2", k("SoftmaxV2", t(64, 32000 if miss else 128)), to=(64, 8), also=[t(64, 8, dtype="INT32")])


@spelling("MoeGatingTopK")
def _(k, miss, name):
    scores = k("Sigmoid", t(64, 128))
    _, experts = k("TopKV2", k("Add", scores, t(128)), to=(64, 8), also=[t(64, 8, dtype="INT32")])
    chosen = k("GatherElements", scores, experts, to=(64, 8))
    k("RealDiv", chosen, k.reduce("ReduceMax" if miss else "ReduceSum", chosen))


@spelling("MoeTokenPermute", "MoeInitRoutingV3")
def _(k, miss, name):
    if name == "MoeTokenPermute":
        k.trains()
    _, order = k("Sort", t(128, dtype=WIDE), also=[t(128, dtype="INT32")])
    k("GatherV2", t(100 if miss else 64, 256), k("FloorDiv", order, SCALAR), to=(128, 256))


@spelling("MoeTokenUnpermute", "MoeFinalizeRoutingV2", "MoeFinalizeRoutingV2 with an Add")
def _(k, miss, name):
    rows = k("GatherV2", t(5000 if miss else 128, 256), t(128, dtype="INT32"), to=(128, 256))
    weights = t(64, 2, 1, dtype=WIDE if name == "MoeTokenUnpermute" else "FLOAT16")
    total = k("ReduceSum", k("Mul", rows.view(64, 2, 256), weights), to=X)
    if name.endswith("Add"):
        k("Add", total, t(*X))


@spelling("ApplyTopKTopPWithSorted", "TopKTopPSample")
def _(k, miss, name):
    values, order = k("Sort", t(*X), also=[t(*X, dtype="INT32")])
    total = k("Exp" if miss else "Cumsum", k("SoftmaxV2", values))
    kept = k("MaskedFill", values, k("LessEqual", total, t(64, 1), dtype="BOOL"))
    logits = k("ScatterElementsV2", t(*X), order, kept)
    if name == "TopKTopPSample":
        k("MultinomialWithReplacement", k("SoftmaxV2", logits), to=(64, 1), dtype="INT64")
