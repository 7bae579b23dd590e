"""The captures under --fusion-profile. Each is read and analysed once, when first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pytest

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.benefit.analysis import Method, analyze
from pytest_fusionscope.benefit.results import Analysis
from pytest_fusionscope.capture.discovery import Source, find_sources, is_listed, matching_ids
from pytest_fusionscope.capture.loading import load_source
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.plugin import markers
from pytest_fusionscope.report.digest import Reports, digest_of, unreadable_digest
from pytest_fusionscope.report.scope_files import reports_of
from pytest_fusionscope.report.scope_json import Json


class Profile:
    """Public: `len`, iteration, indexing by position or id, and `ids`."""

    def __init__(self, path: Path, method: Method, survey: Callable[[Profile], list[Json]]) -> None:
        self.path = path
        self.method = method
        self.sources = find_sources(path, method.catalogue.readers)
        # The captures whose built-in qualification check is selected.
        self.checked: set[str] = set()
        self._survey = survey
        self._captures: dict[int, list[Capture]] = {}
        self._analyses: dict[str, Analysis] = {}

    @cached_property
    def digests(self) -> dict[str, Json]:
        """By capture id. Under xdist each worker reads only its share and learns of the rest."""
        return {digest["id"]: digest for digest in self._survey(self)}

    @property
    def ids(self) -> list[str]:
        return list(self.digests)

    def __len__(self) -> int:
        return len(self.digests)

    def __iter__(self) -> Iterator[Capture]:
        return (self[capture_id] for capture_id in self.digests)

    def __getitem__(self, key: int | str) -> Capture:
        digest = self.digests[self.ids[key] if isinstance(key, int) else key]
        if digest["error"] and digest["unreadable"]:
            raise FusionscopeError(digest["error"])
        return next(capture for capture in self._loaded(digest["source"]) if capture.id == digest["id"])

    def _loaded(self, index: int, progress: Progress = silent) -> list[Capture]:
        if index not in self._captures:
            self._captures[index] = load_source(self.sources[index], self.method.catalogue, progress)
        return self._captures[index]

    def _analysis(self, capture: Capture, progress: Progress = silent) -> Analysis:
        if capture.id not in self._analyses:
            self._analyses[capture.id] = analyze(capture, self.method, progress)
        return self._analyses[capture.id]

    def read(self, index: int, progress: Progress, *, render: bool) -> Iterator[tuple[Json, Reports]]:
        """Analyse one run. A fault becomes that capture's failing check, and the others still run."""
        source: Source = self.sources[index]
        try:
            captures = self._loaded(index, progress)
        except FusionscopeError as error:
            yield unreadable_digest(source.id, str(error)) | {"source": index, "unreadable": True}, {}
            return
        for capture in captures:
            allowed = is_listed(capture.id, capture.root, self.method.settings.allow_unqualified)
            own = {"source": index, "unreadable": False, "allowed": allowed}
            try:
                analysis = self._analysis(capture, progress)
                yield digest_of(analysis) | own, reports_of(analysis) if render else {}
            except FusionscopeError as error:
                yield unreadable_digest(capture.id, str(error)) | own, {}

    def drawn_analysis(self, capture_id: str) -> Analysis:
        analysis = self._analysis(self[capture_id])
        if analysis.drawn:
            return analysis
        message = f"{capture_id} is not qualified: {analysis.findings[0].message}"
        # It fails once: in its built-in check if that runs, and otherwise here.
        if capture_id in self.checked or self.digests[capture_id]["allowed"]:
            pytest.skip(message)
        raise FusionscopeError(message)

    def matching(self, globs: str | Sequence[str]) -> list[str]:
        found = []
        for glob in [globs] if isinstance(globs, str) else globs or [""]:
            if not (ids := matching_ids(self.ids, glob)):
                raise FusionscopeError(
                    f"no capture matches {glob!r}; the ids under {self.path} are {', '.join(self.ids[:40])}"
                )
            found += ids
        return list(dict.fromkeys(found))

    def arm(self, globs: str | Sequence[str]) -> list[Capture]:
        return [self[capture_id] for capture_id in self.matching(globs)]

    def ids_for(self, node: pytest.Item) -> list[str]:
        """The captures that a test runs on, one test each."""
        unit = markers.arguments(node, "fusion_unit")
        claim = unit or markers.arguments(node, "fusion_combination")
        if claim and "base" in claim:
            return []
        if claim and "capture" in claim:
            return self.matching(claim["capture"])
        if claim and len(self) > 1:
            raise FusionscopeError(
                f'the profile holds {len(self)} captures, so the marker needs capture="glob" '
                f'("*" for all); the ids are {", ".join(self.ids[:40])}'
            )
        return self.ids
