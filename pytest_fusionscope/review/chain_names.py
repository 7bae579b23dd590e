"""Read the chain that a guard names. A name that can match nothing would make the guard pass for ever."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.name_parts import COLLECTIVES
from pytest_fusionscope.catalogue.operators import LISTED_TYPES, entry_of, general_name, stem, takes_a_number
from pytest_fusionscope.catalogue.pattern_language import words_in
from pytest_fusionscope.catalogue.ready_made import ReadyMade

_VERSION = re.compile(r"(?<=.)v\d+$")


def common_name(op: str) -> str:
    """The same for every case, version and synonym of an operator."""
    name = _VERSION.sub("", stem(op)).removeprefix("hcom_").rstrip("_")
    return name if takes_a_number(name) else stem(entry_of(name).name)


def names_for(op: str) -> tuple[str, ...]:
    """The common names by which a kernel of this type may be asked for, the closest first."""
    name = common_name(op)
    return tuple(dict.fromkeys((name, general_name(name))))


def asks_for_a_version(ops: Sequence[str]) -> bool:
    """One operator with its version may be a guard against that version alone."""
    return len(ops) == 1 and bool(_VERSION.search(ops[0].lower()))


def require_known(ops: Sequence[str], capture: Capture, catalogue: Catalogue) -> None:
    """A fusion takes its members out of the capture, so the catalogue's names count too."""
    spelled = {common_name(op): op for op in (*_catalogued(capture, catalogue), *capture.op.values)}
    kernel_names = {name.lower() for name in capture.table.text("name").values}
    for op in ops:
        if common_name(op) in spelled or catalogue.lists(op) or op.lower() in kernel_names:
            continue
        fault = f"{op!r} is neither in {capture.id} nor an operator that we know, so it could never be found"
        if re.search(r"[\s,;|>]", op):
            raise FusionscopeError(f"{fault}; join operator names with '+', as in 'Add+RmsNorm'")
        near = [spelled[name] for name in get_close_matches(common_name(op), spelled)]
        raise FusionscopeError(
            fault
            + (f"; nearest: {', '.join(near)}" if near else "")
            + ". If it is spelt right, declare it in a fusionscope_operator_families hook"
        )


def _catalogued(capture: Capture, catalogue: Catalogue) -> Iterator[str]:
    yield from COLLECTIVES
    yield from catalogue.added_families
    for entry in (*catalogue.entries, *capture.backend.decomposed, *capture.backend.composed):
        motif = entry.motif if isinstance(entry, ReadyMade) else entry
        if motif.in_order:
            yield from words_in(motif.in_order.sequence)
        if isinstance(entry, ReadyMade):
            yield entry.kernel
    yield from LISTED_TYPES
