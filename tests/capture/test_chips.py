import json

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import analyze

from made_up import collective, write_capture
from programs import Program, t


def run_with(folder, *versions):
    k = Program()
    k.linear(t(64, 128), 256)
    k.kernels.append(collective(100))
    k("Relu", t(64, 256))
    write_capture(folder, [k.kernels] * 3)
    for device, version in enumerate(versions):
        info = folder / "PROF_000001" / f"device_{device}" / f"info.json.{device}"
        info.parent.mkdir(parents=True)
        info.write_text("{" if version is None else json.dumps({"platform_version": version}))
    return folder


@pytest.mark.parametrize(
    ("versions", "chip"),
    [
        ([], None),
        (["15"], "950"),
        (["16"], "950"),
        (["15", "16"], "950"),
        (["17"], None),
        ([4], "310P"),
        (["5"], "A2"),
        (["99"], None),
        ([None], None),
        (["4", "15"], None),
    ],
)
def test_the_runs_own_files_name_the_chip(tmp_path, versions, chip):
    assert analyze(run_with(tmp_path, *versions)).to_json()["captures"][0]["chip"] == chip


def test_a_run_that_may_be_an_a3_keeps_the_condition_that_the_flag_settles(tmp_path, command):
    def conditions(*flags):
        [capture] = command("analyze", tmp_path / "run", "--json", *flags).json["captures"]
        [found] = capture["blocks"][0]["operators"]
        return found["operator"], "A2 only" in " ".join(found["conditions"])

    run_with(tmp_path / "run", "5")
    assert conditions() == ("MatmulAllReduce", True)
    assert conditions("--chip", "a2") == ("MatmulAllReduce", False)
    assert conditions("--chip", "A3") == (None, False)


def test_unified_counters_rule_out_the_split_chips_but_name_none(tmp_path, command):
    table = run_with(tmp_path) / "kernel_details.csv"
    table.write_text(
        table.read_text().replace("aiv_vec", "vec").replace("aic_mac", "mac").replace("aiv_mte", "mte")
    )
    [capture] = command("analyze", tmp_path, "--json").json["captures"]
    [found] = capture["blocks"][0]["operators"]
    assert (capture["chip"], found["operator"]) == (None, None)
    assert "the chip is 910A, 310P or 310B" in found["nearest_miss"]


def test_a_database_names_the_chip(captures):
    assert analyze(captures / "alexnet-db-l1-rank0").captures[0].chip == "A2"


def test_an_unknown_chip_is_refused_with_the_choices(tmp_path):
    with pytest.raises(
        FusionscopeError, match="chip must be one of 910A, 310P, 310B, A2, A3, 950, not 'H100'"
    ):
        analyze(run_with(tmp_path), chip="H100")
