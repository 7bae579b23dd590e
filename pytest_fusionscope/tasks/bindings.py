"""What a snippet's variables hold where that is no tensor: a module, or an optimiser's settings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.tasks.code import UnwritableError


class ModuleCall(NamedTuple):
    """The torch.nn module whose forward is a recorded call."""

    kind: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    tensors: dict[str, RecordedTensor]


def module_of(call: Recorded) -> ModuleCall:
    names = ("weight", "bias", "running_mean", "running_var")
    tensors = {name: tensor for name in names if (tensor := call.tensor(name))}
    x, weight, has_bias = call.tensor("input"), tensors.get("weight"), "bias" in tensors
    if x is None:
        raise UnwritableError(
            "the recording does not say which argument each tensor was; record the step again"
        )
    axes = len(x.shape) - 2
    if "conv" in call.name and weight:
        groups, is_transposed = call.argument("groups"), bool(call.argument("transposed"))
        channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
        settings = {name: call.argument(name) for name in ("stride", "padding", "dilation", "groups")}
        settings |= {"output_padding": call.argument("output_padding")} if is_transposed else {}
        kind = f"ConvTranspose{axes}d" if is_transposed else f"Conv{axes}d"
        return ModuleCall(
            kind, (x.shape[1], channels, list(weight.shape[2:])), settings | {"bias": has_bias}, tensors
        )
    if "batch_norm" in call.name:
        keywords = {"affine": weight is not None}
        return ModuleCall(f"BatchNorm{max(axes, 1)}d", (x.shape[1], call.argument("eps")), keywords, tensors)
    keywords = {"elementwise_affine": weight is not None, "bias": has_bias}
    return ModuleCall(
        "LayerNorm", (call.argument("normalized_shape"), call.argument("eps")), keywords, tensors
    )


def is_an_optimiser(snippet: Snippet) -> bool:
    return "torch.optim." in snippet.setup


def is_a_cache(snippet: Snippet) -> bool:
    return "self.compute" in snippet.setup


class OptimiserState(NamedTuple):
    lr: float
    weight_decay: float
    steps_before: float


def optimiser_state(snippet: Snippet, site: Iterable[int]) -> OptimiserState:
    """What the user's own optimiser holds, worked back from the scalars of one recorded update."""
    parameter: Any = snippet.takes.get("parameter")
    betas: Any = snippet.numbers.get("betas")
    try:
        calls = [Recorded.at(parameter.operators, index) for index in site]
        root_of_correction = next(each for each in calls if each.name == "div").argument("other")
        step = round(math.log(1 - root_of_correction**2, betas[1]))
        lr = -next(each for each in calls if each.name == "addcdiv").argument("value") * (
            1 - betas[0] ** step
        )
        decays = (
            each.argument("other")
            for each in calls
            if each.name == "mul" and each.inputs[0].view.storage == parameter.view.storage
        )
        return OptimiserState(lr, (1 - next(decays, 1)) / lr, step - 1.0)
    except (AttributeError, StopIteration, TypeError, ValueError, ZeroDivisionError):
        raise UnwritableError("the optimiser's settings do not follow from the recorded update") from None
