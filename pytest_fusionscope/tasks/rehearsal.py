"""Run what was written for a site before it goes into a file. A reference must give what the replay gives."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.oracles import said
from pytest_fusionscope.dataflow.recording.replay import Replay
from pytest_fusionscope.dataflow.recording.schemas import dtype_of
from pytest_fusionscope.tasks.candidates import Candidate
from pytest_fusionscope.tasks.cases import Case
from pytest_fusionscope.tasks.code import UnwritableError
from pytest_fusionscope.tasks.functions import Function
from pytest_fusionscope.tasks.preparing import holding, once
from pytest_fusionscope.tasks.program import Program
from pytest_fusionscope.tasks.shrinking import Work
from pytest_fusionscope.tasks.views import reshaping

# About a second's work. A larger site is run for its shapes and dtypes alone.
_MOST_REPLAYED = 2**24
# The same operators may sum in another order on other strides. A wrong view errs by about 1.
_ROUNDING = 0.03


def check_reference(program: Program, reference: Function, case: Case, modules: Mapping[str, Any]) -> None:
    function = _defined([reference.source], modules)["reference"]
    with _quietly():
        replayed = _replayed(program) if Work(function, case).effort <= _MOST_REPLAYED else None
        try:
            results = _listed(function(*replayed[0])) if replayed else _for_its_shapes(function, case)
        except Exception as error:
            raise UnwritableError(f"its operators do not run here: {said(error)}") from error
    if replayed:
        if not all(_agree(*pair, program.is_random) for pair in zip(results, replayed[1], strict=True)):
            raise UnwritableError("the code that we can write for it does not give the replay's results")
        return
    for got, tensor in zip(results, program.results.values(), strict=True):
        dtype = getattr(torch, tensor.held_dtype) if tensor.held_dtype else dtype_of(tensor.view)
        if got.dtype != dtype or (got.is_meta and got.shape != (tensor.held_shape or tensor.shape)):
            raise UnwritableError("the code that we can write for it does not give the recorded shapes")


def why_inputs_are_not_valid(reference: Function, case: Case, modules: Mapping[str, Any]) -> str:
    """Empty if the reference takes them. Only integers and masks have rules that we may not know."""
    function = _defined([reference.source], modules)["reference"]
    is_all_real = all(each.dtype.is_floating_point for each in case.inputs.values())
    if is_all_real or Work(function, case).effort > _MOST_REPLAYED:
        return ""
    try:
        with _quietly():
            function(*case.tensors())
    except Exception as error:
        if "backend" not in str(error):  # the vendor's real package has no kernel for the CPU
            return f"the made-up inputs are not valid ({said(error)}), so mend CASES and remove this mark"
    return ""


def endings_of(
    program: Program, candidate: Candidate, reference: Function, case: Case, modules: Mapping[str, Any]
) -> list[str]:
    """A call may give the right elements with other axes. These steps give each result the reference's."""
    wanted = [tensor.held_shape or tensor.shape for tensor in program.results.values()]
    sources = [*candidate.definitions, reference.source, *(each.source for each in candidate.functions)]
    is_compiled = any("torch.compile" in each for each in sources)
    stance = (
        getattr(torch.compiler, "set_stance", nullcontext)("force_eager") if is_compiled else nullcontext()
    )
    with suppress(Exception), _quietly(), stance:
        results = _for_its_shapes(_defined(sources, modules)["candidate"], case)
        pairs = zip(results, wanted, strict=True)
        return [
            reshaping(got.shape, shape) if got.numel() == torch.Size(shape).numel() else ""
            for got, shape in pairs
        ]
    return []  # its test will say what is wrong with it


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        yield


def _defined(sources: Sequence[str], modules: Mapping[str, Any]) -> dict[str, Any]:
    names = {"torch": torch, "F": torch.nn.functional, "once": once, "holding": holding, **modules}
    exec("\n".join(sources), names)
    return names


def _replayed(program: Program) -> tuple[list[Any], list[Any]] | None:
    """Its arguments and its results. None if it is too large, or the replay cannot make valid inputs."""
    try:
        replay = Replay(program.memory, program.site, most_elements=_MOST_REPLAYED)
        inputs = [replay.value(each.tensor) for each in program.inputs] or [torch.zeros(1)]
        return inputs, [replay.value(each) for each in program.results.values()]
    except (FusionscopeError, RuntimeError, IndexError, TypeError, ValueError):
        return None


def _for_its_shapes(function: Any, case: Case) -> list[Any]:
    try:
        return _listed(function(*(each.empty("meta") for each in case.inputs.values())))
    except (NotImplementedError, RuntimeError):  # a shape depends on values, or there is no meta kernel
        if sum(torch.Size(each.shape).numel() for each in case.inputs.values()) > 16 * _MOST_REPLAYED:
            raise
        return _listed(function(*case.tensors()))


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _agree(got: Any, wanted: Any, is_random: bool) -> bool:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    if is_random:
        return True
    if not (got.is_floating_point() or got.is_complex()):
        return bool(torch.equal(got, wanted))
    wide = torch.complex128 if got.is_complex() else torch.float64
    got, wanted = got.to(wide), wanted.to(wide)
    # A mask's fill would hide any error beside it.
    is_ordinary = wanted.abs() < 1e4
    rest_agrees = torch.allclose(got[~is_ordinary], wanted[~is_ordinary], _ROUNDING, equal_nan=True)
    return bool(rest_agrees and (got - wanted)[is_ordinary].norm() <= _ROUNDING * wanted[is_ordinary].norm())
