"""What a kernel should give: a reference's outcome in the inputs' own dtypes, and in float64."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.allowance import nudge
from pytest_fusionscope.contracts.hazard_inputs import PATTERNS, Draw
from pytest_fusionscope.contracts.operands import HALVES, MASK_FILL, Case, Operand, is_real, widened
from pytest_fusionscope.contracts.outcomes import Kernel, Outcome, call
from pytest_fusionscope.contracts.references import GELU_FORMS, Array

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Oracle(Protocol):
    def own(self, case: Case) -> Outcome: ...

    def exact(self, case: Case) -> Outcome: ...

    def constants(self, case: Case, size: int) -> set[float]:
        """The numbers in the reference's code that could stand for this size."""
        return set()


def said(error: Exception) -> str:
    """An exception in one line. A compiler's message ends with its cause."""
    lines = str(error).strip().splitlines()
    shown = lines if len(lines) < 2 else [lines[0], "...", lines[-1].strip()]
    return " ".join([f"{type(error).__name__}:", *shown]).rstrip(":")[:300]


class RivalOracle(Oracle):
    """Another kernel, whose bits are the answer."""

    def __init__(self, rival: Kernel, device: str | None, *, results_only: bool) -> None:
        self._rival, self._device, self._results_only = rival, device, results_only

    def own(self, case: Case) -> Outcome:
        outcome = call(self._rival, case.on(self._device) if self._device else case)
        return replace(outcome, written={}) if self._results_only and outcome.results else outcome

    exact = own


class CallableOracle(Oracle):
    """A user's function. It is tried on `case` at once, to see whether it can serve as a reference."""

    def __init__(self, reference: Kernel, case: Case) -> None:
        self._reference = reference
        self.notes: list[str] = []
        try:
            first, second = self.own(case), self.own(case)
        except Exception as error:
            kind = "torch tensors" if case.main.device else "NumPy arrays"
            raise FusionscopeError(
                f"the reference raised on your inputs, which it gets as {kind}: {said(error)}"
            ) from error
        _check_steady(first.values(case, first.written), second.values(case, first.written))
        # A vendor's operator may refuse float64, and code that reads bits gives other shapes in it.
        self._precision: str | None
        for self._precision in ("float64", "float32", None):
            with suppress(Exception):
                if _shapes(wide := self.exact(case)) == _shapes(first):
                    break
        if not any(each.size for each in first.values(case, [*first.written, *wide.written]).values()):
            raise FusionscopeError(
                "the reference returns no values and changes no input, so there is nothing to compare"
            )
        if self._precision != "float64":
            stand_in = f"its {self._precision} results" if self._precision else "its own results"
            self.notes.append(f"the reference does not run in float64, so {stand_in} were taken as exact")
        if any(each.requires_grad for each in case.operands) and not first.gradients:
            self.notes.append("gradients were not checked: no result of the reference has one")

    def own(self, case: Case) -> Outcome:
        return call(self._reference, case)

    def constants(self, case: Case, size: int) -> set[float]:
        if not case.main.device:
            return set()
        from pytest_fusionscope.contracts.torch_constants import Constants

        constants = Constants(size)

        def watched(*inputs: Any) -> Any:
            with constants:
                return self._reference(*inputs)

        call(watched, case)
        return constants.found

    def exact(self, case: Case) -> Outcome:
        if self._precision is None:
            return self.own(case)
        # Many devices have no float64, and a bad index is only an exception on the CPU.
        device = "cpu" if self._precision == "float64" else None

        def widen(operand: Operand) -> Operand:
            values = operand.values
            if self._precision == "float64" and is_real(values):
                values = widened(values)
            elif values.dtype.name in HALVES:
                values = values.astype(np.float32)
            return replace(operand, values=values, device=operand.device and (device or operand.device))

        def in_torch(*inputs: Any) -> Any:
            from pytest_fusionscope.contracts.torch_widening import Widening

            with Widening(str(self._precision), device):
                return self._reference(*inputs)

        uses_torch = any(each.device for each in case.operands)
        return call(in_torch if uses_torch else self._reference, case.changed(widen))


def _shapes(outcome: Outcome) -> list[tuple[int, ...] | None]:
    return [None if each is None else each.shape for each in outcome.results]


def _check_steady(first: Mapping[str, Array], second: Mapping[str, Array]) -> None:
    """Atomic adds may change the last bits. More than that would pass for the reference's error."""
    for subject, values in first.items():
        again = second.get(subject)
        if again is not None and again.shape == values.shape:
            one, other = widened(values), widened(again)
            slack = nudge(values.real.dtype) if is_real(values) else 0.0
            sizes = np.abs(one[np.abs(one) < MASK_FILL])
            if np.allclose(one, other, slack, slack * sizes.max(initial=0.0), equal_nan=True):
                continue
        raise FusionscopeError(
            f"the reference is random or keeps state: its {subject} differs between two calls. "
            "Pass the random values, such as a dropout mask, or the state, as an input to both functions"
        )


class PatternOracle(Oracle):
    def __init__(self, name: str, dtype: Any, parameters: Mapping[str, Any]) -> None:
        known = {re.sub(r"[\W_]", "", each).lower(): each for each in PATTERNS}
        self.name = known.get(re.sub(r"[\W_]", "", name).lower(), "")
        if not self.name:
            raise FusionscopeError(
                f"no numeric pattern {name!r}; there are {', '.join(PATTERNS)}. "
                "For anything else, pass a function as the reference, with inputs=[...]"
            )
        self.pattern = PATTERNS[self.name]
        spelled = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        if spelled not in DTYPES:
            raise FusionscopeError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        self._dtype = np.dtype(DTYPES[spelled])
        self._check(parameters)
        self._parameters = dict(parameters)
        self._weight = bool(self._parameters.pop("weight", False))

    def _check(self, parameters: Mapping[str, Any]) -> None:
        signature = inspect.signature(self.pattern.reference).parameters.values()
        known = [
            each.name
            for each in signature
            if each.kind is each.KEYWORD_ONLY or (each.name == "weight" and each.default is None)
        ]
        for name in parameters:
            if name not in known:
                raise FusionscopeError(
                    f"{self.name} has no parameter {name!r}; it has {', '.join(known) or 'none'}"
                )
        if parameters.get("form", "erf") not in GELU_FORMS:
            raise FusionscopeError(f"form must be one of {', '.join(GELU_FORMS)}, not {parameters['form']!r}")

    def cases(self, seed: int) -> list[Case]:
        draw = Draw(np.random.default_rng(seed), self._dtype, self._weight)
        return [Case.of(name, inputs) for name, inputs in self.pattern.cases(draw)]

    def own(self, case: Case) -> Outcome:
        """In fp32, rounded wherever an unfused kernel would store."""
        results = self._run(case, np.float32, lambda values: values.astype(self._dtype).astype(np.float32))
        mixed = self.pattern.promotes and len({each.values.dtype for each in case.operands}) > 1
        with np.errstate(all="ignore"):
            return Outcome(
                [
                    each.astype(np.float32 if mixed or n in self.pattern.fp32_outputs else self._dtype)
                    for n, each in enumerate(results)
                ]
            )

    def exact(self, case: Case) -> Outcome:
        return Outcome(list(self._run(case, np.float64, lambda values: values)))

    def _run(self, case: Case, dtype: Any, store: Kernel) -> tuple[Array, ...]:
        inputs = case.filled(lambda each: each.values.astype(dtype))
        with np.errstate(all="ignore"):
            result = self.pattern.reference(store, *inputs, **self._parameters)
        return result if isinstance(result, tuple) else (result,)
