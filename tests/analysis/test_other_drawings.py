"""`check-fusion-scope --profile` on rows that today's rules would draw otherwise."""

import re

import pytest

from pytest_fusionscope.cli import scope_gate

from made_up import write_capture
from programs import WALL, Program, t
from spellings import X, rms_norm

NORM = "Pows+ReduceMean+Add+Rsqrt+Mul<br>Mul"


@pytest.fixture
def codes(command, tmp_path):
    """A table that lists two bare RMSNorms, checked against a capture where one follows a residual Add."""

    def write(name, residual):
        k = Program()
        rms_norm(k, t(*X))
        k.kernels.append(WALL)
        rms_norm(k, k("Add" if residual else "TopKV2", t(*X), t(*X)))
        return write_capture(tmp_path / name / "run", [[*k.kernels, WALL.but(inputs="8,8")]] * 3)

    command("analyze", write("bare", False), "--out", "out")
    table, profile = tmp_path / "out" / "fusion_scope.md", write("residual", True)
    text = table.read_text("utf-8")
    assert f"| {NORM} | 2 |" in text

    def check(old="", new=""):
        table.write_text(re.sub(old, new, text), "utf-8")
        out = command(table, "--profile", profile, main=scope_gate.main).out
        return {code for code in ("FS301", "FS302", "FS303", "FS304") if code in out}

    return check


def test_a_site_that_a_larger_operator_now_holds_still_counts(codes):
    assert codes() == set()


def test_a_count_that_the_capture_lacks_is_refuted(codes):
    assert "FS302" in codes(r"Mul \| 2 \|", "Mul | 3 |")


def test_a_benefit_above_the_members_time_is_refuted(codes):
    # The twelve members take 120 us of the block's 230, which is 52%.
    assert "FS303" in codes(r"[\d.]+%-[\d.]+% \| 建议", "30%-60% | 建议")
