"""Extension hooks. Define them in a conftest.py or in a module on the `fusionscope` entry point."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from pytest_fusionscope.capture.backend import Backend
from pytest_fusionscope.catalogue.extension_types import CaptureReader, Family, Pattern
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade

hookspec = pluggy.HookspecMarker("fusionscope")


@hookspec
def fusionscope_capture_readers() -> Iterable[CaptureReader]:
    """Return readers for further file formats. They are tried before the built-in ones."""
    return ()


@hookspec
def fusionscope_operator_families() -> Iterable[Family]:
    """Return operators to file under a family. They override the built-in table."""
    return ()


@hookspec
def fusionscope_patterns() -> Iterable[Pattern | Motif | ReadyMade]:
    """Return patterns, and operators that replace them. They are tried before the built-in ones."""
    return ()


@hookspec
def fusionscope_backends() -> Iterable[Backend]:
    """Return the backends, each of which reads one profiler's files and knows one vendor's operators."""
    return ()
