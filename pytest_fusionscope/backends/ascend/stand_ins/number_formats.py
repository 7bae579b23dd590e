"""The arithmetic that every quantising stand-in shares."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_fusionscope.backends.ascend.stand_ins.registry import not_imitated, require

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BYTE_WIDE = (torch.int8, *FLOAT8)
MX_BLOCK = 32

# A dtype passed for an `int` of a schema arrives as torch's number for it. The vendor's own start at 256.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.int8,  # qint8
    13: torch.uint8,  # quint8
    14: torch.int32,  # qint32
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    291: torch.float8_e5m2,
    292: torch.float8_e4m3fn,
}
_FLOAT4 = 296
_OTHER_FORMATS = {16: "int4", 285: "int4", 290: "hifloat8", _FLOAT4: "FP4", 297: "FP4 E1M2"}
# The magnitudes of FP4 E2M1, in the order of their three bits.
_FLOAT4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dtype_of(code: int | None, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """The dtype that an argument names. None stands for the first of `allowed`."""
    if code is None:
        return allowed[0]
    if code in _OTHER_FORMATS:
        not_imitated(f"{_OTHER_FORMATS[code]} results")
    names = " or ".join(str(dtype) for dtype in allowed)
    require(_DTYPES.get(code) in allowed, f"the result must be {names}, not {_DTYPES.get(code, code)}")
    return _DTYPES[code]


def leave_out(**arguments: object) -> None:
    """Stop at any of `arguments` that is given, as each selects a mode that is not imitated."""
    for name, value in arguments.items():
        if value is not None:
            not_imitated(f"the mode that `{name}` selects")


def unwritten(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A result that the device allocates and leaves as it was. NaN shows up code that reads it."""
    return like.new_full(tuple(shape), torch.nan if dtype.is_floating_point else 0, dtype=dtype)


def largest(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest even value of `dtype`, and stop at its ends."""
    if dtype.is_floating_point:
        return values.clamp(-largest(dtype), largest(dtype)).to(dtype)
    # fp32 rounds the largest int32 up, and the cast would then wrap around.
    wide = values.double() if dtype == torch.int32 else values
    return wide.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor.float()


def plus(values: Tensor, term: Tensor | None) -> Tensor:
    return values if term is None else values + term.float()


def quantise_rows(values: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Each row stretched to fill `dtype`, and the factor that restores it."""
    scale = values.abs().amax(-1, keepdim=True) / largest(dtype)
    return saturate(torch.where(scale == 0, 0.0, values / scale), dtype), scale.squeeze(-1)


def quantise_blocks(
    values: Tensor, dst_type: int, round_mode: str, scale_alg: int, axis: int = -1, block: int = MX_BLOCK
) -> tuple[Tensor, Tensor]:
    """The MX formats: each block along `axis` shares a power of two, stored as its exponent plus 127."""
    require(-values.dim() <= axis < values.dim(), f"axis {axis} is out of range")
    require(scale_alg in (0, 1), "scale_alg must be 0 or 1")
    if dst_type == _FLOAT4:
        require(scale_alg == 0, "FP4 needs scale_alg=0")
        require(values.shape[-1] % 2 == 0, "FP4 is packed in pairs, so the last dimension must be even")
        require(round_mode in ("rint", "floor", "round"), "round_mode must be rint, floor or round")
        if round_mode != "rint":
            not_imitated(f"round_mode={round_mode!r}")
        limit = _FLOAT4_VALUES[-1]
    else:
        require(round_mode == "rint", "FP8 needs round_mode='rint'")
        limit = largest(dtype_of(dst_type, FLOAT8))

    axis %= values.dim()
    length = values.shape[axis]
    # Exponents are stored in pairs, so the axis is padded to an even number of blocks.
    blocks = pad(values.movedim(axis, -1), (0, -length % (2 * block))).unflatten(-1, (-1, block))
    peak = blocks.abs().amax(-1, keepdim=True)
    exponent = _shared_exponent(peak, limit, round_up=scale_alg == 1)
    scaled = torch.where(peak.isfinite(), blocks * torch.exp2(-exponent), 0.0)
    scaled = scaled.flatten(-2)[..., :length].movedim(-1, axis)
    stored = torch.where(peak.isfinite(), exponent + 127, 255).to(torch.uint8)
    stored = stored.squeeze(-1).unflatten(-1, (-1, 2)).movedim(-2, axis)
    if dst_type == _FLOAT4:
        return _pack_float4(scaled), stored
    return saturate(scaled, _DTYPES[dst_type]), stored


def _shared_exponent(peak: Tensor, limit: float, round_up: bool) -> Tensor:
    """Rounded up, the block always fits under `limit`. The OCP rule rounds down, and may clip the peak."""
    # In fp32 the logarithm of a value just under a power of two rounds to a whole number.
    peak = peak.double()
    if round_up:
        exponent = torch.log2(peak / limit).ceil()
    else:
        exponent = torch.log2(peak).floor() - (int(limit).bit_length() - 1)
    return exponent.clamp(-127, 127).float()


def _pack_float4(values: Tensor) -> Tensor:
    """Two values to a byte, the first in the low half."""
    size = values.abs()
    code = torch.zeros_like(values, dtype=torch.uint8)
    for upper in range(1, len(_FLOAT4_VALUES)):
        midpoint = (_FLOAT4_VALUES[upper - 1] + _FLOAT4_VALUES[upper]) / 2
        # A tie goes to the even code.
        code += size >= midpoint if upper % 2 == 0 else size > midpoint
    code += 8 * values.signbit().to(torch.uint8)
    return code[..., 0::2] + 16 * code[..., 1::2]
