"""An arm's complete steps, lined up kernel by kernel so that any place in a step can be measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import TypeVar

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import scrambled
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.review.samples import Sample
from pytest_fusionscope.review.steps import SteppedCapture

_MAX_FORMS_PAIRED_BY_SHAPE = 32
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AlikeSteps:
    """The steps of an arm that launch the same kernels. An arm has one form, unless shapes change."""

    kinds: Integers
    # By capture: a row of capture positions per step, in the order of `kinds`.
    rows: dict[Capture, Integers]

    @cached_property
    def capture(self) -> Capture:
        return next(iter(self.rows))

    def row(self, place: int) -> int:
        return int(self.rows[self.capture][0, place])

    def op(self, place: int) -> str:
        return self.capture.op[self.row(place)]

    def family(self, place: int) -> OpFamily:
        return self.capture.family_at(self.row(place))

    def sizes(self, place: int, *, outputs_only: bool = False) -> set[int]:
        """Element counts of a kernel's tensors, which survive the reshaping that a fusion may do."""
        inputs, outputs = self.capture.tensors(self.row(place))
        tensors = (*(outputs or ()), *(() if outputs_only else inputs or ()))
        return {tensor.elements for tensor in tensors if tensor.elements and tensor.elements > 1}

    @cached_property
    def critical(self) -> Mask:
        return np.isin(self.rows[self.capture][0], self.capture.critical.rows)


# A form, and for each site in it the places of the site's kernels.
Sites = Sequence[tuple[AlikeSteps, Integers]]


@dataclass(frozen=True, eq=False)
class Arm:
    runs: Sequence[SteppedCapture]
    forms: Sequence[AlikeSteps]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(run.capture.id for run in self.runs)

    @property
    def period_us(self) -> float | None:
        """From one step's first kernel to the next one's, so host time counts too."""
        starts = [run.capture.table.start_ns[run.rows[run.steps[:, 0]]] for run in self.runs]
        periods = [float(np.median(np.diff(each))) / 1000 for each in starts if len(each) > 1]
        return fmean(periods) if periods else None


def build_arm(runs: Sequence[SteppedCapture]) -> Arm:
    steps: dict[int, dict[SteppedCapture, list[Integers]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        sums = np.concatenate((np.zeros(1, np.uint64), np.cumsum(scrambled(run.kinds))))
        contents = (sums[run.steps[:, 1]] - sums[run.steps[:, 0]]).tolist()
        if steps and steps.keys().isdisjoint(contents):
            raise FusionscopeError(
                f"{run.capture.id} and {runs[0].capture.id} launch different kernels, "
                "so they are not repeats "
                "of one arm; name only captures of one variant"
            )
        for content, span in zip(contents, run.steps, strict=True):
            steps[content][run].append(span)
    return Arm(runs, [_form(by_run) for by_run in steps.values()])


def _form(spans: dict[SteppedCapture, list[Integers]]) -> AlikeSteps:
    first = next(iter(spans))
    kinds = first.kinds[slice(*spans[first][0])]
    rows = {}
    for run, own in spans.items():
        index = np.array(own)[:, :1] + np.arange(len(kinds))
        if (run.kinds[index] != kinds).any():
            # Streams interleave differently from step to step: the k-th launch of a kind is its own twin.
            by_kind = np.take_along_axis(index, np.argsort(run.kinds[index], axis=1, kind="stable"), 1)
            index[:, np.argsort(kinds, kind="stable")] = by_kind
        rows[run.capture] = run.rows[index]
    return AlikeSteps(kinds, rows)


def best_pairs(olds: Sequence[T], news: Sequence[T], likeness: Callable[[T, T], float]) -> list[tuple[T, T]]:
    """Pair each at most once, the most alike first, and equals in the order given."""
    pairs: list[tuple[T, T]] = []
    for old, new in sorted(product(olds, news), key=lambda pair: -likeness(*pair)):
        if not any(old is one or new is other for one, other in pairs):
            pairs.append((old, new))
    return pairs


def paired_forms(before: Arm, after: Arm, findings: list[Finding]) -> list[tuple[AlikeSteps, AlikeSteps]]:
    pairs = list(zip(before.forms, after.forms, strict=False))
    if 1 < max(len(before.forms), len(after.forms)) <= _MAX_FORMS_PAIRED_BY_SHAPE:
        sizes = {
            form: set().union(*map(form.sizes, np.unique(form.kinds, return_index=True)[1].tolist()))
            for form in (*before.forms, *after.forms)
        }
        pairs = best_pairs(
            before.forms,
            after.forms,
            lambda one, other: len(sizes[one] & sizes[other]) / (len(sizes[one] | sizes[other]) or 1),
        )
    if unpaired := len(before.forms) + len(after.forms) - 2 * len(pairs):
        findings.append(
            warning("unpaired-steps", f"{unpaired} step shapes run in one arm only, and are left out")
        )
    return pairs


def site_rows(sites: Sites) -> Iterator[tuple[Capture, Integers]]:
    """Capture positions, shaped steps by sites by members."""
    for form, places in sites:
        for capture, rows in form.rows.items():
            yield capture, rows[:, places]


def per_site(sites: Sites, measure: Callable[[Capture, Integers], Floats]) -> Sample | None:
    """`measure` gives a value for each step and site. None if some capture never knows it."""
    values = defaultdict(list)
    for capture, rows in site_rows(sites):
        means = measure(capture, rows).mean(axis=1)
        values[capture].append(means[~np.isnan(means)])
    joined = [np.concatenate(each) for each in values.values()]
    return Sample(joined) if joined and all(map(len, joined)) else None


def step_total(forms: Sequence[AlikeSteps], counted: Sequence[Mask]) -> Sample:
    """Time per step. Several forms are averaged, and each one's spread is taken about its own median."""
    by_capture = defaultdict(list)
    for form, mask in zip(forms, counted, strict=True):
        for capture, rows in form.rows.items():
            by_capture[capture].append(capture.duration_us[rows[:, mask]].sum(axis=1))
    samples = []
    for totals in by_capture.values():
        spread = [each - np.median(each) for each in totals if len(each) > 1] or [np.zeros(1)]
        samples.append(np.concatenate(spread) + fmean(float(np.median(each)) for each in totals))
    return Sample(samples)
