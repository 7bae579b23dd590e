import re
from types import SimpleNamespace

import pytest

from pytest_fusionscope import Family, FusionscopeError, Pattern
from pytest_fusionscope.api import analyze
from pytest_fusionscope.api.extensions import is_extension, load_extensions

from made_up import write_capture
from support import X, vec


def test_the_entry_point_registers_an_extension(tmp_path, monkeypatch):
    (tmp_path / "my_hooks.py").write_text(
        "from pytest_fusionscope import Family\n"
        "def fusionscope_operator_families():\n"
        "    return [Family('attention', ['MyKernel'])]\n"
    )
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[fusionscope]\nmine = my_hooks\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_extensions()[0].family("MyKernelV2") == "attention"


@pytest.mark.parametrize(
    ("hook", "value", "cause"),
    [
        ("fusionscope_operator_families", Family("activations", ["X"]), "no family 'activations'"),
        ("fusionscope_patterns", Pattern("p", "Mul (Add"), "malformed sequence"),
        ("fusionscope_patterns", Pattern("p", "Mul Add", "rejoin"), "needs `becomes`"),
        ("fusionscope_capture_readers", "*.bin", "expected CaptureReader"),
    ],
)
def test_a_bad_extension_is_refused_by_name(hook, value, cause):
    with pytest.raises(FusionscopeError, match=f"{hook} in my_plugin.*{re.escape(cause)}"):
        load_extensions([SimpleNamespace(__name__="my_plugin", **{hook: lambda: [value]})])


@pytest.mark.parametrize("name", ["fusionscope_pattern", "fusionscope_families", "fusion_scope_patterns"])
def test_a_misspelt_hook_is_refused_by_name(name):
    plugin = SimpleNamespace(__name__="my_plugin", **{name: lambda: [Pattern("p", "Mul Add")]})
    assert is_extension(plugin)
    with pytest.raises(FusionscopeError, match=f"no hook {name}; did you mean fusionscope_"):
        load_extensions([plugin])


def test_a_fixture_a_helper_and_a_constant_are_not_misspelt_hooks():
    plugin = SimpleNamespace(
        fusionscope_folder=pytest.fixture(lambda: 1), fusionscope_run=lambda path: 1, fusionscope_root="x"
    )
    assert not is_extension(plugin)


@pytest.mark.parametrize(
    ("families", "operator"), [([Family("norm", ["MyNorm"])], "add_my_norm"), ([], None)]
)
def test_a_rejoined_chain_has_the_family_that_an_extension_gives(tmp_path, families, operator):
    plugin = SimpleNamespace(
        fusionscope_operator_families=lambda: families,
        fusionscope_patterns=lambda: [
            Pattern("my norm", "Erfc Tan", "rejoin", becomes="MyNorm"),
            Pattern("Add+my norm", "Add @norm", operator="add_my_norm"),
        ],
    )
    write_capture(tmp_path, [[vec("Add", inputs=f"{X};{X}"), vec("Erfc"), vec("Tan")]] * 3)
    [capture] = analyze(tmp_path, extensions=[plugin]).captures
    assert [unit.operator for unit in capture.units if unit.chain == "Add+Erfc+Tan"] == [operator]
