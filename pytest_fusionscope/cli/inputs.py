"""From a command's arguments to settings and captures."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from pytest_fusionscope.base.catalogue import Catalogue
from pytest_fusionscope.base.settings import Settings, load_settings
from pytest_fusionscope.capture.discovery import find_sources
from pytest_fusionscope.capture.loading import load_source
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.report.terminal import reading_progress


def settings_from(args: argparse.Namespace) -> Settings:
    return load_settings().overridden(
        **{field.name: getattr(args, field.name, None) for field in fields(Settings)}
    )


def captures_at(path: Path, catalogue: Catalogue) -> Iterator[Capture]:
    """One run at a time, so that a cluster's captures need not fit in memory together."""
    for source in find_sources(path, catalogue.readers):
        with reading_progress() as progress:
            captures = load_source(source, catalogue, progress)
        while captures:
            yield captures.pop(0)
