"""Where a test's record lives, how it is checked, and which records no test reads any more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_fusionscope.base.records import FOLDER, MalformedRecord, as_file_name, path_of_record

_WAS_READ = pytest.StashKey[bool]()


def _name(item: pytest.Item) -> str:
    return ".".join(item.nodeid.split("::")[1:]) or item.name


def file_stem(item: pytest.Item) -> str:
    return as_file_name(_name(item))


def record_path(item: pytest.Item) -> Path:
    return path_of_record(item.path, _name(item))


def check(
    item: pytest.Item,
    kind: str,
    write: Callable[[Path], None],
    regressions_since: Callable[[Path], str],
    to_read: object = "",
) -> None:
    """Write the record under --fusion-update, or else fail on what changed. Without one, show `to_read`."""
    __tracebackhide__ = True
    item.stash[_WAS_READ] = True
    path = record_path(item)
    if item.config.getoption("fusion_update"):
        write(path)
        return
    if not path.exists():
        missing = (
            f"no {kind} record at {path}; check that all is as it should be, "
            "then write it with --fusion-update"
        )
        raise AssertionError(f"{missing}\n{to_read}".rstrip())
    try:
        changes = regressions_since(path)
    except MalformedRecord as malformed:
        raise AssertionError(str(malformed)) from None
    if changes:
        raise AssertionError(
            f"{changes}\nthe record is {path}; if the change is meant, accept it with --fusion-update"
        )


def _keeps_a_record(item: pytest.Item) -> bool:
    return bool(item.get_closest_marker("fusion_review")) or "fusion_guard" in getattr(
        item, "fixturenames", ()
    )


def left_unread(item: pytest.Item) -> str | None:
    """The record of a test that passed without checking it."""
    if _keeps_a_record(item) and _WAS_READ not in item.stash and record_path(item).exists():
        return str(record_path(item))
    return None


def without_a_test(config: pytest.Config, items: Sequence[pytest.Item]) -> list[str]:
    """Records of deleted tests and modules. Call it before any test is deselected."""
    if config.getoption("lf", False) or any("::" in argument for argument in config.args):
        return []  # the other tests of a module were never collected
    expected = {record_path(item) for item in items if _keeps_a_record(item)}
    collected = {item.path for item in items}
    # Which captures a guard runs on depends on the profile, so another profile may read its other records.
    guards = {
        path_of_record(item.path, _name(item).partition("[")[0]).with_suffix("")
        for item in items
        if "fusion_guard" in getattr(item, "fixturenames", ())
    }
    stale = []
    for folder in {config.invocation_params.dir, *(path.parent for path in collected)}:
        for record in folder.glob(f"{FOLDER}/*/*.json"):
            module = folder / f"{record.parent.name}.py"
            is_expected = record in expected or record.with_name(record.stem.partition("-")[0]) in guards
            if not is_expected and (module in collected or not module.exists()):
                stale.append(str(record))
    return sorted(stale)
