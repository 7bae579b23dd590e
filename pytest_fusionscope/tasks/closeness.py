"""Compare two results by their relative L2 error, where no float64 reference can set the tolerance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

# The relative L2 error that rounding explains, by the narrowest float that the code computes in.
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2, "float8_e4m3fn": 6e-2, "float8_e5m2": 0.12}
# The same for the MX formats, whose numbers have two to four bits of precision.
_MX_TOLERANCE = 0.08


def faults_in(got: Sequence[Any], wanted: Sequence[Any]) -> Iterator[str]:
    """Of the results of quantised code, which computes in bfloat16 at worst."""
    shapes, own_shapes = ([list(each.shape) for each in side] for side in (got, wanted))
    if shapes != own_shapes:
        yield f"the results' shapes are {shapes}, not {own_shapes}"
        return
    pairs = dict(enumerate(zip(got, wanted, strict=True)))
    exponents = [
        at for at, each in enumerate(wanted) if each.dtype == torch.uint8 and each.shape[-1:] == (2,)
    ]
    codes = [at for at, each in enumerate(wanted) if each.itemsize == 1 and at not in exponents]
    if len(exponents) == len(codes) == 1:
        (values, own), (scales, own_scales) = pairs.pop(codes[0]), pairs.pop(exponents[0])
        yield from filter(None, [differs_in_blocks(values, scales, own, own_scales)])
    for number, (result, own) in pairs.items():
        tolerance = max(TOLERANCES["bfloat16"], TOLERANCES.get(str(own.dtype).removeprefix("torch."), 0))
        if text := differs(result, own, tolerance):
            yield f"output {number} {text}"


def differs(got: Any, wanted: Any, tolerance: float) -> str | None:
    """Axes of 1, and leading axes that are merged into rows, do not count."""
    if got.dtype != wanted.dtype:
        return f"is {got.dtype}, not {wanted.dtype}"
    if got.numel() != wanted.numel():
        return f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
    if wanted.dtype == torch.float8_e8m0fnu:
        got, wanted = got.view(torch.uint8), wanted.view(torch.uint8)
    is_quantised = wanted.dtype in (torch.int8, torch.uint8)
    if not (wanted.is_floating_point() or is_quantised):
        return None if torch.equal(got.flatten(), wanted.flatten()) else "holds other numbers"
    got, wanted = got.detach().double().flatten(), wanted.detach().double().flatten()
    if wanted.isnan().any():
        return "cannot be compared, as the code itself gives NaN"
    is_finite = wanted.isfinite()
    if not torch.equal(got[~is_finite], wanted[~is_finite]):
        return "is finite where it should not be"
    error = ((got - wanted)[is_finite].norm() / wanted[is_finite].norm().clamp(min=1e-30)).item()
    if error <= tolerance or (is_quantised and _is_in_the_next_bins(got, wanted, tolerance)):
        return None
    return f"is off by {error:.2g}"


def _is_in_the_next_bins(got: Any, wanted: Any, tolerance: float) -> bool:
    """A value at the edge of a bin may fall into the next.

    That keeps the mean error of the values before rounding, while the L2 error grows as the codes get small.
    """
    steps = (got - wanted).abs()
    return bool(steps.max() <= 1 and steps.sum() <= tolerance * wanted.abs().sum())


def differs_in_blocks(got: Any, got_exponents: Any, wanted: Any, wanted_exponents: Any) -> str | None:
    """MX results, by what they stand for. A rounding may move a block's exponent, and so all its numbers."""
    if (got.dtype, got.numel()) != (wanted.dtype, wanted.numel()):
        return f"y {differs(got, wanted, 0)}"
    text = differs(_widened(got, got_exponents), _widened(wanted, wanted_exponents), _MX_TOLERANCE)
    return text and f"y {text}"


def _widened(values: Any, exponents: Any) -> Any:
    if values.dtype == torch.uint8:  # two FP4 numbers in each byte
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2).long()
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    factors = torch.exp2(exponents.flatten(-2).float() - 127).repeat_interleave(32, dim=-1)
    return values.float() * factors[..., : values.shape[-1]]
