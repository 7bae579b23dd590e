"""The checks that --fusion-profile collects without any test file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_fusionscope.capture.discovery import walk
from pytest_fusionscope.gate import scope_check
from pytest_fusionscope.plugin.failures import as_failure
from pytest_fusionscope.plugin.profile import Profile
from pytest_fusionscope.report.scope_json import Json
from pytest_fusionscope.report.terminal import finding_lines

ROOT_ID = "fusionscope"


class Check(pytest.Item):
    def __init__(
        self, *, check: Callable[[], None], source: int | None, properties: Json, **kwargs: Any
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

    def collect(self) -> Iterator[Check]:
        profile, settings = self._profile, self._profile.method.settings
        for digest in profile.digests.values():
            figures: Json = {key: digest[key] for key in ("rows", "compute_us") if key in digest}
            yield self._item(digest, "qualified", partial(_qualified, digest), figures)
            if digest["drawn"]:
                yield self._item(digest, "plan_is_consistent", partial(_consistent, digest), {})
            for unit in digest["units"]:
                check = partial(_recommended, digest, unit, settings.min_share_pct)
                yield self._item(
                    digest, f"unit[{unit['name']}]", check, unit_properties(unit, digest["model"])
                )
        for path in walk(profile.path) if profile.path.is_dir() else ():
            if path.name == "fusion_scope.md":
                name = path.relative_to(profile.path).as_posix()
                yield Check.from_parent(
                    self,
                    name=name,
                    check=partial(_well_formed, path, settings.ignore),
                    source=None,
                    properties={},
                )

    def _item(self, digest: Json, name: str, check: Callable[[], None], properties: Json) -> Check:
        return Check.from_parent(
            self, name=f"{digest['id']}::{name}", check=check, source=digest["source"], properties=properties
        )


def unit_properties(unit: Json, model: str | None) -> Json:
    """Figures for --junitxml."""
    properties = {"members": "+".join(unit["members"]), "block": unit["block"], "count": unit["count"]}
    for name, ends in (("benefit_pct", unit["benefit_pct"]), ("saved_us", unit["saved_us"].get(model))):
        if ends:
            properties |= {
                f"{name}_low": round(ends[0], 4),
                f"{name}_high": round(ends[1], 4),
                "model": model,
            }
    return properties


def _qualified(digest: Json) -> None:
    if digest["error"]:
        pytest.fail(digest["error"], pytrace=False)
    if digest["qualified"]:
        return
    if digest["allowed"] or digest["drawn"]:
        pytest.skip(
            f"{digest['id']} is not qualified, "
            f"as {'allow_unqualified' if digest['allowed'] else 'structure-only'} allows"
        )
    remedy = (
        "To keep it as it is, list it in allow_unqualified; for units without numbers, "
        "pass --fusion-structure-only."
    )
    pytest.fail(
        "\n".join([f"{digest['id']} is not qualified", *finding_lines(digest), remedy]), pytrace=False
    )


def _consistent(digest: Json) -> None:
    if digest["problems"]:
        pytest.fail("\n".join(digest["problems"]), pytrace=False)


def _recommended(digest: Json, unit: Json, min_share_pct: float) -> None:
    """The figures that the report shows carry its recommendation."""
    if digest["model"] is None:
        pytest.skip("structure only: the unit is drawn, but has no benefit to check")
    block = next(block for block in digest["blocks"] if block["name"] == unit["block"])
    ceiling_us = unit["saved_us"][digest["model"]][1]
    least_us = max(min_share_pct / 100 * block["compute_us"], block["noise_us"] or 0) / unit["count"]
    if not least_us - 0.001 <= ceiling_us <= unit["duration_us"] + 0.001:  # figures are rounded
        message = (
            f"its ceiling of {ceiling_us} us a site is not between {least_us:.3f} us and its own "
            f"{unit['duration_us']} us"
        )
        pytest.fail(f"{unit['name']}: {message}", pytrace=False)


def _well_formed(path: Path, ignore: tuple[str, ...]) -> None:
    findings = scope_check.reported(
        scope_check.check(scope_check.read_document(path)), scope_check.ignored_codes(ignore)
    )
    if findings:
        pytest.fail("\n".join(finding.render(str(path)) for finding in findings), pytrace=False)
