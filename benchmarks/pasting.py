"""Paste a plan's snippet in place of the code that it replaces, and say how its results differ.

The code is replayed from the recording, and the snippet runs on the stand-ins for torch_npu.
"""

from __future__ import annotations

import functools
import importlib
import math
from types import SimpleNamespace

import torch
from msgspec import structs

from pytest_fusionscope.api import install_stand_ins
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.dataflow.recording.replay import Replay, standard_normal

# The relative L2 error that rounding explains, by the narrowest float that the code computes in.
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2, "float8_e4m3fn": 6e-2, "float8_e5m2": 0.12}
# The same for the MX formats, whose numbers have two to four bits of precision.
_MX_TOLERANCE = 0.08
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
    trains = _has_a_backward_pass(operators, bound.replaces) and "torch.optim" not in snippet.setup
    replay = _finite_replay(observed, bound, trains)
    if "self.compute" in snippet.setup:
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
            found += filter(None, [_differs_in_blocks(got, names["y_scale"], wanted, exponents)])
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


def _has_a_backward_pass(operators, site):
    is_forward = not any(operators[index].backward for index in site)
    needs_gradient = any(view.needs_gradient for index in site for view in operators[index].inputs)
    return is_forward and needs_gradient and any(each.backward for each in operators[max(site) :])


def _in_a_set_order(operator):
    """Code that leaves an order open is right in any, so it is run in the one that a fused call gives."""
    if operator.name == "aten.topk.default":
        return structs.replace(operator, arguments=operator.arguments | {"sorted": True})
    if operator.name == "aten.sort.default":
        return structs.replace(
            operator, name="aten.sort.stable", arguments=operator.arguments | {"stable": True}
        )
    return operator


def _finite_replay(observed, bound, trains):
    operators = list(map(_in_a_set_order, observed.operators))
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
    """The torch.nn module whose forward is this recorded call."""
    tensors = {each.view.argument: replay.value(each) for each in call.inputs}
    x, weight = tensors.pop("input"), tensors.get("weight")
    if "conv" in call.name:
        groups, is_transposed = call.argument("groups"), call.argument("transposed")
        channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
        settings = {name: call.argument(name) for name in ("stride", "padding", "dilation", "groups")}
        settings |= {"output_padding": call.argument("output_padding")} if is_transposed else {}
        kind = getattr(torch.nn, f"Conv{'Transpose' * is_transposed}{x.dim() - 2}d")
        module = kind(x.shape[1], channels, weight.shape[2:], bias="bias" in tensors, **settings)
    elif "batch_norm" in call.name:
        module = getattr(torch.nn, f"BatchNorm{x.dim() - 2}d")(
            x.shape[1], call.argument("eps"), affine=weight is not None
        )
    else:
        shape, has_bias = call.argument("normalized_shape"), "bias" in tensors
        module = torch.nn.LayerNorm(
            shape, call.argument("eps"), elementwise_affine=weight is not None, bias=has_bias
        )
    module.load_state_dict(tensors, strict=False, assign=True)
    return module.eval()


def _run(snippet, bound, names, replay):
    is_optimiser = "torch.optim" in snippet.setup
    if is_optimiser:
        names |= _optimiser_settings(bound, names, replay)
    exec("\n".join((*snippet.definitions, snippet.setup)), names)
    if is_optimiser:
        state = {"exp_avg": names["first_moment"], "exp_avg_sq": names["second_moment"]}
        names["optimizer"].state[names["parameter"]] = state | {"step": torch.tensor(names["steps_before"])}
    exec(snippet.code, names)


def _optimiser_settings(bound, names, replay):
    """What the user's own optimiser holds, worked back from the scalars of one recorded update."""
    calls = [Recorded.at(bound.takes["parameter"].operators, index) for index in replay.site]
    beta1, beta2 = bound.numbers["betas"]
    root_of_correction = next(each for each in calls if each.name == "div").argument("other")
    step = round(math.log(1 - root_of_correction**2, beta2))
    lr = -next(each for each in calls if each.name == "addcdiv").argument("value") * (1 - beta1**step)
    decays = (
        each
        for each in calls
        if each.name == "mul" and each.inputs[0].view.storage == bound.takes["parameter"].view.storage
    )
    weight_decay = (1 - next((each.argument("other") for each in decays), 1)) / lr
    names["parameter"].grad = names["gradient"]
    return {
        "parameters": [names["parameter"]],
        "lr": lr,
        "weight_decay": weight_decay,
        "steps_before": step - 1.0,
    }


def _tolerance(operators, site, bound):
    views = [view for index in site for view in (*operators[index].inputs, *operators[index].outputs) if view]
    taken = (each for source in bound.takes.values() for each in _listed(source))
    dtypes = {view.dtype for view in views} | {
        each.held_dtype for each in taken if isinstance(each, RecordedTensor)
    }
    return max(TOLERANCES.get(dtype, TOLERANCES["float32"]) for dtype in dtypes)


def differs(got, wanted, tolerance) -> str | None:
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
    # A value that lies at the edge of a bin may fall into the next.
    if error <= tolerance or (is_quantised and (got - wanted).abs().max() <= 1 and error < 0.05):
        return None
    return f"is off by {error:.2g}"


def _differs_in_blocks(got, got_exponents, wanted, wanted_exponents) -> str | None:
    """MX results, by what they stand for. A rounding may move a block's exponent, and so all its numbers."""
    if (got.dtype, got.numel()) != (wanted.dtype, wanted.numel()):
        return f"y {differs(got, wanted, 0)}"
    text = differs(_widened(got, got_exponents), _widened(wanted, wanted_exponents), _MX_TOLERANCE)
    return text and f"y {text}"


def _widened(values, exponents):
    if values.dtype == torch.uint8:  # two FP4 numbers in each byte
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2).long()
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    factors = torch.exp2(exponents.flatten(-2).float() - 127).repeat_interleave(32, dim=-1)
    return values.float() * factors[..., : values.shape[-1]]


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

    site = _with_all_before(observed.operators, bound.replaces)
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


def _with_all_before(operators, site):
    """What is read only for its shape does not count."""
    found = set(site)
    for index in range(max(site), -1, -1):
        for view in operators[index].inputs if index in found else ():
            found.update(writer for writer, _ in view.writers)
    return found
