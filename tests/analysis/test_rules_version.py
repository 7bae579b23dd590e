"""A table is checked by the figures of the version that it declares."""

import pytest

from pytest_fusionscope.api import analyze
from pytest_fusionscope.cli import scope_gate

from made_up import cube, write_capture
from support import X, vec


@pytest.mark.parametrize(
    ("version", "benefit", "status"),
    [("2", "5.23%-10.45%", 0), ("1", "4.55%-9.09%", 0), ("1", "5.23%-10.45%", 1), ("2", "5.50%-11.00%", 1)],
)
def test_a_cube_is_relieved_of_its_store_from_version_2(command, tmp_path, version, benefit, status):
    # Of 110 us, version 1 saves the Relu's 10 us, and version 2 saves 15% more.
    write_capture(tmp_path / "run", [[cube("MatMulV2", 100, "64,512;512,256", X), vec("Relu")]] * 3)
    analyze(tmp_path / "run").write(tmp_path / "out")
    table = tmp_path / "out" / "fusion_scope.md"
    text = table.read_text("utf-8")
    assert "规则版本：2" in text
    assert "5.23%-10.45%" in text
    table.write_text(text.replace("版本：2", f"版本：{version}").replace("5.23%-10.45%", benefit), "utf-8")
    assert command(table, "--profile", "run", main=scope_gate.main).status == status
