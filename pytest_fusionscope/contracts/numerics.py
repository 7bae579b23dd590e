"""The `fusion_numerics` fixture."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.differences import Difference, NumericsReport, difference
from pytest_fusionscope.contracts.hazard_inputs import PATTERNS, Draw, NumericPattern
from pytest_fusionscope.contracts.references import Array

Kernel = Callable[..., Any]
_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class _Trial:
    """A pattern's cases, and the way to run a kernel or the reference on them."""

    def __init__(
        self,
        pattern: str,
        *,
        dtype: Any = "float32",
        device: str | None = None,
        seed: int = 0,
        weight: bool = False,
        inputs: Sequence[Any] | None = None,
        **parameters: Any,
    ) -> None:
        self._pattern, self._device, self._parameters = _pattern(pattern), device, parameters
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        if name not in _DTYPES:
            raise FusionscopeError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
        self._dtype = np.dtype(_DTYPES[name])
        self.cases = list(self._pattern.cases(Draw(np.random.default_rng(seed), self._dtype, weight)))
        if inputs is not None:
            self.cases = [("your inputs", tuple(map(_to_numpy, inputs)))]

    def run(self, kernel: Kernel, inputs: tuple[Array, ...]) -> list[Array]:
        # Copies, so that a kernel that works in place cannot change what the reference sees.
        arguments = [_to_torch(each, self._device) if self._device else each.copy() for each in inputs]
        with np.errstate(all="ignore"):
            result = kernel(*arguments)
        if result is None:
            raise AssertionError("the kernel returned None; it must return its output, or a tuple of them")
        return [_to_numpy(each) for each in (result if isinstance(result, tuple | list) else [result])]

    def reference(self, inputs: tuple[Array, ...], *, bitwise: bool) -> list[Array]:
        def store(values: Array) -> Array:
            return values.astype(self._dtype).astype(np.float32) if bitwise else values

        with np.errstate(all="ignore"):
            wide = [each.astype(np.float32 if bitwise else np.float64) for each in inputs]
            result = self._pattern.reference(store, *wide, **self._parameters)
            mixed = self._pattern.promotes and len({each.dtype for each in inputs}) > 1
            return [
                each.astype(np.float32 if mixed or index in self._pattern.fp32_outputs else self._dtype)
                for index, each in enumerate(result if isinstance(result, tuple) else [result])
            ]

    def report(
        self, kernel: Kernel, expect: Callable[[tuple[Array, ...]], list[Array]], *, bitwise: bool
    ) -> NumericsReport:
        found = (
            each
            for case, inputs in self.cases
            for each in _differences(case, self.run(kernel, inputs), expect(inputs), inputs, bitwise=bitwise)
        )
        return NumericsReport(tuple(found))


def _differences(
    case: str, got: list[Array], expected: list[Array], inputs: tuple[Array, ...], *, bitwise: bool
) -> Iterator[Difference]:
    if len(got) != len(expected):
        raise AssertionError(
            f"case {case!r}: the kernel gave {len(got)} outputs, and {len(expected)} are expected"
        )
    for index, (mine, wanted) in enumerate(zip(got, expected, strict=True)):
        if mine.shape != wanted.shape or (bitwise and mine.dtype != wanted.dtype):
            raise AssertionError(
                f"case {case!r}, output {index}: got {mine.dtype}{list(mine.shape)}, "
                f"expected {wanted.dtype}{list(wanted.shape)}"
            )
        with np.errstate(over="ignore"):
            final = mine.astype(wanted.dtype)
        yield difference(case, index, final, wanted, inputs)


def _pattern(name: str) -> NumericPattern:
    for known, pattern in PATTERNS.items():
        if re.sub(r"[\W_]", "", known).lower() == re.sub(r"[\W_]", "", name).lower():
            return pattern
    raise FusionscopeError(f"no numeric pattern {name!r}; there are {', '.join(PATTERNS)}")


def _to_torch(values: Array, device: str) -> Any:
    import torch

    dtype = getattr(torch, values.dtype.name)
    return torch.from_numpy(values.astype(np.float32) if dtype is torch.bfloat16 else values.copy()).to(
        device, dtype
    )


def _to_numpy(values: Any) -> Array:
    if not hasattr(values, "detach"):
        return np.array(values)
    tensor = values.detach().cpu()
    is_bf16 = str(tensor.dtype) == "torch.bfloat16"
    return np.array(tensor.float().numpy().astype(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy())


class NumericsChecks:
    """Every method takes `dtype`, `device`, `seed`, `inputs` and the pattern's own parameters as keywords."""

    def measure(
        self, kernel: Kernel, pattern: str, *, bitwise: bool = False, **options: Any
    ) -> NumericsReport:
        """Compare without judging."""
        trial = _Trial(pattern, **options)
        return trial.report(kernel, lambda inputs: trial.reference(inputs, bitwise=bitwise), bitwise=bitwise)

    def assert_close(
        self,
        kernel: Kernel,
        pattern: str,
        *,
        peak_error: float | None = None,
        ulp: float | None = None,
        **options: Any,
    ) -> NumericsReport:
        """Against the float64 reference rounded to the final dtype. Each limit that is given must hold."""
        __tracebackhide__ = True
        if peak_error is None and ulp is None:
            raise FusionscopeError("choose a tolerance: peak_error=, ulp=, or both")
        report = self.measure(kernel, pattern, **options)
        over = [
            each
            for each in report.cases
            if (peak_error is not None and not each.peak_error <= peak_error)
            or (ulp is not None and not each.worst_ulp <= ulp)
        ]
        limits = " and ".join(
            [
                *([f"{peak_error:g} of the peak"] if peak_error is not None else []),
                *([f"{ulp:g} ULP"] if ulp is not None else []),
            ]
        )
        return _judged(report, over, f"{pattern} is within {limits}")

    def assert_bitwise(self, kernel: Kernel, pattern: str, **options: Any) -> NumericsReport:
        """Against the unfused reference in the same dtype, rounded wherever it would be stored."""
        __tracebackhide__ = True
        report = self.measure(kernel, pattern, bitwise=True, **options)
        return _judged(
            report,
            [each for each in report.cases if each.differing_share],
            f"{pattern} gives the reference's bits",
        )

    def assert_same_bits(
        self, expected: Kernel, kernel: Kernel, pattern: str, **options: Any
    ) -> NumericsReport:
        """Two of your own callables, such as a fast path off and on, on the pattern's inputs."""
        __tracebackhide__ = True
        trial = _Trial(pattern, **options)
        report = trial.report(kernel, lambda inputs: trial.run(expected, inputs), bitwise=True)
        return _judged(
            report,
            [each for each in report.cases if each.differing_share],
            "both callables give the same bits",
        )


def _judged(report: NumericsReport, failing: Sequence[Difference], claim: str) -> NumericsReport:
    __tracebackhide__ = True
    if failing:
        raise AssertionError("\n".join([f"claim: {claim}", *map(str, failing)]))
    return report
