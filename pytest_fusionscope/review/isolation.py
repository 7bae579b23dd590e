"""Check the claim that a change touches only a declared shape domain."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.comparison import Compared, Stage
from pytest_fusionscope.review.pairing import StepPair
from pytest_fusionscope.review.samples import Sample, difference


def leaks(compared: Compared, domain: Domain, dims: Sequence[str], kernel: str = "*") -> list[str]:
    """What changed outside the domain. `dims` names the axes of each kernel's first input."""
    found: list[str] = []
    checked = False
    for stage in compared.stages:
        for pair in stage.pairing.pairs:
            for token in np.union1d(pair.old, pair.new).tolist():
                places = np.flatnonzero(pair.old == token), np.flatnonzero(pair.new == token)
                group, own = (pair.before, places[0]) if len(places[0]) else (pair.after, places[1])
                example = group.kernel(int(own[0]))
                named = any(fnmatchcase(name, kernel) for name in (example.name, example.op))
                if named and example.family is not OpFamily.COMMUNICATION:
                    checked = True
                    outside = [
                        k
                        for k in np.unique(group.kinds[:, own]).tolist()
                        if not _inside(group.known.kernel(k), domain, dims)
                    ]
                    found += _problems(compared, stage, pair, places, outside) if outside else ()
    if not checked:
        raise FusionscopeError(f"no kernel matches {kernel!r}, so there is nothing to check")
    return list(dict.fromkeys(found))


def _inside(kernel: Kernel, domain: Domain, dims: Sequence[str]) -> bool:
    shape = kernel.inputs[0].shape if kernel.inputs else None
    return shape is not None and domain(_sizes(shape, dims))


def _sizes(shape: tuple[int, ...], dims: Sequence[str]) -> dict[str, int]:
    """The last names take the last axes, and the first name the product of the rest."""
    padded = (1,) * (len(dims) - len(shape)) + shape
    leading = len(padded) - len(dims) + 1
    return dict(zip(dims, (math.prod(padded[:leading]), *padded[leading:]), strict=True))


def _problems(
    compared: Compared,
    stage: Stage,
    pair: StepPair,
    places: tuple[Integers, Integers],
    outside: list[int],
) -> Iterator[str]:
    """`outside` holds the kinds at these places that lie outside the domain."""
    known, settings = pair.before.known, compared.settings
    example = known.kernel(outside[0])
    where = (
        f"{example.name} at {describe(example.inputs)}"
        if example.inputs
        else f"{example.name}, whose shape is not recorded,"
    )
    old, new = (
        Counter(known.label[group.kinds[0, own]].tolist())
        for (group, _), own in zip(pair.sides, places, strict=True)
    )
    if old != new:
        moved = f"{old.total()} launches a step before, {new.total()} after"
        if old.total() == new.total():
            moved = f"{known.labels[max(old - new)].name} became {known.labels[max(new - old)].name}"
        yield f"{where} changed kernel: {moved}"
        return
    samples = []
    for group, own in zip((pair.before, pair.after), places, strict=True):
        durations = group.matrix(lambda capture, rows: capture.duration_us[rows], own)
        counted = np.isin(known.identity[group.kinds[:, own]], known.identity[outside])
        launches = counted.sum(axis=1)
        means = np.where(launches, (durations * counted).sum(axis=1) / np.maximum(launches, 1), np.nan)
        samples.append(
            Sample(means, group.capture_numbers, stage.pairing.strata[group], group in stage.pairing.mixed)
        )
    was, now = (sample.levelled(levels) for sample, levels in zip(samples, stage.drift.times, strict=True))
    time = difference(was, now, settings, settings.shape_noise_pct)
    # Every kernel of the step is tested at once, so the allowance is at least that of a total.
    if time and time.rise > max(time.noise, settings.total_noise_pct / 100 * time.before):
        yield (
            f"{where} got slower: {time.before:.2f} to {time.after:.2f} us, "
            f"with a noise of {time.noise:.2f} us"
        )
