"""Plain-PyTorch stand-ins for the vendor's fused operators. docs/operators.md describes them.

Importing this package defines them all, as `torch.ops.npu.<name>`.

A result that the operator leaves unwritten is filled with NaN. Memory layout is not checked. Where the
wheel's shape function and the vendor's C++ disagree, a stand-in follows the C++. Where the vendor's sources
disagree or are silent about values, we chose so:

- `npu_fusion_attention` adds `pse` before the scale, as the manual's formula and CANN's do; the manual's
  example adds it after. A gradient for `pse` raises, since CANN's manual says that none is computed.
- `npu_fused_infer_attention_score` adds `pse_shift` after the scale, as CANN's kernels do. A wholly masked
  row is zero with `inner_precise=2`, and otherwise the mean of the values.
- `npu_cross_entropy_loss` ignores a target of -100, by the manual's formula and against its text.
- `npu_swiglu_quant` returns 127 over the row's largest value, the reciprocal of the other quantisers'
  scale, as CANN's kernel and the vendor's test do.
- `npu_dequant_swiglu_quant` divides by its static scale, as the vendor's test does; the manual multiplies.
- A gated `npu_ffn` activates the second half, and its GELU is the tanh form, as in CANN's kernel.
- Of two FP4 numbers in a byte, the first is in the low half. No source says.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
