"""The pytest entry point. It imports only pytest: the rest loads when a profile or a fixture asks for it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import pytest

from pytest_fusionscope.api.options import OPTIONS, PYTEST_PREFIX, add_options
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.plugin import markers, task_notes
from pytest_fusionscope.plugin.failures import as_failure
from pytest_fusionscope.plugin.no_skips import NoSkips

if TYPE_CHECKING:
    from pytest_fusionscope.api.profile import Profile
    from pytest_fusionscope.api.tasks import TaskChecks
    from pytest_fusionscope.contracts.abi import AbiChecks
    from pytest_fusionscope.contracts.numerics import NumericsChecks
    from pytest_fusionscope.contracts.tiling import TilingChecks
    from pytest_fusionscope.plugin.combination_claim import CombinationClaim
    from pytest_fusionscope.plugin.guard_claim import GuardClaim
    from pytest_fusionscope.plugin.item_claim import ItemClaim
    from pytest_fusionscope.plugin.review_claim import ReviewClaim
    from pytest_fusionscope.plugin.session import FusionSession
    from pytest_fusionscope.plugin.unit_claim import ScopeFixture, UnitClaim

_SESSION: pytest.StashKey[FusionSession] = pytest.StashKey()
_NO_PROFILE = "no profile to check this claim against: pass --fusion-profile=<dir>"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fusionscope", "kernel-fusion claims").addoption
    add("--fusion-profile", metavar="DIR", help="a capture, or a folder of them; write it with '='")
    add("--fusion-out", metavar="DIR", help="write the plan and the other reports here")
    add(
        "--fusion-update",
        action="store_true",
        help="write verdict and guard records instead of checking them",
    )
    add("--fusion-require", action="store_true", help="fail every fusion test that would be skipped")
    add("--fusion-device", metavar="DEVICE", help="check and time tasks on npu, cuda or cpu, with any :index")
    add_options(add, OPTIONS, PYTEST_PREFIX)


def pytest_configure(config: pytest.Config) -> None:
    for line in markers.HELP:
        config.addinivalue_line("markers", line)
    if config.getoption("fusion_require"):
        config.pluginmanager.register(NoSkips(), "fusionscope-require")
    if (device := config.getoption("fusion_device")) is not None:
        from pytest_fusionscope.api.tasks import checked_device

        try:
            checked_device(device)
        except FusionscopeError as error:
            raise pytest.UsageError(f"--fusion-device: {error}") from error
    if config.getoption("fusion_profile") is None:
        for flag in ("out", "update"):
            if config.getoption(f"fusion_{flag}"):
                raise pytest.UsageError(f"--fusion-{flag} needs --fusion-profile=<dir>")
        return
    from pytest_fusionscope.plugin import session

    config.stash[_SESSION] = session.FusionSession(config)
    config.pluginmanager.register(config.stash[_SESSION], "fusionscope-session")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    markers.validate(metafunc.definition)
    session = metafunc.config.stash.get(_SESSION, None)
    if session and "_fusion_capture" in metafunc.fixturenames:
        # A glob that matches nothing is that test's error, and the fixture raises it again.
        with suppress(FusionscopeError):
            if len(ids := markers.capture_ids(metafunc.definition, session.profile)) > 1:
                metafunc.parametrize("_fusion_capture", ids, indirect=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if _SESSION not in item.config.stash and any(map(item.get_closest_marker, markers.CLAIMS)):
        pytest.skip(_NO_PROFILE)


def pytest_terminal_summary(terminalreporter: object) -> None:
    task_notes.summarise(terminalreporter)


@pytest.fixture(scope="session")
def fusion_profile(pytestconfig: pytest.Config) -> Profile:
    """The captures under --fusion-profile, by index or id. Each has a pandas `frame`."""
    if _SESSION not in pytestconfig.stash:
        pytest.skip(_NO_PROFILE)
    return pytestconfig.stash[_SESSION].profile


@pytest.fixture
def _fusion_capture(request: pytest.FixtureRequest, fusion_profile: Profile) -> str | None:
    """The id of the one capture that this test is about; None for a measured combination."""
    if hasattr(request, "param"):
        return str(request.param)
    with as_failure():
        return next(iter(markers.capture_ids(request.node, fusion_profile)), None)


@pytest.fixture
def fusion_scope(pytestconfig: pytest.Config, _fusion_capture: str) -> ScopeFixture:
    """The analysis: the step, the plan, blocks, units and refusals. Several captures give one test each."""
    from pytest_fusionscope.plugin.unit_claim import ScopeFixture

    with as_failure():
        return ScopeFixture(pytestconfig.stash[_SESSION].drawn_scope(_fusion_capture))


@pytest.fixture
def fusion_unit(request: pytest.FixtureRequest, fusion_scope: ScopeFixture) -> UnitClaim:
    """The unit that the test's `fusion_unit` marker names."""
    with as_failure():
        arguments = markers.required(request.node, "fusion_unit")
        claim = fusion_scope.unit(arguments["chain"], block=arguments.get("block"))
    request.node.user_properties += claim.properties
    return claim


@pytest.fixture
def fusion_item(request: pytest.FixtureRequest, fusion_scope: ScopeFixture) -> ItemClaim:
    """The item of the plan that the test's `fusion_item` marker names."""
    with as_failure():
        return fusion_scope.item(markers.required(request.node, "fusion_item")["chain"])


@pytest.fixture
def fusion_review(request: pytest.FixtureRequest, fusion_profile: Profile) -> ReviewClaim:
    """The review of the arms that the test's `fusion_review` marker names."""
    from pytest_fusionscope.plugin.review_claim import ReviewClaim

    with as_failure():
        return ReviewClaim(request.node, fusion_profile, markers.required(request.node, "fusion_review"))


@pytest.fixture
def fusion_guard(request: pytest.FixtureRequest, fusion_profile: Profile, _fusion_capture: str) -> GuardClaim:
    """Checks that fusions stay in place. Several captures give one test each."""
    from pytest_fusionscope.plugin.guard_claim import GuardClaim

    with as_failure():
        return GuardClaim(request.node, fusion_profile.guard(_fusion_capture))


@pytest.fixture
def fusion_combination(
    request: pytest.FixtureRequest, fusion_profile: Profile, _fusion_capture: str | None
) -> CombinationClaim:
    """Whether the candidates in the test's `fusion_combination` marker add up."""
    from pytest_fusionscope.plugin.combination_claim import CombinationClaim, measured

    with as_failure():
        arguments = markers.required(request.node, "fusion_combination")
        if _fusion_capture is None:
            return CombinationClaim(request.node, measured(fusion_profile, arguments))
        scope = request.config.stash[_SESSION].drawn_scope(_fusion_capture)
        return CombinationClaim(request.node, scope.combination(arguments["chains"], arguments.get("block")))


@pytest.fixture
def fusion_numerics(request: pytest.FixtureRequest) -> NumericsChecks:
    """Check a fused kernel's values against its unfused reference."""
    from pytest_fusionscope.contracts.numerics import NumericsChecks

    return NumericsChecks(lambda report: request.node.add_report_section("call", "numerics", f"{report}\n"))


@pytest.fixture
def fusion_task(request: pytest.FixtureRequest) -> TaskChecks:
    """Check and time a task's candidate against its reference, on --fusion-device."""
    from pytest_fusionscope.api.tasks import task_checks

    def tell(text: str) -> None:
        request.node.user_properties.append((task_notes.PROPERTY, text))

    return task_checks(request.config.getoption("fusion_device"), tell, pytest.skip)


@pytest.fixture
def fusion_tiling(request: pytest.FixtureRequest) -> TilingChecks:
    """Check a tiling plan over a sweep of shapes."""
    from pytest_fusionscope.contracts.tiling import TilingChecks

    return TilingChecks(lambda report: request.node.add_report_section("call", "tiling", f"{report}\n"))


@pytest.fixture
def fusion_abi() -> AbiChecks:
    """Check that generated tiling functions take every shape symbol of their graph, in order."""
    from pytest_fusionscope.contracts.abi import AbiChecks

    return AbiChecks()
