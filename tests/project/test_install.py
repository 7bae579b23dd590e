"""Installed as a user installs it, outside the checkout. These need a package index."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from pytest_fusionscope.api import analyze

from support import CASES, PROJECT

pytestmark = pytest.mark.install
# Under a Git hook these would point every command at the project's own repository.
ENVIRONMENT = {
    key: value for key, value in os.environ.items() if not key.startswith(("GIT_", "PYTEST_", "PYTHONPATH"))
}
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")


def run(*command, cwd, status=0, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=ENVIRONMENT | environment,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """This checkout as it stands, uncommitted work included, as a repository of its own."""
    copy = tmp_path_factory.mktemp("checkout") / "project"
    shutil.copytree(
        PROJECT,
        copy,
        ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", "*.egg-info", "build"),
    )
    for arguments in (("init",), ("add", "."), ("commit", "-m", "snapshot")):
        run(*GIT, *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_a_fresh_environment(repository, tmp_path, route):
    requirement = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=repository)
        requirement = next(tmp_path.glob("*.whl"))
        with zipfile.ZipFile(requirement) as wheel:
            assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"pytest_fusionscope"}
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs, work = tmp_path / "env" / "bin", tmp_path / "work"
    run(programs / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
    shutil.copytree(PROJECT / "fixtures", work)

    assert "28 passed" in run(programs / "pytest", "--fusion-profile=demo", "--fusion-out=out", cwd=work)
    assert "confirmed" in run(
        programs / "fusionscope", "review", "demo/made-up-baseline", "demo/made-up-add-norm", cwd=work
    )
    run(programs / "check-fusion-scope", "out/made-up-baseline/fusion_scope.md", cwd=work)
    run(programs / "check-fusion-capture", "demo", cwd=work)
    run(programs / "check-fusion-review", *work.glob("fusion_records/*/*.json"), cwd=work)
    run(programs / "check-fusion-abi", "abi/graph.py", cwd=work)
    assert "`probe` extra" in run(programs / "fusionscope", "probe", "--out", "p.json", cwd=work, status=2)
    for name in ("hooks", "fixtures", "tests", "benchmarks"):
        assert "ModuleNotFoundError" in run(programs / "python", "-c", f"import {name}", cwd=work, status=1)


def test_git_commit_is_refused_until_the_file_is_mended(repository, tmp_path):
    user, home = tmp_path / "user", {"PRE_COMMIT_HOME": str(tmp_path / "cache")}
    shutil.copytree(PROJECT / "fixtures", user, ignore=shutil.ignore_patterns("__pycache__"))
    revision = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    hooks = ", ".join(f"{{id: check-fusion-{name}}}" for name in ("scope", "capture", "review", "abi"))
    (user / ".pre-commit-config.yaml").write_text(
        f"repos: [{{repo: '{repository}', rev: '{revision}', hooks: [{hooks}]}}]"
    )
    run(*GIT, "init", cwd=user)
    run(sys.executable, "-m", "pre_commit", "install", cwd=user, **home)

    def commit(case, status):
        shutil.copy(CASES / case, user / "fusion_scope.md")
        run(*GIT, "add", ".", cwd=user)
        return run(*GIT, "commit", "-m", "plan", cwd=user, status=status, **home)

    assert "fusion_scope.md:21: FS111" in commit("reject/benefit-reversed.md", 1)
    assert commit("accept/clean.md", 0).count("Passed") == 4
    assert run("git", "rev-list", "--count", "HEAD", cwd=user).strip() == "1"


def test_the_hooks_that_read_no_capture_have_a_small_environment(repository, tmp_path):
    user, cache = tmp_path / "user", tmp_path / "cache"
    shutil.copytree(PROJECT / "fixtures", user, ignore=shutil.ignore_patterns("__pycache__"))
    analyze(user / "demo/made-up-baseline").write(user)
    (user / "pyproject.toml").write_text('[tool.fusionscope]\nignore = ["FS102"]')
    revision = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    run(*GIT, "init", cwd=user)

    def check(hooks, status=0):
        (user / ".pre-commit-config.yaml").write_text(
            f"repos: [{{repo: '{repository}', rev: '{revision}', hooks: [{hooks}]}}]"
        )
        run(*GIT, "add", ".", cwd=user)
        command = (sys.executable, "-m", "pre_commit", "run", "--all-files")
        return run(*command, cwd=user, status=status, PRE_COMMIT_HOME=str(cache))

    light = "{id: check-fusion-scope, args: [--fix]}, {id: check-fusion-review}, {id: check-fusion-abi}"
    assert check(light).count("Passed") == 3
    [environment] = cache.glob("*/py_env-*")
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < 60 * 2**20

    with_a_capture = "id: check-fusion-scope, args: [--profile, demo/made-up-baseline]"
    assert "additional_dependencies: []" in check(f"{{{with_a_capture}}}", 1)
    assert "Passed" in check(f"{{{with_a_capture}, additional_dependencies: []}}")
