"""Fills in the manual's generated tables from the code. `make docs` runs it."""

import argparse
import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

from pytest_fusionscope.backends.ascend.calls import COMPOSED, DECOMPOSED
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.removals import REMOVALS
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade
from pytest_fusionscope.cli.main import build_parser
from pytest_fusionscope.gate.rules import RULES
from pytest_fusionscope.gate.samples import MODEL

GENERATED = re.compile(r"(<!-- generated:(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ACTIONS = {
    "fuse": "Write a kernel",
    "fold": "Fold BatchNorm into the weights, unless the capture trains",
    "hoist": "Compute it once, outside the layers",
    "delete": "Drop the conversion there and back",
}


def table(columns, rows):
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return "\n".join([heading, "|---" * len(columns) + "|", *lines])


def operator_row(entry):
    chips = ", ".join(chip for chip in Chip if chip in entry.chips) if entry.chips else "not documented"
    return (
        f"`{entry.motif.name}`{'*' * entry.motif.is_alternative}",
        entry.kernel,
        f"`{entry.call}`" if entry.call else "none known",
        entry.since.number if entry.since else "",
        "all" if set(entry.chips or ()) == set(Chip) else chips,
        "in the snippet" if entry.wrapped else {True: "yes", False: "no", None: ""}[entry.backward],
    )


def operators():
    entries = (*DECOMPOSED, *COMPOSED, *REMOVALS)
    ready = [entry for entry in entries if isinstance(entry, ReadyMade)]
    served, by_action = {entry.motif.name for entry in ready}, defaultdict(set)
    for motif in entries:
        if isinstance(motif, Motif) and motif.name not in served:
            by_action[motif.action].add(f"`{motif.name}`")
    rows = sorted(set(map(operator_row, ready)), key=lambda row: " ".join(row).lower())
    others = [(", ".join(sorted(names)), ACTIONS[action]) for action, names in by_action.items()]
    return (
        f"{table(('Pattern', 'Kernel', 'Python call', 'Since', 'Chips', 'Backward'), rows)}\n\n"
        f"{table(('Patterns with no operator', 'What to do'), others)}"
    )


def settings():
    """Each setting's meaning is the comment above its field."""
    meanings = re.findall(r"# (.*)\.\n +(\w+):", inspect.getsource(Settings))
    rows = []
    for meaning, name in meanings:
        default = getattr(Settings(), name)
        rows.append((f"`{name}`", "" if default is None else f"`{json.dumps(default)}`", meaning))
    return table(("Setting", "Default", "Meaning"), rows)


def commands():
    [choice] = [each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)]
    rows = [(f"`fusionscope {name}`", each.description) for name, each in choice.choices.items()]
    return table(("Run", "To"), rows)


PARTS = {
    "operators": operators,
    "settings": settings,
    "commands": commands,
    "rules": lambda: table(("Code", "Rule"), RULES.items()),
    "scope": lambda: f"```markdown\n{MODEL}```",
}


def filled(page):
    return GENERATED.sub(lambda found: f"{found[1]}{PARTS[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
