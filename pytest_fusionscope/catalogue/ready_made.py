"""A graph pattern, the operators that exist for it, and the three-way check of whether one fits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.operands import Need, Operands, UnrecordedError
from pytest_fusionscope.catalogue.snippets import Draft, MisfitError, Release, Snippet
from pytest_fusionscope.catalogue.structure import Expr, InOrder

# What never changes a tensor's mathematics.
COPIES = frozenset({"cast", "tensormove", "identity", "broadcastto"})
LAYOUTS = COPIES | {"transpose", "transdata"}
VIEWS = LAYOUTS | {"@slice"}


@dataclass(frozen=True, eq=False)
class Motif:
    """One piece of mathematics, as a graph."""

    name: str
    # Its spellings. An earlier one wins, wherever both match.
    forms: tuple[Expr, ...]
    # In place of forms: a `Pattern`'s sequence, whose author vouches for the operands.
    in_order: InOrder | None = field(default=None, kw_only=True)
    # What the shapes must satisfy for it to be this mathematics at all.
    where: Callable[[Operands], bool] = lambda m: True
    # Further results that belong to it: those that it must have, and those that it may.
    beside: tuple[Expr, ...] = ()
    perhaps_beside: tuple[Expr, ...] = ()
    # It may recur for as long as further matches of `beside` are found, as q, k and v do.
    repeats: bool = False
    # The kernels that may stand on its edges, and go away with it.
    through: frozenset[str] = COPIES
    # Whether it is distinctive enough to overrule a link that was only guessed from shapes.
    distinctive: bool = False
    # The operator that it counts as in larger patterns, and the names of that operator's operands.
    becomes: str | None = None
    takes: tuple[str, ...] = ("x",)
    # Names that a larger pattern can ask about, as words, if this match has bound them.
    tells: tuple[str, ...] = ()
    # Named operators whose result the ready-made operator returns too, and those that it still launches.
    returns: tuple[str, ...] = ()
    still_runs: tuple[str, ...] = ()
    # Whether its operator computes in fp32 inside, though it holds a Cube, so that Casts round it go too.
    widens_inside: bool = False
    # Whether it is the backward pass of its operator.
    is_backward: bool = False
    # It is one of several ways to treat its kernels, and does not keep the others from being offered.
    is_alternative: bool = False
    hazards: tuple[str, ...] = ()
    action: Literal["fuse", "fold", "hoist", "delete"] = "fuse"
    advice: str | None = None


class Fit(NamedTuple):
    """It fits if there are no misses, on the conditions given."""

    misses: tuple[str, ...]
    conditions: tuple[str, ...]
    snippet: Snippet
    # Those of the conditions that the capture cannot check. They also hold for a larger operator round it.
    unchecked: tuple[str, ...]
    # The graph positions of the Casts that the snippet makes again.
    kept_casts: frozenset[int]


@dataclass(frozen=True, eq=False)
class ReadyMade:
    """An operator that exists, so that nobody has to write it."""

    # The kernel type alone, as a capture shows it.
    kernel: str
    motif: Motif
    needs: tuple[Need, ...] = ()
    # None where we found no Python call.
    call: str | None = None
    # None where its documentation does not say.
    chips: tuple[Chip, ...] | None = tuple(Chip)
    # Whether autograd knows its derivative. None where that does not apply.
    backward: bool | None = False
    # Returns the code for a match. The match's values are bound to their own names beforehand.
    # None for a backward pass, and where we know of no call.
    write: Callable[[Operands, Draft], str] | None = None
    # Which of several operators for one motif this is. If it does not hold, this one is not even a near miss.
    variant: Callable[[Operands], bool] = lambda m: True
    # Whether an Add that scales one operand, as `torch.add(a, b, alpha=2)` does, is within its mathematics.
    takes_alpha: bool = False

    # Whether autograd can differentiate its backward pass too.
    second_derivative: bool = False
    # Whether its snippet brings a torch.autograd.Function in training, as the operator has no derivative.
    wrapped: bool = False
    # Whether it may stand in a backward pass, which a framework then writes by hand.
    serves_backward: bool = False
    # Whether `write` checks for itself how its operators view each other's results.
    follows_views: bool = False
    # Whether `write` checks for itself a view that makes rows longer or shorter, as a split into heads does.
    follows_rows: bool = False
    # The oldest release that has the call.
    since: Release | None = None
    # Of the plan's item, where "call this for that" would not say what to do.
    title: str | None = None

    @property
    def label(self) -> str:
        return f"{self.kernel} ({self.call})" if self.call and self.call != self.kernel else self.kernel

    @property
    def advice(self) -> str:
        return self.title or f"Call {self.call or self.kernel} for the {self.motif.name}"

    @property
    def has_gradient(self) -> bool:
        return bool(self.backward or self.wrapped)

    def fit(self, operands: Operands) -> Fit:
        misses: list[str] = []
        conditions: list[str] = []
        unchecked: list[str] = []
        for need in (*self.needs, *self._usual_needs(), *self._needs_of_the_run(operands.chips)):
            try:
                if not need.holds(operands):
                    (misses if need.miss else conditions).append(need.miss or need.condition)
            except UnrecordedError:
                unchecked.append(need.condition)
        draft, snippet = Draft(operands.operators), Snippet()
        try:
            if not misses:
                snippet = draft.finished(self._code(operands, draft))
        except SyntaxError as error:
            raise FusionscopeError(f"the code that {self.label} writes is not Python: {error}") from error
        except MisfitError as error:
            misses.append(str(error))
        except UnrecordedError:
            misses.append("its call depends on shapes that the capture lacks: collect again with shapes")
        said = tuple(filter(None, (*draft.conditions, *unchecked, *conditions)))
        return Fit(tuple(misses), said, snippet, tuple(filter(None, unchecked)), frozenset(draft.kept_casts))

    def _code(self, operands: Operands, draft: Draft) -> str:
        if self.motif.is_backward:
            return f"# Autograd runs this as one kernel once the forward pass calls {self.call}."
        if self.call is None:
            return f"# We know of no Python call for {self.kernel}, so we cannot give its arguments."
        if self.write is None:
            return ""
        draft.take_values(operands)
        draft.needs_release(self.since)
        return self.write(operands, draft)

    def _usual_needs(self) -> Iterator[Need]:
        if self.motif.in_order:
            return
        if not self.takes_alpha:
            yield _PLAIN_ADDS
        if not (self.motif.is_backward or self.serves_backward):
            yield _NOT_AUTOGRADS
            yield _WHOLE_GRADIENT
        if not self.second_derivative:
            yield _DIFFERENTIATED_ONCE
        if not (self.motif.is_backward or self.follows_views):
            yield _AS_WRITTEN
        if not (self.motif.is_backward or self.follows_rows):
            yield _SAME_ROWS

    def _needs_of_the_run(self, possible: tuple[Chip, ...]) -> list[Need]:
        needs = []
        if self.chips is None:
            needs.append(_unmet("check that your chip and CANN version have it"))
        elif not set(self.chips).issuperset(possible or _USUAL_CHIPS):
            only = f"Ascend {_any_of(self.chips)} only"
            ruled_out = possible and set(self.chips).isdisjoint(possible)
            miss = f"it is listed for {only}, and the chip is {_any_of(possible)}"
            needs.append(_unmet(f"{only}; name your chip with --chip", miss if ruled_out else None))
        if self.backward is False and not self.wrapped:
            needs.append(Need(lambda m: not m.trains, "", "it has no derivative, and the capture trains"))
        if self.call is None:
            needs.append(_unmet("we know of no Python call for it: bind the vendor's C function yourself"))
        return needs


# A bare Motif has no operator, so someone must write its kernel.
Entries = tuple[ReadyMade | Motif, ...]

_PLAIN_ADDS = Need(lambda m: "axpy" not in m.words, "", "an Add also scales one operand (alpha)")
_NOT_AUTOGRADS = Need(
    lambda m: not any(step.recorded and step.recorded.operator.backward for step in m.steps),
    "",
    "the backward pass launches these kernels, and the model has no line to change",
)
_WHOLE_GRADIENT = Need(
    lambda m: not (m.trains and m.cuts_a_gradient),
    "",
    "the code detaches a tensor or has a backward pass of its own, and the call would not",
)
_DIFFERENTIATED_ONCE = Need(
    lambda m: not any(step.recorded and step.recorded.operator.twice for step in m.steps),
    "",
    "it has no second derivative, and the step takes one (create_graph=True)",
)
_AS_WRITTEN = Need(lambda m: not m.rearranges, "", "a result is sliced or transposed on its way")
_SAME_ROWS = Need(lambda m: not m.regroups, "", "a view changes the last axis between its operators")
# With the chip unknown, an operator that all of these have needs no word about chips.
_USUAL_CHIPS = (Chip.A2, Chip.A3, Chip.ASCEND_950)


def _any_of(names: tuple[Chip, ...]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _unmet(condition: str, miss: str | None = None) -> Need:
    return Need(lambda m: False, condition, miss)


def chips(names: str) -> tuple[Chip, ...]:
    return tuple(map(Chip, names.split()))
