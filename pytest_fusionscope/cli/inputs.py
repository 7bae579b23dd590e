"""From a command's arguments to settings and captures."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, TypeVar

from pytest_fusionscope.base.catalogue import Catalogue
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.settings import Settings, load_settings
from pytest_fusionscope.capture.discovery import Source, find_sources
from pytest_fusionscope.capture.loading import load_source
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.report.terminal import reading_progress

T = TypeVar("T")


def settings_from(args: argparse.Namespace) -> Settings:
    return load_settings().overridden(
        **{field.name: getattr(args, field.name, None) for field in fields(Settings)}
    )


def captures_at(path: Path, catalogue: Catalogue) -> list[Capture]:
    return [
        capture for source in find_sources(path, catalogue.readers) for capture in _load(source, catalogue)
    ]


class Unreadable(NamedTuple):
    id: str
    error: str


def each_capture(path: Path, catalogue: Catalogue, use: Callable[[Capture], T]) -> Iterator[T | Unreadable]:
    """One run at a time, so that a cluster need not fit in memory, and one bad run hides no other."""
    sources = find_sources(path, catalogue.readers)
    for source in sources:
        try:
            yield from map(use, _load(source, catalogue))
        except FusionscopeError as error:
            if len(sources) == 1:
                raise
            yield Unreadable(source.id, str(error))


def _load(source: Source, catalogue: Catalogue) -> list[Capture]:
    with reading_progress() as progress:
        return load_source(source, catalogue, progress)
