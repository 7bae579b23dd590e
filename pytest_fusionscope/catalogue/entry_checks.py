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
        for name in sorted(set(motif.returns).difference(*map(_operator_names, motif.forms))):
            yield f"returns {name!r}, but no operator of its forms is named so"
    if isinstance(entry, ReadyMade) and not all(isinstance(need, Need) for need in entry.needs):
        yield "needs a list of Need values for `needs`"


def _expression_problems(expression: object) -> Iterator[str]:
    if isinstance(expression, Op):
        for word in expression.words:
            if word.startswith("@") and word[1:] not in FAMILY_NAMES:
                yield f"names the unknown family {word}"
    elif not isinstance(expression, Value | Either):
        yield f"holds {expression!r}, where a Value or an op(...) belongs"
    for part in _parts(expression):
        yield from _expression_problems(part)


def _operator_names(expression: object) -> Iterator[str | None]:
    if isinstance(expression, Op):
        yield expression.name
    for part in _parts(expression):
        yield from _operator_names(part)


def _parts(expression: object) -> tuple[object, ...]:
    if isinstance(expression, Op):
        return expression.operands
    return expression.options if isinstance(expression, Either) else ()
