"""Reviews and combinations as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.base.verdicts import Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.report.formatting import UNKNOWN, US, TimeUnit, basis, number
from pytest_fusionscope.review.results import (
    PIPES,
    UNAVAILABLE,
    Combination,
    Comparison,
    OperatorDiff,
    Review,
    ShownSide,
)

NO_FUSION = "no fusion found: no kernels were replaced by others"
_DRIFT_WORTH_SAYING_PCT = 2
_MOST_NAMED = 10
_TENTHS_OF_MS_FROM_US = 100_000
_OPERATORS_SHOWN, _OPERATORS_BRIEF = 5, 2
_STEP_OF = "step measured on"
_LEAST_FACTS = ("time a site", "stage", "measured on")
_BRIEF_FACTS = (*_LEAST_FACTS, "saving", "work", "busy counts", "mending")
STATES = {State.ACCEPTED: "acceptance-grade", State.EXPLORATORY: "exploratory"}
_OPPOSED = {Outcome.GAIN, Outcome.LOSS}


def short_title(review: Review) -> str:
    """Arms that share no kernel make the whole step one change, which would fill the screen."""

    title = review.title
    for ops in sorted((review.replaced, review.fused), key=len, reverse=True):
        if len(ops) > _MOST_NAMED:
            title = title.replace("+".join(ops), f"{ops[0]}+{ops[1]}+... ({len(ops):,} kernels)", 1)
    return title


def busy_rows(review: Review) -> list[tuple[str, float | None, float | None]]:
    """Busy cycles per site, by pipe, leaving out pipes that neither side used."""

    def cycles(side: ShownSide | None, pipe: str) -> float | None:
        return side.busy_cycles.get(pipe) if side else None

    rows = [(pipe, cycles(review.before, pipe), cycles(review.after, pipe)) for pipe in PIPES]
    return [row for row in rows if row[1] or row[2]]


def _megabytes(byte_count: float | None) -> str:
    return UNKNOWN if byte_count is None else f"{byte_count / 1e6:,.2f} MB"


def _from_to(times_us: Sequence[float], joining: str = " -> ", digits: int = 1, step_us: float = 0) -> str:
    """Long times, and the parts of a long step, are in ms. They keep enough digits to show a small change."""
    unit = TimeUnit.for_step(max(*times_us, step_us))
    digits = digits if unit == US else 2 if max(times_us) < _TENTHS_OF_MS_FROM_US else 1
    return f"{joining.join(f'{each / unit.in_us:,.{digits}f}' for each in times_us)} {unit.name}"


def review_facts(review: Review) -> Iterator[tuple[str, str]]:
    if review.before_us is None or review.after_us is None:
        return
    times_us = review.before_us, review.after_us
    unit = TimeUnit.for_step(max(times_us))

    def scaled(time_us: float | None, digits: int = 1) -> str:
        return number(time_us and time_us / unit.in_us, digits)

    noise = UNKNOWN if review.noise_us is None else f"{scaled(review.noise_us, 2)} {unit.name}"
    allowance = "" if review.noise_known else " (a fixed allowance)"
    yield "time a site", f"{_from_to(times_us)}: {review.outcome}, noise {noise}{allowance}"
    predicted = "-".join(map(scaled, review.predicted_us or [None]))
    if review.likely_us is not None:
        predicted += f", likely {scaled(review.likely_us)}, {basis(review.estimated_by)}"
    yield (
        "saving",
        f"{scaled(review.before_us - review.after_us)} {unit.name} measured, predicted {predicted}",
    )
    yield "sites a step", f"{review.sites[0]:g} -> {review.sites[1]:g}, at {review.shape}"
    if len(review.shapes) > 1:
        ends = (
            f"{s.shape}: {s.before_us:.1f} -> {s.after_us:.1f} us"
            for s in (review.shapes[0], review.shapes[-1])
        )
        yield "shapes", f"{len(review.shapes):,}, from {' up to '.join(ends)}"
    if review.stage:
        # These are the captures in which the fused kernel does run, so they must not read as the culprits.
        yield "measured on" if review.verdict is Verdict.NOT_ENGAGED else "stage", ", ".join(review.stage)
    yield "work", f"{review.work}: {review.work_arithmetic}"
    ratios = f"{review.core_pipe} x{number(review.busy_ratio, 2)}, load x{number(review.load_busy_ratio, 2)}"
    yield "busy counts", UNAVAILABLE if review.busy_ratio is None else ratios
    if review.epilogue_us:
        yield (
            "epilogue",
            f"{review.epilogue_us[0]:.1f} -> {review.epilogue_us[1]:.1f} us outside the "
            f"{review.core_pipe} pipe's work",
        )
    yield "traffic", " -> ".join(map(_megabytes, review.traffic_bytes))
    if review.cores:
        yield "cores", f"{review.cores[0]} -> {review.cores[1]}"
    if review.recoverable_us is not None and review.mended_gain_us is not None:
        gain = round(review.mended_gain_us, 1)
        left = f"{gain} us faster than" if gain else "no faster than"
        yield (
            "mending",
            f"could win back {review.recoverable_us:.1f} us a site, leaving it {left} what it replaced",
        )


def headline(comparison: Comparison) -> str:
    """What happened to the step. Its period is what the user waits for, so that comes first."""
    if comparison.outcome is Outcome.UNKNOWN:
        unequal = any(review.verdict is Verdict.UNEQUAL_WORK for review in comparison.reviews)
        return "the arms do not do the same work" if unequal else "the arms cannot be compared"
    if comparison.slower:
        return f"the step got slower: {comparison.slower}"
    if comparison.in_doubt:
        return f"the step may have got slower: {comparison.in_doubt}"
    moved = {Outcome.GAIN: "fell", Outcome.LOSS: "rose", Outcome.INDISTINGUISHABLE: "went"}
    (old, new), outcome = comparison.step_us, comparison.outcome
    figures = compute = f"its compute {moved[outcome]} from {_from_to((old, new), ' to ')}"
    was, now = comparison.step_period_us
    if was and now and comparison.period_outcome is not Outcome.UNKNOWN:
        digits = 0 if min(was, now) >= 100 else 1
        period = f"its period {moved[comparison.period_outcome]} from {_from_to((was, now), ' to ', digits)}"
        if comparison.period_outcome is Outcome.INDISTINGUISHABLE:
            figures = f"{compute}; {period}, within its noise"
            # Compute that only became idle time is no gain for the step.
            outcome = outcome if was - now > (old - new) / 2 else Outcome.INDISTINGUISHABLE
        else:
            joining = "though" if {outcome, comparison.period_outcome} == _OPPOSED else "and"
            figures = f"{period}, {joining} {compute}"
            outcome = comparison.period_outcome
    verb = "gained" if outcome is Outcome.GAIN else "did not change beyond its noise"
    return f"the step {verb}: {figures}{_drift_aside(comparison)}"


def _drift_aside(comparison: Comparison) -> str:
    clock, drift = (100 * ((factor or 1) - 1) for factor in (comparison.clock, comparison.drift))
    if abs(clock) >= _DRIFT_WORTH_SAYING_PCT:
        return f" (at one clock: the same cycles took {clock:+.0f}% after, which is divided out)"
    return (
        f" (the untouched kernels moved by {drift:+.0f}% too)"
        if abs(drift) >= _DRIFT_WORTH_SAYING_PCT
        else ""
    )


def moved_operators(comparison: Comparison) -> list[OperatorDiff]:
    return [each for each in comparison.operators if each.moved]


def _operator_text(each: OperatorDiff, step_us: float) -> str:
    calls = "" if each.calls[0] == each.calls[1] else " in {:g} -> {:g} calls".format(*each.calls)
    return f"{each.op} {_from_to(each.time_us, step_us=step_us)}{calls}"


def operator_lines(comparison: Comparison, most: int = _OPERATORS_SHOWN) -> Iterator[str]:
    moved = moved_operators(comparison)
    for label, sign in (("more time", 1), ("less time", -1)):
        own = [each for each in moved if sign * (each.time_us[1] - each.time_us[0]) > 0]
        if own:
            more = f"; and {len(own) - most} more" if len(own) > most else ""
            texts = (_operator_text(each, max(comparison.step_us)) for each in own[:most])
            yield f"{label} a step: {'; '.join(texts)}{more}"


def left_to_do(comparison: Comparison) -> list[str]:
    unit = TimeUnit.for_step(max(comparison.step_us))
    return [f"{item.title} ({unit.span(item.saved_us)} a step)" for item in comparison.next_items]


def comparison_facts(comparison: Comparison) -> Iterator[tuple[str, str]]:
    before_us, after_us = comparison.step_us
    yield "arms", f"{', '.join(comparison.before)} -> {', '.join(comparison.after)}"
    if comparison.step_of:
        yield _STEP_OF, ", ".join(comparison.step_of)
    yield (
        "compute a step",
        f"{before_us:,.1f} -> {after_us:,.1f} us: {comparison.outcome}, "
        f"noise {comparison.step_noise_us:,.1f} us",
    )
    yield "step period", " -> ".join(number(period, unit=" us") for period in comparison.step_period_us)
    yield "repeats", " -> ".join(map(str, comparison.repeats))
    yield "drift", comparison.drift_note


def untold_objections(comparison: Comparison) -> list[str]:
    """Those that no finding and no verdict's reason holds already."""
    told = [finding.message for finding in comparison.findings] + [r.reason for r in comparison.reviews]
    told.append(headline(comparison))
    return [text for text in comparison.objections if not any(text in each for each in told)]


def comparison_text(comparison: Comparison, *, verbose: bool) -> str:
    lines = [
        headline(comparison),
        *operator_lines(comparison, _OPERATORS_SHOWN if verbose else _OPERATORS_BRIEF),
    ]
    facts = comparison_facts(comparison)
    lines += [f"{label}: {text}" for label, text in facts if verbose or label == _STEP_OF]
    lines += [f"{finding.severity}: {finding.code}: {finding.message}" for finding in comparison.findings]
    lines += [f"error: {text}" for text in untold_objections(comparison)]
    for review in comparison.reviews:
        lines += ["", f"{review.verdict}: {short_title(review)}", f"  {review.reason}"]
        lines += [f"  {line}" for line in _review_lines(review, verbose, alone=len(comparison.reviews) == 1)]
    if not comparison.reviews and comparison.outcome is not Outcome.UNKNOWN:
        lines += ["", NO_FUSION]
    lines += claim_lines(comparison)
    if comparison.holds and comparison.guard:
        lines += ["", "a review sees sizes and times but no values, so compare the model's outputs too"]
        lines.append("keep it in place with this test:")
        lines += [f"  {line}" for line in comparison.guard.splitlines()]
        left = left_to_do(comparison)[: None if verbose else 1]
        lines.append(f"left to do: {'; '.join(left) or 'the plan of the after arm is empty'}")
    return "\n".join(map(printable, lines))


def _review_lines(review: Review, verbose: bool, *, alone: bool) -> Iterator[str]:
    """A change that passes beside others gets its times alone."""
    facts = dict(review_facts(review))
    if not verbose:
        if review.work is WorkStatus.EQUAL and "work" in facts:
            facts["work"] = str(review.work)
        wanted = _BRIEF_FACTS if alone or not review.closes else _LEAST_FACTS
        facts = {label: text for label, text in facts.items() if label in wanted}
    if verbose or review.state is State.EXPLORATORY:
        facts["measurement"] = STATES[review.state]
    yield from (f"{label}: {text}" for label, text in facts.items())
    yield from (f"note: {note}" for note in review.notes)
    yield from (f"suspect: {each}" for each in review.suspects)


def claim_lines(comparison: Comparison) -> Iterator[str]:
    """The answers to `only_in` and `sizes`."""
    if comparison.leaks == ():
        yield f"nothing changed outside {comparison.only_in}"
    yield from (f"outside {comparison.only_in}: {leak}" for leak in comparison.leaks or ())
    if comparison.sizes:
        yield f"across sizes, {comparison.sizes.message}"


def combination_text(combination: Combination) -> str:
    kind = "measured savings" if combination.measured else "predicted ceilings"
    lines = [
        (
            f"{kind} in {combination.scope} ({combination.total_us:,.1f} us, "
            f"noise {number(combination.noise_us, unit=' us')}):"
        )
    ]
    for name, alone in combination.singles_us.items():
        lines.append(
            f"  {name}: {alone:.1f} us alone; "
            f"residual given the others {number(combination.residual_us[name], unit=' us')}"
        )
    verdict = {True: "additive", False: "not additive", None: "additivity is within the noise"}[
        combination.additive
    ]
    lines.append(f"  together: {combination.combined_us:.1f} us ({combination.combined_pct:.2f}%): {verdict}")
    for (one, other), rows in combination.shared_sites.items():
        lines.append(
            f"  {one} and {other} share {len(rows)} kernels, from data row {rows[0] if rows else UNKNOWN}"
        )
    lines += [f"{f.severity}: {f.code}: {f.message}" for f in combination.findings]
    if combination.claim_holds is False:
        lines.append(f"the claim of {combination.claim_us:g} us is more than they save together")
    return "\n".join(map(printable, lines))
