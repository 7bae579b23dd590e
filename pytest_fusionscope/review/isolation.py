"""Check the claim that a change touches only a declared shape domain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.review.arms import AlikeSteps, per_site
from pytest_fusionscope.review.results import Comparison
from pytest_fusionscope.review.samples import change


def leaks(comparison: Comparison, domain: Domain, dims: Sequence[str], kernel: str = "*") -> list[str]:
    """What changed outside the domain. `dims` names the axes of each kernel's first input."""
    found: list[str] = []
    checked = 0
    for before, after in comparison.pairs:
        for kind in np.union1d(before.kinds, after.kinds).tolist():
            old, new = np.flatnonzero(before.kinds == kind), np.flatnonzero(after.kinds == kind)
            form, place = (before, old[0]) if len(old) else (after, new[0])
            row = form.row(place)
            name, inputs = form.capture.table.text("name")[row], form.capture.tensors(row)[0]
            if form.family(place) == OpFamily.COMMUNICATION or not any(
                fnmatchcase(n, kernel) for n in (name, form.op(place))
            ):
                continue
            checked += 1
            shape = inputs[0].shape if inputs else None
            if shape is not None and domain(_sizes(shape, dims)):
                continue
            where = (
                f"{name} at {describe(inputs)}"
                if shape is not None
                else f"{name}, whose shape is not recorded,"
            )
            found += [f"{where} {problem}" for problem in _problems(comparison, (before, old), (after, new))]
    if not checked:
        raise FusionscopeError(f"no kernel matches {kernel!r}, so there is nothing to check")
    return list(dict.fromkeys(found))


def _sizes(shape: tuple[int, ...], dims: Sequence[str]) -> dict[str, int]:
    """The last names take the last axes, and the first name the product of the rest."""
    padded = (1,) * (len(dims) - len(shape)) + shape
    leading = len(padded) - len(dims) + 1
    return dict(zip(dims, (math.prod(padded[:leading]), *padded[leading:]), strict=True))


def _problems(comparison: Comparison, *sides: tuple[AlikeSteps, np.ndarray]) -> Iterator[str]:
    counts = [len(places) for _, places in sides]
    if counts[0] != counts[1]:
        yield f"changed kernel: {counts[0]} launches a step before, {counts[1]} after"
        return
    old, new = (
        per_site([(form, places[:, None])], lambda c, rows: c.duration_us[rows[..., 0]])
        for form, places in sides
    )
    assert old and new
    settings = comparison.settings
    time = change(old, new.divided(comparison.drift), settings, settings.shape_noise_pct)
    # Every kernel of the step is tested at once, so the allowance is at least that of a total.
    if -time.saved > max(time.noise, settings.total_noise_pct / 100 * time.before):
        yield f"got slower: {time.before:.2f} to {time.after:.2f} us, with a noise of {time.noise:.2f} us"
