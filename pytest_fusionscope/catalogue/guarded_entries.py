"""An extension's entries, with its functions wrapped so that a mistake in one is reported as its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.entry_checks import names_in
from pytest_fusionscope.catalogue.operands import Bound, Operands, UnrecordedError
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade
from pytest_fusionscope.catalogue.snippets import Draft, MisfitError

_Answer = TypeVar("_Answer")


class _NameError(Exception):
    """A name that the match has not bound."""


class _CheckedBound(Bound):
    """A check that asks for an unknown number becomes a condition, whatever it would make of None."""

    def argument(self, *names: str, default: Any = None) -> Any:
        if (value := super().argument(*names, default=default)) is None:
            raise UnrecordedError
        return value


@dataclass(frozen=True)
class _Match(Operands):
    # Those of all the motif's forms.
    names: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Bound:
        self._check(name)
        return super().__getitem__(name)

    def _bound(self, name: str) -> Bound:
        self._check(name)
        if not self.has(name):
            raise _NameError(f"{name!r}, which the form that matched lacks; test m.has({name!r}) first")
        return self.bound[name]

    def _check(self, name: str) -> None:
        if name not in self.names:
            raise _NameError(f"{name!r}, but the motif's names are {', '.join(sorted(self.names))}")


class Guard:
    """For all the entries of one load, since operators that share a motif must go on sharing it."""

    def __init__(self) -> None:
        self._motifs: dict[Motif, Motif] = {}

    def entry(self, who: str, entry: ReadyMade | Motif) -> ReadyMade | Motif:
        motif = entry.motif if isinstance(entry, ReadyMade) else entry
        calls = _Calls(f"{who}: pattern {motif.name!r}", names_in(motif) | {"result"})
        if motif not in self._motifs:
            self._motifs[motif] = replace(motif, where=calls.check("its `where`", motif.where))
        if isinstance(entry, Motif):
            return self._motifs[motif]
        return replace(
            entry,
            motif=self._motifs[motif],
            needs=tuple(need._replace(holds=calls.check("a Need", need.holds)) for need in entry.needs),
            variant=calls.check("its `variant`", entry.variant),
            write=entry.write and calls.writer(entry.write),
        )


@dataclass(frozen=True)
class _Calls:
    who: str
    names: frozenset[str]

    def check(self, what: str, holds: Callable[[Operands], bool]) -> Callable[[Operands], bool]:
        def checked(m: Operands) -> bool:
            bound: dict[str, Bound] = {name: _CheckedBound(*each) for name, each in m.bound.items()}
            return self._call(what, holds, replace(m, bound=bound))

        return checked

    def writer(self, write: Callable[[Operands, Draft], str]) -> Callable[[Operands, Draft], str]:
        def written(m: Operands, s: Draft) -> str:
            code: object = self._call("its `write`", lambda match: write(match, s), m)
            if not isinstance(code, str):
                raise FusionscopeError(f"{self.who}: its `write` must return the code as text, not {code!r}")
            return code

        return written

    def _call(self, what: str, function: Callable[[Operands], _Answer], m: Operands) -> _Answer:
        try:
            return function(
                _Match(**{each.name: getattr(m, each.name) for each in fields(m)}, names=self.names)
            )
        except (UnrecordedError, MisfitError):
            raise
        except _NameError as error:
            raise FusionscopeError(f"{self.who}: {what} asks for {error}") from error
        except Exception as error:  # the extension's code may raise anything
            raise FusionscopeError(f"{self.who}: {what} raised {type(error).__name__}: {error}") from error
