"""The `fusion_task` fixture, which a task's tests call."""

from __future__ import annotations

import dis
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from pytest_fusionscope.contracts import memory
from pytest_fusionscope.contracts.numerics import assert_close
from pytest_fusionscope.contracts.oracles import said
from pytest_fusionscope.tasks.cases import Case
from pytest_fusionscope.tasks.closeness import faults_in
from pytest_fusionscope.tasks.shrinking import Work, shrunk
from pytest_fusionscope.tasks.timing import Job, Stopwatch, job_of, median_interval

Function = Callable[..., Any]
# A check holds each element several times over, mostly in float64. Timing holds it once, with its gradient.
_BYTES_TO_CHECK, _BYTES_TO_TIME = 96, 8
# A CPU checks so many elements in some seconds. Hazards are dozens of checks.
_QUICK_ON_A_CPU, _QUICK_FOR_HAZARDS = 2**25, 2**19
_ROUNDS = 31
_MADE_UP = "The inputs are made up. If the model's obey a rule that these break, say so in CASES."


class Saving(NamedTuple):
    """In microseconds a step. The interval is that of the median, at 95%."""

    reference_us: float
    saved_us: float
    interval: tuple[float, float]


class Vendor(NamedTuple):
    """What the checks must know of a vendor's operators."""

    # How many stand-ins have run so far.
    stand_in_calls: Callable[[], int]
    # Whether a function calls the vendor's real package, which takes no tensors on the CPU.
    needs_its_device: Callable[[Function], bool]


class TaskChecks:
    def __init__(
        self,
        device: str | None,
        vendor: Vendor,
        tell: Callable[[str], object],
        skip: Callable[[str], NoReturn],
    ) -> None:
        """Without a `device`, values are checked on the CPU, and nothing is timed."""
        self._device, self._vendor, self._tell, self._skip = device, vendor, tell, skip

    def assert_values(
        self,
        candidate: Function,
        reference: Function,
        case: Case,
        *,
        in_place: bool = False,
        quantised: bool = False,
    ) -> None:
        """With `in_place`, either side may overwrite its inputs, and only what they return is compared.

        A vendor's quantiser does not run in float64. With `quantised`, a fixed L2 error is allowed instead.
        """
        __tracebackhide__ = True
        inputs = {name: replace(each, requires_grad=False) for name, each in case.inputs.items()}
        with torch.no_grad():
            if quantised:
                self._assert_near(candidate, reference, Case(case.calls, **inputs))
            else:
                self._assert_close(candidate, reference, Case(case.calls, **inputs), in_place=in_place)

    def _assert_near(self, candidate: Function, reference: Function, case: Case) -> None:
        __tracebackhide__ = True
        self._skip_unless_runnable(reference=reference, candidate=candidate)
        case = self._fitting(reference, case)
        got, wanted = (
            [each.cpu() for each in tree_leaves(function(*case.tensors(self._device or "cpu")))]
            for function in (candidate, reference)
        )
        if faults := list(faults_in(got, wanted)):
            raise AssertionError("\n".join([*faults, "claim: the candidate is near the reference", _MADE_UP]))

    def assert_gradients(
        self, candidate: Function, reference: Function, case: Case, *, in_place: bool = False
    ) -> None:
        __tracebackhide__ = True
        if not case.trains:
            self._skip("no input of this case requires a gradient")
        self._assert_close(candidate, reference, case, in_place=in_place)

    def assert_hazards(
        self, candidate: Function, reference: Function, case: Case, only: Sequence[str] = ()
    ) -> None:
        """On the inputs that `assert_close` derives from a case. They are dozens, so it is made small."""
        __tracebackhide__ = True
        self._skip_unless_runnable(reference=reference, candidate=candidate)
        small = shrunk(reference, case, most_effort=_QUICK_FOR_HAZARDS, most_elements=_QUICK_FOR_HAZARDS).case
        try:
            candidate(*small.tensors(self._device or "cpu"))
        except Exception:  # it takes only the model's widths, as it may
            small = self._fitting(reference, case, _QUICK_FOR_HAZARDS)
        else:
            if small is not case:
                self._tell(f"the hazards were derived from a smaller case, {small}")
        self._assert_close(candidate, reference, small, hazards=list(only) or True)

    def _assert_close(
        self,
        candidate: Function,
        reference: Function,
        case: Case,
        *,
        in_place: bool = False,
        hazards: bool | list[str] = False,
    ) -> None:
        __tracebackhide__ = True
        self._skip_unless_runnable(reference=reference, candidate=candidate)
        inputs = (case if hazards else self._fitting(reference, case)).tensors(self._device or "cpu")
        if in_place:
            candidate, reference = _on_copies(candidate), _on_copies(reference)
        try:
            report = assert_close(candidate, reference, inputs=inputs, hazards=hazards)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{_MADE_UP}") from None
        if report.refused:
            name, reason = next(iter(report.refused.items()))
            self._tell(f"the candidate refused {len(report.refused)} hazards, such as {name!r}: {reason}")

    def _skip_unless_runnable(self, **functions: Function) -> None:
        for name, function in functions.items():
            if is_unwritten(function):
                self._skip(f"the {name} is not written yet")
            if self._device in (None, "cpu") and self._vendor.needs_its_device(function):
                self._skip(
                    f"the {name} calls the vendor's real package, so name its device with --fusion-device"
                )

    def _fitting(self, reference: Function, case: Case, most_effort: float | None = None) -> Case:
        """The float64 reference runs on the CPU whatever the device is."""
        most_elements = (memory.free_bytes(None) or math.inf) / 2 / _BYTES_TO_CHECK
        patience = _QUICK_ON_A_CPU if self._device in (None, "cpu") else math.inf
        work = shrunk(
            reference, case, most_effort=most_effort or patience, most_elements=min(most_elements, patience)
        )
        if work.elements > most_elements:
            self._skip(f"the case {case} does not fit this machine's memory, and we found no smaller one")
        if work.case is not case:
            fits = Work(reference, case).elements <= most_elements
            cause = "would take a CPU too long" if fits else "does not fit this machine's memory"
            self._tell(f"checked on a smaller case, {work.case}, since {case} {cause}")
        return work.case

    def assert_faster(
        self,
        candidate: Function,
        reference: Function,
        cases: Sequence[Case],
        estimate_us: float,
        *,
        and_compiled: bool = False,
        once_a_step: bool = False,
    ) -> Saving:
        """It fails if the candidate is slower, by more than the noise of its own rounds.

        With `once_a_step`, the model will still compute each case once in a step.
        """
        __tracebackhide__ = True
        savings = self.measure(
            candidate, reference, cases, and_compiled=and_compiled, once_a_step=once_a_step
        )
        whole_us = savings["reference"].reference_us
        passes = ", forward and backward" if any(case.trains for case in cases) else ""
        facts = [f"on {self._device}, the reference takes {whole_us:,.1f} us a step{passes}"]
        facts += [
            f"{name} saves {_described(saving)}" for name, saving in savings.items() if name != "reference"
        ]
        self._tell(text := "; ".join([*facts, f"the plan expected {estimate_us:,.1f} us"]))
        if "candidate" not in savings:
            self._skip("the candidate is not written yet")
        if savings["candidate"].interval[1] < 0:
            raise AssertionError(f"the candidate is slower than the reference\n{text}")
        return savings["candidate"]

    def measure(
        self,
        candidate: Function,
        reference: Function,
        cases: Sequence[Case],
        *,
        and_compiled: bool = False,
        once_a_step: bool = False,
    ) -> dict[str, Saving]:
        """What each side saves against the reference, without judging."""
        if self._device is None:
            self._skip("name a device to time it on, as in --fusion-device=cpu")
        sides = {} if is_unwritten(candidate) else {"candidate": candidate}
        self._skip_unless_runnable(reference=reference, **sides)
        if not (sides or and_compiled):
            self._skip("the candidate is not written yet")
        totals = self._rounds({"reference": reference, **sides}, cases, and_compiled, once_a_step)
        return {name: _saving(totals["reference"], times) for name, times in totals.items()}

    def _rounds(
        self, sides: dict[str, Function], cases: Sequence[Case], and_compiled: bool, once_a_step: bool
    ) -> dict[str, list[float]]:
        """For each side, a step's time in each round."""
        device = self._device or "cpu"
        stopwatch, totals = Stopwatch(device), dict[str, list[float]]()
        for case in cases:
            if Work(sides["reference"], case).elements * _BYTES_TO_TIME > (
                memory.free_bytes(device) or math.inf
            ):
                self._skip(f"the case {case} does not fit the device's memory, so it cannot be timed")
            # Each side has inputs of its own, since it may write into them.
            jobs = {name: job_of(function, case.tensors(device)) for name, function in sides.items()}
            before = self._vendor.stand_in_calls()
            for job in jobs.values():
                job()
            if self._vendor.stand_in_calls() > before:
                self._skip("it calls a stand-in, whose time says nothing about the vendor's operator")
            if and_compiled and (compiled := self._compiled(sides["reference"], case, device)):
                jobs["torch.compile"] = compiled
            elif and_compiled:
                and_compiled = False
                totals.pop("torch.compile", None)
            calls = max(case.calls - 1, 0) if once_a_step else case.calls
            for name, times in zip(jobs, stopwatch.rounds(list(jobs.values()), _ROUNDS), strict=True):
                so_far = totals.get(name, [0.0] * _ROUNDS)
                totals[name] = [total + calls * each for total, each in zip(so_far, times, strict=True)]
        return totals

    def _compiled(self, reference: Function, case: Case, device: str) -> Job | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.compiler.reset()  # past a few shapes, it would run the function uncompiled
                job = job_of(torch.compile(reference, dynamic=False), case.tensors(device))
                job()
        except Exception as error:  # compilers fail in many ways
            self._tell(f"torch.compile was not timed: {said(error)}")
            return None
        return job


def _on_copies(function: Function) -> Function:
    return lambda *inputs: function(*(each.clone() for each in inputs))


def is_unwritten(function: Function) -> bool:
    """It can only raise NotImplementedError. An operator that raises that error is a failure."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_names != ("NotImplementedError",):
        return False
    return not any(each.opname.startswith("RETURN") for each in dis.get_instructions(code))


def _saving(reference: Sequence[float], other: Sequence[float]) -> Saving:
    differences = [before - after for before, after in zip(reference, other, strict=True)]
    return Saving(median(reference), median(differences), median_interval(differences))


def _described(saving: Saving) -> str:
    low, high = saving.interval
    doubt = ", which is within the noise" if low <= 0 <= high else ""
    return f"{saving.saved_us:,.1f} us ({low:,.1f} to {high:,.1f}){doubt}"
