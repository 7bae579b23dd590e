"""Which file each item's task is in. The reports ask too, so this needs neither torch nor a recording."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.loops import SYNC
from pytest_fusionscope.base.vocabulary import ItemKind

_LONGEST = 48
_COLLECTIVE = re.compile(r"all_?(reduce|gather)|reduce_?scatter|all_?to_?all|distribute", re.IGNORECASE)


def why_no_task(item: Item) -> str | None:
    if item.title == SYNC.title:
        return "it removes a host sync, whose cost shows only in the whole step"
    if item.kind is ItemKind.CALL and _COLLECTIVE.search(f"{item.operator} {item.call}"):
        return "it holds a collective, which needs several ranks"
    if not any(shape.inputs or shape.outputs for shape in item.shapes):
        return "the capture has no shapes for its kernels; profile again with record_shapes=True"
    if item.kind is ItemKind.BUILD:
        return None
    code = [line for line in item.snippet.splitlines() if line and not line.startswith("#")]
    if not code:
        return "its operator has no Python call"
    if "# Once:" in item.snippet and "# In each step:" not in item.snippet:
        return "it is a switch of the framework, which acts on the whole model"
    return None


def task_files(plan: Sequence[Item]) -> list[str | None]:
    """A name has no rank in it, so that an item keeps its file when the plan's order changes."""
    files: list[str | None] = []
    taken: Counter[str] = Counter()
    for item in plan:
        if why_no_task(item):
            files.append(None)
            continue
        stem = f"test_{item.kind}_{_words(item)}"
        taken[stem] += 1
        files.append(f"{stem}_{taken[stem]}.py" if taken[stem] > 1 else f"{stem}.py")
    return files


def variant_file(first: str, number: int) -> str:
    """For the sites of an item that need other code than its heaviest. Those are variant 1."""
    return first if number == 1 else f"{first.removesuffix('.py')}__{number}.py"


def _words(item: Item) -> str:
    text = item.title
    if item.kind is ItemKind.BUILD:
        text = " ".join(dict.fromkeys(re.sub(r"(?<=[a-z])(V\d)?D?$", "", each) for each in item.members))
    call = (item.call or "").rpartition(".")[2]
    if call and call in text:
        text = call
    words = re.findall(r"[a-z0-9]+", text.partition(",")[0].lower().replace("'", ""))
    words = [word for word in words if word not in ("the", "a")]
    while len("_".join(words)) > _LONGEST and len(words) > 1:
        words.pop()
    return "_".join(words)[:_LONGEST] or "kernel"
