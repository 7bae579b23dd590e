"""The plugin's state and hooks for a run that has a profile."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_fusionscope.api.analyses import AnalysisResult
from pytest_fusionscope.api.chains import Scope
from pytest_fusionscope.api.options import PYTEST_PREFIX, given_settings
from pytest_fusionscope.api.profile import CaptureReading, Profile
from pytest_fusionscope.api.workspace import Workspace, is_extension
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.plugin import markers, record_files
from pytest_fusionscope.plugin.builtin import ROOT_ID, BuiltinCheck, BuiltinChecks
from pytest_fusionscope.plugin.distribution import Controller, Gathered, Worker


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except FusionscopeError as error:
        raise pytest.UsageError(f"fusionscope: {error}") from None


class FusionSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._found = Gathered()
        self._closing_lines: list[str] = []
        # The captures whose built-in qualification check is selected.
        self._checked: set[str] = set()
        self._worker = Worker.of(config)
        if not self._worker and config.pluginmanager.hasplugin("xdist"):
            config.pluginmanager.register(Controller(self._found), "fusionscope-controller")
        folder = config.invocation_params.dir
        self._out = folder / config.getoption("fusion_out") if config.getoption("fusion_out") else None
        if not config.getoption("fusion_profile"):
            raise pytest.UsageError("fusionscope: --fusion-profile is empty; give it a capture's folder")
        self._path = folder / Path(config.getoption("fusion_profile")).expanduser()
        if "--fusion-profile" in config.invocation_params.args:
            message = (
                "write --fusion-profile=<dir>: after a space, "
                "pytest may take the folder for rootdir and lose your config"
            )
            config.issue_config_time_warning(pytest.PytestWarning(message), 2)

    def _new_profile(self) -> Profile:
        config = self._config
        plugins = [plugin for _, plugin in config.pluginmanager.list_name_plugin()]
        with _as_usage_error():
            workspace = Workspace(
                given_settings(config.option, PYTEST_PREFIX),
                [plugin for plugin in plugins if plugin and is_extension(plugin)],
                folder=config.inipath.parent if config.inipath else config.invocation_params.dir,
                show_progress=True,
            )
            return Profile(self._path, workspace, self._survey)

    def drawn_scope(self, capture_id: str) -> Scope:
        scope = self.profile.scope(capture_id)
        if scope.analysis.drawn:
            return scope
        message = f"{capture_id} is not qualified: {scope.analysis.findings[0].message}"
        # It fails once: in its built-in check if that runs, and otherwise here.
        if capture_id in self._checked or self.profile.readings[capture_id].report.allowed:
            pytest.skip(printable(message))
        raise FusionscopeError(message)

    @cached_property
    def profile(self) -> Profile:
        """Built as late as it can be, so that conftests in subfolders have registered their extensions."""
        return self._new_profile()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._new_profile()  # refuse a missing profile or missing peaks before any worker starts

    def pytest_plugin_registered(self, plugin: object) -> None:
        if "profile" in vars(self) and is_extension(plugin):
            raise pytest.UsageError(
                f"fusionscope: {plugin} adds hooks after the captures were read; "
                "move them to the top conftest.py"
            )

    def _survey(self, profile: Profile) -> list[CaptureReading]:
        everything = range(len(profile.sources))
        if not self._worker:
            self._found.add(self._read(profile, everything))
            return self._found.readings
        readings = self._worker.exchange(self._read(profile, filter(self._worker.owns, everything)))
        # A worker that died leaves its share unread.
        unread = sorted(set(everything) - {reading.source for reading in readings})
        if late := self._read(profile, unread):
            self._worker.share(late)
        return sorted([*readings, *late], key=lambda reading: reading.source)

    def _read(self, profile: Profile, indices: Iterable[int]) -> list[CaptureReading]:
        capturing = self._config.pluginmanager.getplugin("capturemanager")
        with capturing.global_and_fixture_disabled() if capturing else nullcontext():
            return [reading for index in indices for reading in profile.read(index)]

    @property
    def _result(self) -> AnalysisResult:
        return AnalysisResult([reading.report for reading in self._found.readings])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        stale = record_files.without_a_test(self._config, items)
        _ = self.profile.readings  # here, where a usage error is not taken for a collection error
        items[:0] = session.genitems(
            BuiltinChecks.from_parent(session, name=ROOT_ID, nodeid=ROOT_ID, profile=self.profile)
        )
        yield
        selected = {item.name for item in items if isinstance(item, BuiltinCheck)}
        self._checked = {name for name in self.profile.ids if f"{printable(name)}::qualified" in selected}
        if self._worker:
            self._worker.announce(
                {item.nodeid: source for item in items if (source := self._source_of(item)) is not None},
                stale,
            )
        else:
            self._found.stale_records.update(stale)

    def _source_of(self, item: pytest.Item) -> int | None:
        """The run that a test reads first."""
        if isinstance(item, BuiltinCheck):
            return item.source
        ids = []
        with suppress(FusionscopeError):
            if chosen := getattr(getattr(item, "callspec", None), "params", {}).get("_fusion_capture"):
                ids = [chosen]
            elif review := markers.arguments(item, "fusion_review"):
                ids = self.profile.matching(review["before"])
            elif "fusion_profile" in getattr(item, "fixturenames", ()):
                ids = markers.capture_ids(item, self.profile)
        return self.profile.readings[ids[0]].source if ids else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and report.passed:
            report.fusion_stale_record = record_files.left_unread(item)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if stale := getattr(report, "fusion_stale_record", None):
            self._found.stale_records.add(stale)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._worker:
            self._worker.close()
        elif self._out and self._found.readings and not self._config.getoption("collectonly"):
            try:
                if written := self._result.write(self._out, self._closing_lines.append):
                    self._closing_lines.append(
                        f"wrote {len(written)} files in {self._out}; open {written[-1]}"
                    )
            except FusionscopeError as error:
                self._closing_lines.append(f"error: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._worker or not self._found.readings or self._config.getoption("collectonly"):
            return
        terminalreporter.section("fusion plan")
        stale = [
            f"stale record, which no test reads; delete it: {path}"
            for path in sorted(self._found.stale_records)
        ]
        width = self._config.get_terminal_writer().fullwidth
        text = self._result.text(width, verbose=self._config.getoption("verbose") > 0)
        terminalreporter.line(f"{text}\n\n{as_lines([*stale, *self._closing_lines])}".rstrip())
