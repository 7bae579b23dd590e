"""The family that a kernel type's name suggests, where the table of kernel types lacks it."""

from __future__ import annotations

from pytest_fusionscope.base.vocabulary import OpFamily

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
