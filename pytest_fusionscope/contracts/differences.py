"""How far one array is from another, in the dtype that they end in."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from pytest_fusionscope.contracts.references import Array


@dataclass(frozen=True)
class Difference:
    """One output on one input case. `index` is the element with the worst ULP error."""

    case: str
    output: int
    # "output 0", "input 1 after the call" or "gradient of input 0".
    subject: str
    differing_share: float
    peak_error: float
    worst_ulp: float
    index: tuple[int, ...]
    got: float
    expected: float
    inputs: tuple[Array, ...] = field(repr=False)
    shape: tuple[int, ...] = field(repr=False)

    def __str__(self) -> str:
        first = self.inputs[0]
        alike = first.shape == self.shape and first.dtype.kind != "c"
        source = f", from input {float(first[self.index]):.9g}" if alike else ""
        return (
            f"case {self.case!r}, {self.subject}: "
            f"{self.differing_share:.2%} of elements differ, by up to "
            f"{self.peak_error:.3g} of the peak; worst {self.worst_ulp:g} ULP at {list(self.index)}: "
            f"got {self.got:.9g}, expected {self.expected:.9g}{source}"
        )


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).view(f"u{values.dtype.itemsize}")


def _ulps_apart(one: Array, other: Array) -> Array:
    """Floats of one sign are ordered as their bits are."""
    if one.dtype.kind in "iub":
        return np.asarray(np.abs(one.astype(np.float64) - other.astype(np.float64)))
    sign = np.uint64(1 << (8 * one.dtype.itemsize - 1))
    a, b = (_bits(values).astype(np.uint64) for values in (one, other))
    size_a, size_b = a & ~sign, b & ~sign
    apart = np.where((a ^ b) & sign, size_a + size_b, np.maximum(size_a, size_b) - np.minimum(size_a, size_b))
    return apart.astype(np.float64)


def difference(
    case: str, output: int, subject: str, got: Array, expected: Array, inputs: tuple[Array, ...]
) -> Difference:
    wide, wanted = got.astype(np.float64), expected.astype(np.float64)
    both_nan = np.isnan(wide) & np.isnan(wanted)
    same = (wide == wanted) | both_nan
    broken = ~same & ~(np.isfinite(wide) & np.isfinite(wanted))
    with np.errstate(invalid="ignore"):
        error = np.where(same, 0.0, np.where(broken, np.inf, np.abs(wide - wanted)))
    ulps = np.where(same, 0.0, np.where(broken, np.inf, _ulps_apart(got, expected)))
    differs = (_bits(got) != _bits(expected)) & ~both_nan
    # The half makes a zero of the wrong sign the worst element when nothing else differs.
    index = tuple(map(int, np.unravel_index((ulps + differs / 2).argmax(), ulps.shape)))
    peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
    peak_error = float(error.max() / peak) if peak else float("inf") if error.any() else 0.0
    figures = float(differs.mean()), peak_error, float(ulps[index])
    return Difference(
        case, output, subject, *figures, index, float(wide[index]), float(wanted[index]), inputs, got.shape
    )


def whereabouts(got: Array, expected: Array, wrong: Array, errors: Array) -> str:
    """Which elements are wrong, and what they have in common."""
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    spans = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(n for n in range(wrong.ndim) if n != axis)))
        spans.append(f"{hit[0]}:{hit[-1] + 1}" if len(hit) and hit[-1] - hit[0] + 1 < size else ":")
    region = f", all in [{', '.join(spans)}]" if set(spans) != {":"} else ""
    return (
        f"{int(wrong.sum()):,} of the {list(wrong.shape)} elements are wrong{region}"
        f"{_likeness(got[wrong].astype(np.float64), expected[wrong].astype(np.float64))}; "
        f"at {list(index)} got {float(got[index]):.9g}, expected {float(expected[index]):.9g}"
    )


def _likeness(got: Array, expected: Array) -> str:
    if not np.isfinite(got).all():
        return f", and {int((~np.isfinite(got)).sum()):,} of them are not finite"
    if not got.any():
        return ", and they are all zero"
    if got.size < 8 or not np.isfinite(expected).all() or not expected.any():
        return ""
    factor = got @ expected / (expected @ expected)
    explains = np.linalg.norm(got - factor * expected) < np.linalg.norm(got - expected) / 4
    return f", by a common factor of {factor:.4g}" if explains else ""


@dataclass(frozen=True)
class NumericsReport:
    """The worst of each figure over the given or built-in cases; `cases` has them one by one."""

    cases: tuple[Difference, ...]
    derived: tuple[Difference, ...] = ()
    # Derived cases on which the kernel raised, and those that could not be checked, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def differing_share(self) -> float:
        return max((each.differing_share for each in self.cases), default=0.0)

    @property
    def peak_error(self) -> float:
        return max((each.peak_error for each in self.cases), default=0.0)

    @property
    def worst(self) -> Difference:
        return max(self.cases, key=lambda each: (each.worst_ulp, each.differing_share))

    @property
    def worst_ulp(self) -> float:
        return self.worst.worst_ulp

    def __str__(self) -> str:
        checked = len({each.case for each in self.derived})
        return "\n".join(
            [
                *map(str, self.cases),
                *([f"{checked} derived cases were checked too"] if checked else []),
                *(f"refused {name!r}: {reason}" for name, reason in self.refused.items()),
                *(f"skipped {name!r}: {reason}" for name, reason in self.skipped.items()),
                *self.notes,
            ]
        )
