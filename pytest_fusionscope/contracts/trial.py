"""Runs a kernel on the given cases, and then on the hazards that are derived from one of them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts import large_case, memory, resizing
from pytest_fusionscope.contracts.comparison import Expected, Findings, Standard
from pytest_fusionscope.contracts.differences import Difference, NumericsReport
from pytest_fusionscope.contracts.hazards import FAMILIES, Hazard, Source
from pytest_fusionscope.contracts.operands import Case, same_bits, to_numpy, widened
from pytest_fusionscope.contracts.oracles import Oracle, said
from pytest_fusionscope.contracts.outcomes import Kernel, Outcome, call

# A kernel that brings its device down has not refused anything.
_CRASH = re.compile(
    r"illegal (memory|instruction|address)|misaligned address|device-side assert|launch failure"
    r"|memory access fault|(ai ?core|vector core) (error|exception)",
    re.IGNORECASE,
)


class Trial:
    def __init__(self, kernel: Kernel, oracle: Oracle, standard: Standard, device: str | None) -> None:
        self._kernel, self._oracle, self._standard, self._device = kernel, oracle, standard, device
        self._given: list[Difference] = []
        self._derived: list[Difference] = []
        self._refused: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self.notes: list[str] = []
        self.faults: list[str] = []
        self._crashed = False

    @property
    def report(self) -> NumericsReport:
        notes = tuple(dict.fromkeys(self.notes))
        return NumericsReport(tuple(self._given), tuple(self._derived), self._refused, self._skipped, notes)

    def run(self, cases: Sequence[Case], families: Iterable[str], *, large: bool) -> None:
        __tracebackhide__ = True
        runs = {case.name: self._run_given(case) for case in cases}
        # If those fail, so will the rest, and their hints would mislead.
        if self.faults:
            return
        given, first = runs.get("ordinary") or runs[cases[0].name]
        source = Source(
            given.case, given.written, bool(first.gradients), lambda case: self._same(given, case)
        )
        for family in families:
            for hazard in FAMILIES[family](source):
                # One failure tells what is wrong with a family.
                if self._crashed or not self._run_hazard(hazard, given, first):
                    break
        if large and not self._crashed:
            self._run_large(given)

    def _call(self, case: Case, expected: Expected) -> Outcome:
        placed = case.on(self._device) if self._device else case
        return call(self._kernel, placed, through=expected.outcome.differentiable)

    def _run_given(self, case: Case) -> tuple[Expected, Outcome]:
        __tracebackhide__ = True
        try:
            expected = Expected(self._oracle, case)
        except Exception as error:
            shapes = ", ".join(str(list(each.shape)) for each in case.operands)
            raise FusionscopeError(f"the reference cannot take inputs of {shapes}: {said(error)}") from error
        outcome = self._call(case, expected)
        findings = expected.compare(case.name, outcome, self._standard, given=True)
        self._given += findings.differences
        self.faults += findings.faults
        self.notes += findings.notes
        return expected, outcome

    def _same(self, given: Expected, case: Case) -> bool:
        try:
            other = self._oracle.exact(case.changed(lambda each: each.without_gradient())).values(
                case, given.written
            )
        except Exception:
            return False
        pairs = ((widened(given.exact[subject]), widened(values)) for subject, values in other.items())
        return all(
            a.shape == b.shape and np.allclose(np.sort(a, axis=None), np.sort(b, axis=None), equal_nan=True)
            for a, b in pairs
        )

    def _run_hazard(self, hazard: Hazard, given: Expected, first: Outcome) -> bool:
        """Whether the kernel passed."""
        refused, obstacle = False, ""
        for case in hazard.variants:
            try:
                expected = given if hazard.same_values else self._expected(hazard, case, given)
            except Exception as error:
                obstacle = obstacle or f"the reference raised {said(error)}"
                continue
            if expected.non_finite - given.non_finite:
                obstacle = obstacle or "the reference's results are not finite"
                continue
            try:
                outcome = self._call(case, expected)
            except Exception as error:
                if not self._refusal(case.name, error, hazard.hint, refusable=hazard.refusable):
                    return False
                refused = True
                continue
            if hazard.judges == "finiteness" and _is_finite(outcome):
                return True
            if hazard.judges == "all but indices":
                _take_its_indices(outcome, expected.outcome)
            findings = self._compare(hazard, case, expected, outcome, first)
            if findings.faults and hazard.size and self._reference_fixes(hazard.size, given.case, case):
                self._skipped[hazard.name] = f"the reference has constants that hold only for {hazard.size}"
                return True
            if findings.faults and hazard.same_values and self._reference_misreads(case, given):
                self._skipped[hazard.name] = "the reference itself gives other results on it"
                return True
            return self._record(findings, hazard.hint)
        if not refused:
            self._skipped[hazard.name] = (
                obstacle or "it would be too large, or would invalidate an integer input"
            )
        return True

    def _expected(self, hazard: Hazard, case: Case, given: Expected) -> Expected:
        if hazard.most_elements and case.main.device:
            from pytest_fusionscope.contracts.torch_bounding import Bounding

            with Bounding(hazard.most_elements):
                return Expected(self._oracle, case)
        return Expected(self._oracle, case, given if hazard.wider else None)

    def _reference_misreads(self, case: Case, given: Expected) -> bool:
        """Some of torch's own operators ignore the strides of what they expect from another operator."""
        try:
            return bool(given.compare("", self._oracle.own(case), Standard(), given=False).faults)
        except Exception:
            return False

    def _reference_fixes(self, size: int, given: Case, resized: Case) -> bool:
        """A reference that cuts at column 64 runs at other widths, but no longer means the same.

        Then the kernel differs from it at round sizes too, where a wrong tail or loop would not show.
        """
        if not self._oracle.constants(given, size) & self._oracle.constants(resized, size):
            return False
        differs = []
        for case in resizing.halved_and_doubled(given, size):
            with suppress(Exception):
                expected = Expected(self._oracle, case)
                differs.append(
                    expected.compare("", self._call(case, expected), self._standard, given=False).faults
                )
        return bool(differs) and all(differs)

    def _compare(
        self, hazard: Hazard, case: Case, expected: Expected, outcome: Outcome, first: Outcome
    ) -> Findings:
        findings = expected.compare(case.name, outcome, self._standard, given=False)
        if hazard.same_values and not hazard.refusable and not findings.faults:
            now, before = (each.values(case, expected.written) for each in (outcome, first))
            findings.notes += [
                f"{subject} differs between calls, within the tolerance"
                for subject, values in now.items()
                if not same_bits(values, before[subject])
            ]
        for n, (kept, live) in enumerate(zip(first.results, first.returned, strict=True)):
            if kept is not None and not same_bits(kept, to_numpy(live)):
                findings.faults.append(f"case {case.name!r}: this call changed output {n} of the first call")
                first.returned[n] = kept
        return findings

    def _refusal(self, name: str, error: Exception, hint: str, *, refusable: bool) -> bool:
        self._crashed = bool(_CRASH.search(str(error)))
        if self._crashed or not refusable:
            return self._record(Findings(faults=[f"case {name!r}: the kernel raised {said(error)}"]), hint)
        self._refused[name] = said(error)
        return True

    def _record(self, findings: Findings, hint: str) -> bool:
        self._derived += findings.differences
        self.notes += findings.notes
        if findings.faults:
            self.faults += [*findings.faults, f"  This suggests {hint}."]
        return not findings.faults

    def _run_large(self, given: Expected) -> None:
        try:
            findings = large_case.LargeCase.of(self._oracle, given).check(
                self._kernel, self._device, self._standard
            )
        except Exception as error:
            if isinstance(error, large_case.CannotRun) or memory.ran_out(error):
                reason = f"memory is too small: {said(error)}" if memory.ran_out(error) else str(error)
                self._skipped[large_case.NAME] = reason
                # It was asked for, so a pass must not stand for it in silence.
                warnings.warn(f"the case {large_case.NAME} was not checked: {reason}", stacklevel=5)
            else:
                self._refusal(large_case.NAME, error, large_case.HINT, refusable=True)
        else:
            self._record(findings, large_case.HINT)


def _is_finite(outcome: Outcome) -> bool:
    return all(np.isfinite(widened(each)).all() for each in outcome.results if each is not None)


def _take_its_indices(outcome: Outcome, reference: Outcome) -> None:
    for n, (got, own) in enumerate(zip(outcome.results, reference.results, strict=False)):
        if got is not None and own is not None and got.dtype.name in ("int32", "int64"):
            outcome.results[n] = own if (got.dtype, got.shape) == (own.dtype, own.shape) else got
