"""Which kernels a torch call launches, in the words of the pattern language."""

from __future__ import annotations

import ast

_SAME_NAME = """add sub mul neg abs sqrt rsqrt reciprocal exp expm1 log log1p erf sin cos tanh sigmoid
    relu gelu silu softplus mish elu maximum minimum tril triu floor ceil round sign"""
# Method and function names, and nn module classes in lower case without underscores.
KERNEL_WORDS: dict[str, frozenset[str]] = {
    name: frozenset(words.split())
    for names, words in (
        *((name, name) for name in _SAME_NAME.split()),
        ("div truedivide", "div mul"),
        ("pow square", "pow square mul"),
        ("mean", "reducemean"),
        ("sum", "reducesum"),
        ("var std", "@reduction"),
        ("amax max", "reducemax argmaxwithvalue maximum"),
        ("cat concat", "concat"),
        ("stack", "pack"),
        ("where", "select"),
        ("maskedfill", "maskedfill select"),
        ("clamp clip", "clipbyvalue clamp maximum minimum"),
        ("leakyrelu", "leakyrelu"),
        ("softmax logsoftmax", "@softmax"),
        ("matmul mm bmm linear addmm baddbmm einsum", "@matmul"),
        ("conv1d conv2d conv3d", "@conv"),
        ("layernorm", "layernorm"),
        ("rmsnorm npurmsnorm", "rmsnorm"),
        ("npuaddrmsnorm", "addrmsnorm"),
        ("groupnorm", "groupnorm"),
        ("batchnorm batchnorm1d batchnorm2d", "batchnorm"),
        ("npurotarymul", "@rope"),
        ("npuswiglu", "swiglu"),
        ("scaleddotproductattention npufusionattention", "@attention"),
        ("embedding indexselect gather", "@gather"),
        ("maxpool2d avgpool2d", "@pool"),
    )
    for name in names.split()
}
# These launch a kernel only for some arguments: a cast to the same dtype, or dropout at inference, does not.
OPTIONAL_WORDS = {
    **dict.fromkeys(
        ("to", "float", "half", "bfloat16", "type", "typeas", "long", "int", "bool"), frozenset({"cast"})
    ),
    "dropout": frozenset({"dropoutdomask"}),
}
# The callee is not in the file. If it is not a configured activation, its caller does not align.
UNKNOWN_CALL_WORDS = frozenset({"@activation"})
_VIEWS = """view reshape transpose permute squeeze unsqueeze expand expandas viewas flatten unflatten narrow
    contiguous values detach clone t chunk split unbind identity npu"""
VIEWS = frozenset(_VIEWS.split())
PLAIN_VALUES = frozenset(
    {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "item", "len", "isinstance"}
)
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.USub: "neg",
}


def call_key(name: str) -> str:
    return name.lower().replace("_", "")
