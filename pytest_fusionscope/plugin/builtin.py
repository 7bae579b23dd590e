"""The checks that --fusion-profile collects without any test file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_fusionscope.api.analyses import AnalysisResult
from pytest_fusionscope.api.chains import Refusal, Unit
from pytest_fusionscope.api.profile import Analysis, CaptureReading, Profile
from pytest_fusionscope.api.scope_files import check_scope_file, ignored_codes
from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.plugin.failures import as_failure

Properties = dict[str, object]
ROOT_ID = "fusionscope"


class BuiltinCheck(pytest.Item):
    def __init__(
        self, *, check: Callable[[], None], source: int | None, properties: Properties, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._check = check
        self.source = source
        self.user_properties += properties.items()
        self.add_marker("fusion_builtin")

    def runtest(self) -> None:
        with as_failure():
            self._check()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        is_ours = isinstance(excinfo.value, pytest.fail.Exception)
        return super().repr_failure(excinfo, "value" if is_ours else style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / ROOT_ID, 0, self.name


class BuiltinChecks(pytest.Collector):
    def __init__(self, *, profile: Profile, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._profile = profile

    def collect(self) -> Iterator[BuiltinCheck]:
        profile, settings = self._profile, self._profile.workspace.settings
        for reading in profile.readings.values():
            capture = reading.report
            figures: Properties = {"rows": capture.rows, "compute_us": capture.compute_us}
            yield self._item(reading, "qualified", partial(_qualified, capture), figures)
            if capture.drawn:
                yield self._item(reading, "plan_is_consistent", partial(_consistent, capture), {})
            for unit in capture.units:
                check = partial(_recommended, capture, unit, settings.min_share_pct)
                yield self._item(reading, f"unit[{unit.name}]", check, unit_properties(unit, capture.model))
        for path in profile.scope_files():
            name, check = (
                printable(path.relative_to(profile.path).as_posix()),
                partial(_well_formed, path, settings.ignore),
            )
            yield BuiltinCheck.from_parent(self, name=name, check=check, source=None, properties={})

    def _item(
        self, reading: CaptureReading, name: str, check: Callable[[], None], properties: Properties
    ) -> BuiltinCheck:
        name = f"{printable(reading.report.id)}::{name}"
        return BuiltinCheck.from_parent(
            self, name=name, check=check, source=reading.source, properties=properties
        )


def unit_properties(unit: Unit | Refusal, model: str | None) -> Properties:
    """Figures for --junitxml."""
    properties: Properties = {"members": unit.chain, "block": unit.block, "count": unit.count}
    for name, ends in (("benefit_pct", unit.benefit_pct), ("saved_us", unit.saved_us.get(model or ""))):
        if ends:
            properties |= {
                f"{name}_low": round(ends[0], 4),
                f"{name}_high": round(ends[1], 4),
                "model": model,
            }
    return properties


def _qualified(capture: Analysis) -> None:
    if capture.error:
        pytest.fail(capture.error, pytrace=False)
    if capture.qualified:
        return
    if capture.allowed or capture.drawn:
        pytest.skip(
            f"{printable(capture.id)} is not qualified, "
            f"as {'allow_unqualified' if capture.allowed else 'structure-only'} allows"
        )
    remedy = (
        "To keep it as it is, list it in allow_unqualified; for units without numbers, "
        "pass --fusion-structure-only."
    )
    pytest.fail(
        as_lines([f"{capture.id} is not qualified", *AnalysisResult([capture]).finding_lines(), remedy]),
        pytrace=False,
    )


def _consistent(capture: Analysis) -> None:
    if capture.problems:
        pytest.fail(as_lines(capture.problems), pytrace=False)


def _recommended(capture: Analysis, unit: Unit, min_share_pct: float) -> None:
    """The figures that the report shows carry its recommendation."""
    if capture.model is None:
        pytest.skip("structure only: the unit is drawn, but has no benefit to check")
    block = next(block for block in capture.blocks if block.name == unit.block)
    ceiling_us = unit.saved_us[capture.model][1]
    least_us = max(min_share_pct / 100 * block.compute_us, block.noise_us or 0) / unit.count
    if not least_us - 0.001 <= ceiling_us <= (unit.duration_us or 0) + 0.001:
        message = (
            f"its ceiling of {ceiling_us:.3f} us a site is not between {least_us:.3f} us and its own "
            f"{unit.duration_us:.3f} us"
        )
        pytest.fail(f"{unit.name}: {message}", pytrace=False)


def _well_formed(path: Path, ignore: tuple[str, ...]) -> None:
    if findings := check_scope_file(path, ignored_codes(ignore)):
        pytest.fail("\n".join(finding.render(str(path)) for finding in findings), pytrace=False)
