"""The `fusion_numerics` fixture, and `assert_close` for use without it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.allowance import MULTIPLE
from pytest_fusionscope.contracts.comparison import GRADIENTS, Standard
from pytest_fusionscope.contracts.differences import NumericsReport
from pytest_fusionscope.contracts.hazards import FAMILIES
from pytest_fusionscope.contracts.operands import Case, to_numpy
from pytest_fusionscope.contracts.oracles import DTYPES, CallableOracle, Oracle, PatternOracle, RivalOracle
from pytest_fusionscope.contracts.outcomes import Kernel
from pytest_fusionscope.contracts.trial import Trial

Reference = Kernel | str
_GIVEN = "your inputs"


class NumericsChecks:
    """Every method takes the keywords of `_run`, and a named pattern's own parameters."""

    def __init__(self, on_report: Callable[[NumericsReport], object] = lambda report: None) -> None:
        self._on_report = on_report

    def assert_close(
        self,
        kernel: Kernel,
        reference: Reference | None = None,
        *,
        peak_error: float | None = None,
        ulp: float | None = None,
        hazards: bool | Collection[str] = True,
        overwrites: Collection[int | str] = (),
        **options: Any,
    ) -> NumericsReport:
        """Against the reference in float64, on the given inputs and on the hazards derived from them.

        `reference` is a function, which needs `inputs=[...]`, or a pattern's name. Each limit that is given
        must hold. With none, the kernel may err by a small multiple of what the reference errs.
        """
        __tracebackhide__ = True
        limits = [
            *([f"{peak_error:g} of the peak"] if peak_error is not None else []),
            *([f"{ulp:g} ULP"] if ulp is not None else []),
        ]
        standard = Standard(peak_error, ulp)
        trial = _run(kernel, reference, standard, hazards=hazards, overwrites=overwrites, **options)
        name = reference if isinstance(reference, str) else options.get("pattern", "the kernel")
        within = " and ".join(limits) or f"{MULTIPLE:g} times the reference's own error"
        return self._judged(trial, f"{name} is within {within}")

    def assert_bitwise(
        self, kernel: Kernel, reference: Reference | None = None, **options: Any
    ) -> NumericsReport:
        """Against the unfused reference in the same dtype, rounded wherever it would be stored."""
        __tracebackhide__ = True
        trial = _run(kernel, reference, Standard(bitwise=True), **options)
        name = reference if isinstance(reference, str) else options.get("pattern", "the kernel")
        return self._judged(trial, f"{name} gives the reference's bits")

    def assert_same_bits(
        self, expected: Kernel, kernel: Kernel, pattern: str | None = None, **options: Any
    ) -> NumericsReport:
        """Two of your own callables, such as a fast path off and on, on a pattern's inputs or on yours."""
        __tracebackhide__ = True
        trial = _run(kernel, pattern or expected, Standard(bitwise=True), rival=expected, **options)
        return self._judged(trial, "both callables give the same bits")

    def measure(
        self, kernel: Kernel, reference: Reference | None = None, *, bitwise: bool = False, **options: Any
    ) -> NumericsReport:
        """Compare without judging. It fails only on results that cannot be compared."""
        __tracebackhide__ = True
        trial = _run(kernel, reference, Standard(bitwise=bitwise, judges_values=False), **options)
        return self._judged(trial, "the kernel's results can be compared with the reference's")

    def _judged(self, trial: Trial, claim: str) -> NumericsReport:
        __tracebackhide__ = True
        self._on_report(trial.report)
        if trial.faults:
            raise AssertionError("\n".join([*trial.faults, f"claim: {claim}"]))
        return trial.report


assert_close = NumericsChecks().assert_close


def _run(
    kernel: Kernel,
    reference: Reference | None,
    standard: Standard,
    *,
    pattern: str | None = None,
    rival: Kernel | None = None,
    inputs: Sequence[Any] | None = None,
    device: Any = None,
    hazards: bool | Collection[str] = False,
    overwrites: Collection[int | str] | None = None,
    large: bool = False,
    seed: int = 0,
    **parameters: Any,
) -> Trial:
    __tracebackhide__ = True
    device, families = None if device is None else str(device), _families(hazards)
    if not callable(kernel):
        raise FusionscopeError(f"the kernel must be a function, not a {type(kernel).__name__}")
    if inputs is not None and not isinstance(inputs, list | tuple):
        raise FusionscopeError("inputs must be a list of the kernel's arguments, as in inputs=[x, weight]")
    reference = pattern if reference is None else reference
    if not (isinstance(reference, str) or callable(reference)):
        raise FusionscopeError("the second argument must be the reference: a function, or a pattern's name")
    oracle: Oracle
    notes = []
    if isinstance(reference, str):
        oracle, cases = _named(reference, inputs, seed, standard, parameters)
        standard = replace(standard, rounds_results=True)
        families = [each for each in families if each != "long-rows" or oracle.pattern.has_rows]
        if any(getattr(each, "requires_grad", False) for each in inputs or ()):
            notes.append("gradients were not checked: a named pattern has none, so pass a torch reference")
    else:
        cases = [_given(inputs, parameters)]
        if not rival:
            oracle = CallableOracle(reference, cases[0])
            notes = oracle.notes
    if rival:
        # What a pattern's kernel leaves in its inputs is no part of its answer.
        oracle = RivalOracle(rival, device, results_only=isinstance(reference, str))
    trial = Trial(kernel, oracle, replace(standard, overwrites=_overwrites(overwrites, cases[0])), device)
    trial.notes += notes
    trial.run(cases, families, large=large)
    return trial


def _named(
    name: str, inputs: Sequence[Any] | None, seed: int, standard: Standard, parameters: dict[str, Any]
) -> tuple[PatternOracle, list[Case]]:
    arrays = [to_numpy(each) for each in inputs or ()]
    # The rule needs the dtype that the kernel works in. A limit is stated in float32 unless `dtype` is.
    own = arrays[0].dtype.name if arrays and standard.uses_the_rule else None
    oracle = PatternOracle(name, parameters.pop("dtype", own if own in DTYPES else "float32"), parameters)
    return oracle, oracle.cases(seed) if inputs is None else [Case.of(_GIVEN, arrays)]


def _given(inputs: Sequence[Any] | None, parameters: dict[str, Any]) -> Case:
    if parameters:
        raise FusionscopeError(
            f"there is no option {next(iter(parameters))!r} for a reference of your own. "
            "Its inputs carry the dtype, and a constant goes in inputs= or in functools.partial"
        )
    case = Case.of(_GIVEN, inputs or ())
    if not case.operands:
        raise FusionscopeError(
            "a reference of your own needs inputs=[...], with at least one tensor or array"
        )
    return case


def _families(hazards: bool | Collection[str]) -> list[str]:
    if isinstance(hazards, bool):
        return list(FAMILIES) if hazards else []
    chosen = [hazards] if isinstance(hazards, str) else hazards
    for name in chosen:
        if name not in FAMILIES:
            raise FusionscopeError(f"no hazard {name!r}; there are {', '.join(FAMILIES)}")
    return [name for name in FAMILIES if name in chosen]


def _overwrites(overwrites: Collection[int | str] | None, case: Case) -> list[str] | None:
    known = [*range(len(case.arguments)), GRADIENTS]
    if overwrites is not None and not (
        isinstance(overwrites, Collection) and all(each in known for each in overwrites)
    ):
        raise FusionscopeError(f"overwrites must be a list of some of {known}, not {overwrites!r}")
    return None if overwrites is None else [str(each) for each in overwrites]
