"""What is wrong with a Motif or a ReadyMade that an extension gives."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.catalogue.operands import Need
from pytest_fusionscope.catalogue.operators import FAMILY_NAMES
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade
from pytest_fusionscope.catalogue.structure import Either, Op, Value


def check_entry(entry: ReadyMade | Motif) -> str | None:
    return next(_problems(entry), None)


def _problems(entry: ReadyMade | Motif) -> Iterator[str]:
    motif = entry.motif if isinstance(entry, ReadyMade) else entry
    if not isinstance(motif, Motif):
        yield "is no Motif; a ReadyMade takes its kernel's type first, and its Motif second"
    elif not (isinstance(motif.forms, tuple | list) and motif.forms):
        yield "needs a list of one or more forms, such as [op('Relu', op('Add'))]"
    elif any(isinstance(form, Value) for form in motif.forms):
        yield "has a form with no operator"
    else:
        for form in motif.forms:
            yield from _expression_problems(form)
        for field in ("hazards", "returns", "takes"):
            if isinstance(getattr(motif, field), str):
                yield f"needs a list for `{field}`, not one string"
        for name in sorted(set(motif.returns).difference(*(_names(form, (Op,)) for form in motif.forms))):
            yield f"returns {name!r}, but no operator of its forms is named so"
        # The default of `takes` is no claim that there is an x.
        for name in sorted(set(motif.takes) - names_in(motif)) if motif.takes != Motif.takes else ():
            yield f"takes {name!r}, but no value of its forms is named so"
        if not callable(motif.where):
            yield "needs a function of the match for `where`"
    if isinstance(entry, ReadyMade):
        yield from _operator_problems(entry)


def _operator_problems(entry: ReadyMade) -> Iterator[str]:
    is_a_list = isinstance(entry.needs, tuple | list) and not isinstance(entry.needs, Need)
    if not (is_a_list and all(isinstance(need, Need) for need in entry.needs)):
        yield "needs a list of Need values for `needs`"
        return
    for holds, condition, miss in entry.needs:
        if not (callable(holds) and isinstance(condition, str) and isinstance(miss, str | None)):
            yield "has a malformed Need; give a function of the match, then its condition and miss as text"
    if not (entry.write is None or callable(entry.write)):
        yield "needs a function of the match and the draft for `write`"


def names_in(motif: Motif) -> frozenset[str]:
    """Of the values and the operators of all its forms."""
    forms = (*motif.forms, *motif.beside, *motif.perhaps_beside)
    return frozenset(name for form in forms for name in _names(form, (Op, Value)))


def _expression_problems(expression: object) -> Iterator[str]:
    if isinstance(expression, Op):
        for word in expression.words:
            if word.startswith("@") and word[1:] not in FAMILY_NAMES:
                yield f"names the unknown family {word}"
    elif not isinstance(expression, Value | Either):
        yield f"holds {expression!r}, where a Value or an op(...) belongs"
    for part in _parts(expression):
        yield from _expression_problems(part)


def _names(expression: object, kinds: tuple[type[Op | Value], ...]) -> Iterator[str]:
    if isinstance(expression, kinds) and expression.name:
        yield expression.name
    for part in _parts(expression):
        yield from _names(part, kinds)


def _parts(expression: object) -> tuple[object, ...]:
    if isinstance(expression, Op):
        return expression.operands
    return expression.options if isinstance(expression, Either) else ()
