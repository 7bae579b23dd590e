"""Check a fusion_scope.md. It runs on every commit, so each import waits until a flag needs it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.pyproject import nearest_table
from pytest_fusionscope.gate import scope_check
from pytest_fusionscope.gate.samples import SAMPLES
from pytest_fusionscope.gate.scope_check import ignored_codes, selftest

__all__ = ["SAMPLES", "check_scope_file", "fix_scope_file", "ignored_codes", "ignored_here", "selftest"]


def ignored_here() -> tuple[str, ...]:
    """The setting `ignore`."""
    if nearest_table() is None:
        return ()
    from pytest_fusionscope.base.settings import load_settings

    return load_settings().ignore


def fix_scope_file(path: Path, ignore: Collection[str]) -> bool:
    """Returns whether the file changed."""
    from pytest_fusionscope.gate.fixes import fix_file

    return fix_file(path, ignore)


def check_scope_file(
    path: Path, ignore: Collection[str], require: Iterable[str] = (), profile: Path | None = None
) -> list[Finding]:
    document = scope_check.read_document(path)
    findings = [*scope_check.check(document), *scope_check.required(document, require)]
    if profile:
        try:
            from pytest_fusionscope.analysis.table_check import against_profile
            from pytest_fusionscope.api.workspace import Workspace
        except ModuleNotFoundError as error:
            raise FusionscopeError(
                f"--profile needs {error.name}, which the hook's small environment lacks; "
                "give this hook `additional_dependencies: []` in .pre-commit-config.yaml"
            ) from error

        workspace = Workspace({})
        sources = workspace.sources(profile)
        findings += against_profile(document, profile, sources, workspace.settings, workspace.catalogue)
    return scope_check.reported(findings, ignore)
