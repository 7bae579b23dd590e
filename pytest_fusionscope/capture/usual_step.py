"""Rebuild the step that several steps would all be, had each not lost a few kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Integers, Mask

# Past these shares of one step and of all steps, the steps differ for some other reason.
_MOST_LOST_A_STEP, _MOST_LOST = 0.1, 0.04
# The chance that random losses are taken for a branch of the program.
_FALSE_ALARM = 0.001
# So many kernels are seldom lost together, and nothing else with them.
_LEAST_ENDING = 2
_END = -1
_UNISON, _READ_AHEAD = 8, 256


def aligned_steps(tokens: Integers, edges: Integers) -> Iterator[Integers]:
    """For each kind of step that lost kernels: a row of positions a step, with -1 for a lost kernel."""
    lengths = np.diff(edges)
    order = np.argsort(lengths, kind="stable")
    apart = np.diff(lengths[order]) > np.maximum(2, _MOST_LOST * lengths[order[1:]])
    for alike in map(np.sort, np.split(order, np.flatnonzero(apart) + 1)):
        if len(alike) < MIN_REPEATS or _all_equal(tokens, edges[alike], edges[alike + 1]):
            continue
        slots = _by_majority(tokens, edges[alike], edges[alike + 1])
        if slots is not None:
            # A loop that ends early leaves gaps that open anywhere but close at one place.
            slots = slots[~(_took_a_branch(slots < 0) | _took_a_branch(slots[:, ::-1] < 0))]
            slots = slots[~_lacks_an_ending(slots, tokens)]
            slots = slots[:, (slots >= 0).any(axis=0)]
            if len(slots) >= MIN_REPEATS and 0 < (slots < 0).mean() <= _MOST_LOST:
                yield slots


def are_ragged(tokens: Integers, edges: Integers) -> bool:
    """Whether the steps run the same kernels, but no number of them is the usual one."""
    lengths = np.diff(edges)
    if len(lengths) < MIN_REPEATS or 2 * np.unique(lengths, return_counts=True)[1].max() >= len(lengths):
        return False
    steps_with = np.zeros(tokens.max() + 1, int)
    for start, end in pairwise(edges.tolist()):
        steps_with[tokens[start:end]] += 1
    return bool((2 * steps_with[tokens] > len(lengths)).mean() >= 1 - _MOST_LOST)


def _all_equal(tokens: Integers, starts: Integers, ends: Integers) -> bool:
    first = tokens[starts[0] : ends[0]]
    return all(np.array_equal(first, tokens[start:end]) for start, end in zip(starts, ends, strict=True))


def _by_majority(tokens: Integers, starts: Integers, ends: Integers) -> Integers | None:
    """All steps are read side by side. The next kernel is the one that most show, and the others wait."""
    at, columns, last, in_unison = starts.copy(), [], _END, 0
    middle, padded = len(starts) // 2, np.append(tokens, _END)
    while True:
        shown = padded[np.where(at < ends, at, len(tokens))]
        usual = np.partition(shown, middle)[middle]
        # Most steps may have lost one of a long run of equal kernels, so the longer runs count.
        goes_on = (
            last != usual and last != _END and np.count_nonzero(shown == last) >= max(2, len(starts) / 5)
        )
        last = last if goes_on else usual
        if last == _END:
            break
        agrees = shown == last
        if not goes_on and np.count_nonzero(agrees) <= middle:
            return None
        columns.append(np.where(agrees, at, -1)[:, None])
        at += agrees
        # Few losses leave long stretches that are alike in all steps, and those are read in one go.
        in_unison = in_unison + 1 if agrees.all() else 0
        if in_unison >= _UNISON and (alike := _alike_from(tokens, at, ends)).size:
            columns.append(alike)
            at, last = alike[:, -1] + 1, tokens[alike[0, -1]]
    if not columns:
        return None
    slots = np.concatenate(columns, axis=1)
    # A step with kernels left over has some that the others lack.
    fitting = slots[(at == ends) & ((slots < 0).sum(axis=1) <= max(2, _MOST_LOST_A_STEP * slots.shape[1]))]
    return fitting if len(fitting) >= MIN_REPEATS else None


def _alike_from(tokens: Integers, at: Integers, ends: Integers) -> Integers:
    ahead = at[:, None] + np.arange(min(_READ_AHEAD, (ends - at).min()))
    return np.asarray(ahead[:, np.logical_and.accumulate((tokens[ahead] == tokens[ahead[0]]).all(axis=0))])


def _lacks_an_ending(slots: Integers, tokens: Integers) -> Mask:
    """The steps that are whole until they stop short of other kernels, as the optimiser's are."""
    lacks = np.zeros(len(slots), bool)
    for step in np.flatnonzero((slots[:, -_LEAST_ENDING:] < 0).all(axis=1)).tolist():
        length = np.count_nonzero(slots[step] >= 0)
        if (slots[step, :length] >= 0).all():
            ending = tokens[slots[:, length:].max(axis=0)]
            lacks[step] = not np.isin(ending, tokens[slots[step, :length]]).all()
    return lacks


def _took_a_branch(lost: Mask) -> Mask:
    """The steps that lack kernels at a place where losses recur more often than chance allows."""
    opens = lost & ~np.pad(lost, ((0, 0), (1, 0)))[:, :-1]
    counts = opens.sum(axis=0)
    # Equal neighbours pool their losses on one place, hence three times the rate of the other places.
    rate = 3 * (counts.sum() - counts.max()) / len(counts)
    limit, log_chance = 1, math.log(rate) - rate if rate else -math.inf
    while limit < rate or log_chance + math.log((rate or 1) / (limit + 1)) > math.log(
        _FALSE_ALARM / len(counts)
    ):
        limit += 1
        log_chance += math.log(rate / limit)  # of exactly `limit` losses, by Poisson
    return np.asarray(opens[:, counts > limit].any(axis=1))
