"""Paste a plan's snippet in place of the code that it replaces, and say how its results differ.

The code is replayed from the recording, and the snippet runs on the stand-ins for torch_npu.
"""

from __future__ import annotations

import functools
import importlib
from types import SimpleNamespace

import torch

from pytest_fusionscope.api import install_stand_ins
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.dataflow.recording.allocations import Allocations, in_a_set_order
from pytest_fusionscope.dataflow.recording.replay import Replay, standard_normal
from pytest_fusionscope.tasks import holding
from pytest_fusionscope.tasks.bindings import is_a_cache, is_an_optimiser, module_of, optimiser_state
from pytest_fusionscope.tasks.closeness import TOLERANCES, differs, differs_in_blocks

# Gradients are sums of many terms that partly cancel.
_GRADIENTS_ERR_MORE = 4


def faults(snippet, observed, *, bound_like=None, variables=None) -> list[str]:
    """Empty if it is right.

    A snippet that was written without a recording takes its variables from `bound_like`, which was written
    with one, and from `variables`: what a user would give it after reading its conditions.
    """
    bound = bound_like or snippet
    if not bound.gives:
        return ["it is bound to no recorded result"]
    operators = observed.operators
    trains = Allocations(operators).has_a_backward_pass(bound.replaces) and not is_an_optimiser(snippet)
    replay = _finite_replay(observed, bound, trains)
    if is_a_cache(snippet):
        return _faults_of_a_cache(snippet, bound, observed, replay)
    names = _modules() | dict(bound.numbers if bound_like else {"total": 0.0} | _free_numbers(bound))
    names |= {name: _value(replay, source) for name, source in bound.takes.items()}
    names |= variables(names) if variables else {}
    before = {name: names[name].detach().clone() for name in bound.takes if torch.is_tensor(names[name])}
    given = {name: names[name] for name in before}
    with torch.set_grad_enabled(trains):
        try:
            _run(snippet, bound, names, replay)
        except Exception as error:
            return [f"it raises {type(error).__name__}: {error}"]
    tolerance = _tolerance(operators, replay.site, bound)
    found, pairs = _lost_results(operators, replay.site, bound), []
    for name, target in bound.gives.items():
        if name not in names:
            found.append(f"it does not set {name}")
            continue
        wanted, got = _value(replay, target), names[name]
        if name == "y" and "y_scale" in names and names["y_scale"].dtype == torch.uint8:
            exponents = _value(replay, bound.gives["y_scale"])
            found += filter(None, [differs_in_blocks(got, names["y_scale"], wanted, exponents)])
            continue
        pairs += zip(got, wanted, strict=True) if isinstance(wanted, list) else [(got, wanted)]
        found += (
            f"{name} {text}" for pair in pairs[-len(_listed(wanted)) :] if (text := differs(*pair, tolerance))
        )
    results = {each.view.storage for target in bound.gives.values() for each in _listed(target)}
    for name in before.keys() - bound.gives.keys():
        is_same = torch.equal(before[name].float().nan_to_num(), given[name].float().nan_to_num())
        if (
            not is_same
            and _listed(bound.takes[name])[0].view.storage not in results
            and _is_read_later(operators, replay.site, bound.takes[name])
        ):
            found.append(f"it overwrites {name}")
    return found or (_faults_of_gradients(pairs, replay, tolerance * _GRADIENTS_ERR_MORE) if trains else [])


def _free_numbers(bound):
    """A snippet may keep a variable for a number that it knows, so that other values stay right too."""
    return {name: value for name, value in bound.numbers.items() if name in ("number", "total", "counts")}


def _modules():
    install_stand_ins()
    return {name: importlib.import_module(name) for name in ("functools", "mindiesd", "torch", "torch_npu")}


def _listed(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def _finite_replay(observed, bound, trains):
    operators = list(map(in_a_set_order, observed.operators))
    if observed.memory is not None:
        return Replay(operators, bound.replaces, observed.memory.__getitem__, gradients=trains)
    replay = Replay(operators, bound.replaces, gradients=trains)
    results = (each for target in bound.gives.values() for each in _listed(_value(replay, target)))
    if not any(each.isnan().any() for each in results):
        return replay
    # A variance, for one, must be positive.
    return Replay(operators, bound.replaces, draw=lambda *at: standard_normal(*at).abs(), gradients=trains)


def _value(replay, source):
    if isinstance(source, Recorded):
        return _module(replay, source)
    return (
        replay.value(source)
        if isinstance(source, RecordedTensor)
        else [replay.value(each) for each in source]
    )


def _module(replay, call):
    found = module_of(call)
    module = getattr(torch.nn, found.kind)(*found.arguments, **found.keywords)
    return holding(module, **{name: replay.value(each) for name, each in found.tensors.items()})


def _run(snippet, bound, names, replay):
    is_optimiser = is_an_optimiser(snippet)
    if is_optimiser:
        names["parameter"].grad = names["gradient"]
        names |= optimiser_state(bound, replay.site)._asdict() | {"parameters": [names["parameter"]]}
    exec("\n".join((*snippet.definitions, snippet.setup)), names)
    if is_optimiser:
        state = {"exp_avg": names["first_moment"], "exp_avg_sq": names["second_moment"]}
        names["optimizer"].state[names["parameter"]] = state | {"step": torch.tensor(names["steps_before"])}
    exec(snippet.code, names)


def _tolerance(operators, site, bound):
    views = [view for index in site for view in (*operators[index].inputs, *operators[index].outputs) if view]
    taken = (each for source in bound.takes.values() for each in _listed(source))
    dtypes = {view.dtype for view in views} | {
        each.held_dtype for each in taken if isinstance(each, RecordedTensor)
    }
    return max(TOLERANCES.get(dtype, TOLERANCES["float32"]) for dtype in dtypes)


def _is_read_later(operators, site, source):
    later = (view for each in operators[max(site) + 1 :] for view in each.inputs)
    return any(view.storage == source.view.storage for view in later) or not source.view.writers


def _lost_results(operators, site, bound):
    """The results that the model reads later, and that the snippet does not give."""
    given = {each.view.storage for target in bound.gives.values() for each in _listed(target)}
    read = {writer for operator in operators for view in operator.inputs for writer, _ in view.writers}
    for index, operator in enumerate(operators[min(site) :], start=min(site)):
        is_dead_copy = Recorded.at(operators, index).is_copy and index not in read
        if index in site or operator.backward or is_dead_copy:
            continue
        for view in operator.inputs:
            writers = [Recorded.at(operators, at) for at, _ in view.writers if at in site]
            lost = [each.name for each in writers if not each.is_copy]
            if lost and view.storage not in given and view.source != "overwritten":
                return [f"{operator.name} reads the result of {lost[0]}"]
    return []


def _faults_of_gradients(pairs, replay, tolerance):
    leaves = [flat for flat in replay.inputs.values() if flat.requires_grad]
    pairs = [(got, wanted) for got, wanted in pairs if wanted.requires_grad]
    if not all(got.requires_grad for got, _ in pairs):
        return ["a result has no gradient"]
    incoming = [standard_normal((0, at), got.numel()).to(got.dtype) for at, (got, _) in enumerate(pairs)]
    try:
        got, wanted = (
            torch.autograd.grad(
                [each.flatten() for each in side], leaves, incoming, retain_graph=True, materialize_grads=True
            )
            for side in zip(*pairs, strict=True)
        )
    except RuntimeError as error:
        return [f"its backward pass raises: {error}"]
    texts = (differs(*pair, tolerance) for pair in zip(got, wanted, strict=True))
    return [f"a gradient {text}" for text in texts if text]


def _faults_of_a_cache(snippet, bound, observed, replay):
    """A second step, with other inputs, must get from the cache what it would have computed."""
    views = (view for each in observed.operators for view in each.inputs)
    lasting = {
        view.storage for view in views if view.source in ("parameter", "buffer") or view.value is not None
    }

    def in_the_second_step(version):
        if version[0] in lasting:
            return replay.inputs[version] if version in replay.inputs else first.inputs[version]
        return standard_normal((version[0], version[1] + 1), len(first.inputs[version])).to(
            first.inputs[version].dtype
        )

    site = Allocations(observed.operators).with_all_before(bound.replaces)
    given = observed.memory and observed.memory.__getitem__
    first = Replay(observed.operators, site, given)
    second = Replay(
        observed.operators, site, lambda at: first.inputs[at] if at[0] in lasting else in_the_second_step(at)
    )
    steps = iter((first, second))
    owner = SimpleNamespace(compute=lambda: _value(next(steps), bound.gives["y"]))
    names = {"functools": functools, "self": owner, "arguments": ()}
    exec("\n".join((snippet.setup, snippet.code, snippet.code)), names)
    pairs = zip(names["y"], _value(second, bound.gives["y"]), strict=True)
    return [f"in the second step, y {text}" for pair in pairs if (text := differs(*pair, 0))]
