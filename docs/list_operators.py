"""Prints docs/operators.md from the catalogue. `make docs` runs it."""

from collections import defaultdict

from pytest_fusionscope.backends.ascend.calls import COMPOSED, DECOMPOSED
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.removals import REMOVALS
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade

PAGE = """\
# Ready-made operators

<!-- Written by `make docs` from pytest_fusionscope/backends/ascend/calls/. Do not edit. -->

The plan names one of these operators when it recognises the [pattern](patterns.md) and the operands fit.
Their chips and limits were read from the vendor's documentation and source, and have not been tried on an
NPU, so check them against your CANN version. "Since" is the oldest
[release](stand-ins.md#releases-and-wheels) that has the call. A [snippet](calls.md) that needs a later
argument says so.

A pattern marked * is an alternative: it is harder to adopt than the smaller changes inside it, or may not
be faster. "Backward" says whether autograd knows the operator's derivative, and is empty where that does
not apply. "In the snippet" means that the snippet brings one.

| Pattern | Kernel | Python call | Since | Chips | Backward |
|---|---|---|---|---|---|
{operators}

## Patterns that need no operator, or have none

| Pattern | What to do |
|---|---|
{patterns}"""
ACTIONS = {
    "fuse": "Write a kernel",
    "fold": "Fold BatchNorm into the weights, unless the capture trains",
    "hoist": "Compute it once, outside the layers",
    "delete": "Drop the conversion there and back",
}


def operator_row(entry: ReadyMade) -> str:
    chips = ", ".join(chip for chip in Chip if chip in entry.chips) if entry.chips else "not documented"
    cells = (
        f"`{entry.motif.name}`{'*' * entry.motif.is_alternative}",
        entry.kernel,
        f"`{entry.call}`" if entry.call else "none known",
        entry.since.number if entry.since else "",
        "all" if set(entry.chips or ()) == set(Chip) else chips,
        "in the snippet" if entry.wrapped else {True: "yes", False: "no", None: ""}[entry.backward],
    )
    return f"| {' | '.join(cells)} |"


def page() -> str:
    entries = (*DECOMPOSED, *COMPOSED, *REMOVALS)
    operators = [entry for entry in entries if isinstance(entry, ReadyMade)]
    served = {entry.motif.name for entry in operators}
    by_action: dict[str, set[str]] = defaultdict(set)
    for motif in entries:
        if isinstance(motif, Motif) and motif.name not in served:
            by_action[motif.action].add(f"`{motif.name}`")
    return PAGE.format(
        operators="\n".join(sorted(set(map(operator_row, operators)), key=str.lower)),
        patterns="\n".join(f"| {', '.join(sorted(by_action[key]))} | {ACTIONS[key]} |" for key in by_action),
    )


if __name__ == "__main__":
    print(page())
