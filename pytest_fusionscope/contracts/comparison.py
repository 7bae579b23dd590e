"""A kernel's outcome on one case, against what the reference gave."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_fusionscope.contracts import allowance
from pytest_fusionscope.contracts.allowance import Verdict
from pytest_fusionscope.contracts.differences import Difference, difference, whereabouts
from pytest_fusionscope.contracts.operands import Case, Operand, is_real, same_bits
from pytest_fusionscope.contracts.oracles import Oracle
from pytest_fusionscope.contracts.outcomes import Outcome
from pytest_fusionscope.contracts.references import Array

# Enough that each side of a tie is seen.
_NEARBY_CASES = 32
GRADIENTS = "gradients"


@dataclass(frozen=True)
class Standard:
    """What a kernel is held to. With no limit and not `bitwise`, that is the rule in `allowance`."""

    peak_error: float | None = None
    ulp: float | None = None
    bitwise: bool = False
    judges_values: bool = True
    # A named pattern takes a result in a wider dtype, and rounds it.
    rounds_results: bool = False
    # The inputs that the kernel may change although the reference does not. None is all of them.
    overwrites: Collection[str] | None = ()

    @property
    def has_limits(self) -> bool:
        return self.peak_error is not None or self.ulp is not None

    @property
    def uses_the_rule(self) -> bool:
        return self.judges_values and not self.bitwise and not self.has_limits

    def within_limits(self, found: Difference) -> bool:
        return (self.peak_error is None or found.peak_error <= self.peak_error) and (
            self.ulp is None or found.worst_ulp <= self.ulp
        )

    def may_overwrite(self, name: str) -> bool:
        return self.overwrites is None or name.partition("[")[0] in self.overwrites


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _comparable(values: Array) -> Array:
    """At least one axis, and a complex number as two real ones."""
    values = np.atleast_1d(values)
    return np.stack((values.real, values.imag), axis=-1) if values.dtype.kind == "c" else values


def _wide(values: Array) -> Array:
    """Integers stay as they are, since float64 does not hold every int64."""
    values = _comparable(values)
    return values if values.dtype.kind in "iub" else values.astype(np.float64)


def _described(values: Array | None) -> str:
    return "None" if values is None else f"{values.dtype}{list(values.shape)}"


def _coarsest(arrays: list[Array]) -> Any:
    dtypes = [_comparable(each).dtype for each in arrays if is_real(each)]
    return max(dtypes, key=allowance.rounding, default=np.dtype(np.float32))


class Expected:
    """The reference's answers on a case. `narrow` has those from before some inputs were widened."""

    def __init__(self, oracle: Oracle, case: Case, narrow: Expected | None = None) -> None:
        self._oracle, self.case, self._narrow = oracle, case, narrow
        exact = oracle.exact(case)
        self.outcome = replace(oracle.own(case), returned=[])
        self.written = sorted({*self.outcome.written, *exact.written})
        self.own: dict[str, Array] = self.outcome.values(case, self.written)
        self.exact: dict[str, Array] = self.own | exact.values(case, self.written)
        # Most calls on views, and most repeats, give the same bits again.
        self._passed: dict[str, tuple[Array, Difference]] = {}

    @cached_property
    def non_finite(self) -> set[tuple[str, str]]:
        """Which results hold NaN, and which an infinity."""
        return {
            (subject, test.__name__)
            for subject, values in (*self.exact.items(), *self.own.items())
            for test in (np.isnan, np.isinf)
            if test(_wide(values)).any()
        }

    def compare(self, name: str, outcome: Outcome, standard: Standard, *, given: bool) -> Findings:
        findings = Findings(faults=[f"case {name!r}{each}" for each in self._misfits(outcome, standard)])
        if findings.faults:
            return findings
        findings.faults = [f"case {name!r}: {each}" for each in self._side_effects(outcome, standard)]
        for subject, got in outcome.values(self.case, self.written).items():
            if subject in self._passed and same_bits(got, self._passed[subject][0]):
                findings.differences.append(replace(self._passed[subject][1], case=name))
            elif got.size and subject in self.own:
                self.compare_values(name, subject, got, standard, findings, given=given)
                if got.dtype != self.own[subject].dtype and not standard.rounds_results:
                    findings.notes.append(
                        f"case {name!r}: {subject} stays {got.dtype}, where the reference's widens"
                    )
                if not findings.faults:
                    self._passed[subject] = got, findings.differences[-1]
        return findings

    def _misfits(self, outcome: Outcome, standard: Standard) -> Iterator[str]:
        wanted = self.outcome.results
        if wanted and not outcome.results:
            yield ": the kernel returned None; it must return its output, or a tuple of them"
        elif len(outcome.results) != len(wanted):
            yield f": the kernel gave {len(outcome.results)} outputs, and {len(wanted)} are expected"
        else:
            for n, (got, own) in enumerate(zip(outcome.results, wanted, strict=True)):
                if not self._fits(n, got, own, standard):
                    yield f", output {n}: got {_described(got)}, expected {_described(own)}"

    def _fits(self, n: int, got: Array | None, own: Array | None, standard: Standard) -> bool:
        if got is None or own is None or got.shape != own.shape:
            return got is own
        if got.dtype == own.dtype or standard.bitwise:
            return got.dtype == own.dtype
        if standard.rounds_results and (not standard.uses_the_rule or got.itemsize > own.itemsize):
            return True
        before = self._narrow.own.get(f"output {n}") if self._narrow else None
        return before is not None and got.dtype == before.dtype

    def _side_effects(self, outcome: Outcome, standard: Standard) -> Iterator[str]:
        for name in outcome.written:
            if name not in self.written and not standard.may_overwrite(name):
                yield (
                    f"the kernel overwrote input {name}, which the reference leaves alone. "
                    f"If that is meant, pass overwrites=[{name.partition('[')[0]}]"
                )
        for name in outcome.overrun:
            yield f"the kernel wrote outside input {name}, past its end or between its rows"
        for n in outcome.spoiled if not standard.may_overwrite(GRADIENTS) else ():
            if n not in self.outcome.spoiled:
                yield (
                    f"the backward overwrote the incoming gradient of output {n}, which another branch "
                    f"may still need. If that is meant, pass overwrites=[{GRADIENTS!r}]"
                )
        for n in self.outcome.differentiable:
            if n not in outcome.differentiable:
                yield (
                    f"output {n} has no gradient, and the reference's has. Wrap the kernel in a "
                    "torch.autograd.Function, or detach that result in the reference"
                )

    def compare_values(
        self, name: str, subject: str, got: Array, standard: Standard, findings: Findings, *, given: bool
    ) -> None:
        own = _comparable(self.own[subject])
        inputs = tuple(each.values for each in self.case.operands)
        with np.errstate(all="ignore"):
            got = _comparable(got).astype(own.dtype)
            wanted = own if standard.bitwise else _comparable(self.exact[subject]).astype(own.dtype)
            found = difference(name, list(self.own).index(subject), subject, got, wanted, inputs)
            findings.differences.append(found)
            limited = standard.has_limits and is_real(own)
            if not standard.judges_values or not found.differing_share:
                return
            if limited and standard.within_limits(found):
                return
            # A limit was chosen for the given inputs. On derived ones, meeting the rule will do too.
            if standard.bitwise or (limited and given):
                findings.faults.append(str(found))
                return
            verdict = self._verdict(subject, got, given=given)
        if verdict.reason:
            place = whereabouts(got, wanted, verdict.wrong, verdict.errors)
            findings.faults.append(f"case {name!r}, {subject}: {place}; {verdict.reason}")
        elif given and verdict.allowed > allowance.CEILING and not same_bits(got, own):
            findings.notes.append(
                f"case {name!r}, {subject}: the reference itself errs by "
                f"{verdict.allowed / allowance.MULTIPLE:.1%}, so only gross faults show"
            )

    def _verdict(self, subject: str, got: Array, *, given: bool) -> Verdict:
        mine, own, exact = map(_wide, (got, self.own[subject], self.exact[subject]))
        if not is_real(got):
            return allowance.judge_discrete(mine, own, exact, (each for _, each in self._nearby(subject)))
        dtype = (self._narrow or self)._precision(subject)
        verdict = allowance.judge_real(mine, own, exact, dtype)
        if allowance.may_be_luck(verdict) and (pairs := list(self._nearby(subject))):
            usual = allowance.noise(exact, pairs, self._nudge())
            verdict = allowance.judge_real(mine, own, exact, dtype, usual)
        if not verdict.reason and given:
            far = allowance.judge_distance(mine, own, exact, dtype)
            return far if far.reason else verdict
        return verdict

    def _precision(self, subject: str) -> Any:
        """A gradient is no finer than the results that it came through."""
        through = self.outcome.differentiable if subject.startswith("gradient") else ()
        return _coarsest([self.own[subject], *(self.own[f"output {n}"] for n in through)])

    def _nudge(self) -> float:
        return allowance.nudge(_coarsest([each.values for each in self.case.operands if each.is_data]))

    def _nearby(self, subject: str) -> Iterator[tuple[Array, Array]]:
        """The reference's own and exact values on inputs that are moved a little."""
        rng, size = np.random.default_rng(0), self._nudge()

        def move(operand: Operand) -> Operand:
            return operand.times(1 + rng.uniform(-size, size, operand.shape)) if operand.is_data else operand

        for _ in range(_NEARBY_CASES):
            try:
                near = Expected(self._oracle, self.case.changed(move))
            except Exception:  # the inputs have left the reference's domain
                continue
            if (
                subject in near.own
                and near.own[subject].shape == near.exact[subject].shape == self.own[subject].shape
            ):
                yield _wide(near.own[subject]), _wide(near.exact[subject])
